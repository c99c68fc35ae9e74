"""An `Op` that writes to a tensor of the caller's, and so has no backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from softmax_xent._runtime import torch_private
from softmax_xent._runtime.op import AUTOGRAD_KEYS, Op, Options, Tensors
from softmax_xent._runtime.operator import Operator


class OutOp(Op[Options]):
    """Call it with no grad. Its last tensor is `out`, or None for a new one like the first tensor.

    The results are one new tensor and then `out`. `fake` returns only the first.
    """

    def _define_operators(self) -> None:
        self.forward_operator = Operator(
            f"{self.name}({self.tensor_schema}, {self.options_schema}) -> Tensor",
            lambda *arguments: self._forward_kernel([], *arguments)[0],
            lambda *arguments: self.fake(*self._parse(arguments))[0],
            mutates_args=("out",),
        )
        for key in AUTOGRAD_KEYS:
            self.forward_operator.register(key, self._without_autograd)

    def _without_autograd(self, *arguments: Any) -> Any:
        """Runs with no grad, so that an exported program gives plain results in any grad mode."""
        with torch_private.below_autograd():
            return self.forward_operator(*arguments)

    def _run_reference(self, options: Options, tensors: Tensors) -> Sequence[Tensor]:
        # torch.jit.trace cannot follow the reference, which uses torch.func.
        if torch_private.is_jit_tracing():
            return self._run_traced(options, tensors)
        return super()._run_reference(options, tensors)

    def _run_traced(self, options: Options, tensors: Tensors) -> Sequence[Tensor]:
        out: Any = torch.empty_like(tensors[0]) if tensors[-1] is None else tensors[-1]
        return self.forward_operator(*tensors[:-1], out, *self.flatten_options(options)), out
