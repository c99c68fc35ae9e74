"""The softmax functions as `Op`s. Their references are torch's own functions."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from softmax_xent import _C
from softmax_xent._C import Function
from softmax_xent._runtime import torch_private
from softmax_xent._runtime.op import Forward, Gradients, Op, Tensors
from softmax_xent._runtime.rows import accumulator, row_shape

_SoftmaxOptions = tuple[int, bool]
_LogsumexpOptions = tuple[int, torch.dtype]


class Softmax(Op[_SoftmaxOptions]):
    """Backward needs only the result, so the input is not saved."""

    name = "softmax"
    tensor_schema = "Tensor input"
    options_schema = "int dim, bool log"
    saved_names = ("result",)
    make_options = staticmethod(lambda *fields: fields)

    def forward(
        self, options: _SoftmaxOptions, tensors: Tensors, needs: Sequence[bool], may_keep: bool
    ) -> Forward:
        (dim, log), (input,) = options, tensors
        result = torch.empty_like(input, memory_format=torch.contiguous_format)
        settings = _settings(Function.LOG_SOFTMAX if log else Function.SOFTMAX, dim)
        _C.softmax(settings=settings, input=_like_result(input), output=result)
        return (result,), None, None

    def backward(
        self,
        options: _SoftmaxOptions,
        tensors: Tensors,
        state: Any,
        saved: Any,
        needs: Sequence[bool],
        upstreams: Tensors,
    ) -> Gradients:
        (dim, log), (result,) = options, tensors
        grad, upstream = torch.empty_like(result), _like_result(upstreams[0])
        function = Function.LOG_SOFTMAX_BACKWARD if log else Function.SOFTMAX_BACKWARD
        settings = _settings(function, dim)
        _C.softmax(settings=settings, input=result, upstream=upstream, output=grad)
        return (grad,)

    def fake(self, options: _SoftmaxOptions, tensors: Tensors) -> Sequence[Tensor]:
        return (tensors[0].new_empty(tensors[0].shape),)

    def reference(self, options: _SoftmaxOptions, tensors: Tensors) -> Sequence[Tensor]:
        (dim, log), (input,) = options, tensors
        return ((torch.log_softmax if log else torch.softmax)(input, dim, input.dtype),)

    def tensors_to_save(self, tensors: Tensors, results: Sequence[Tensor]) -> Tensors:
        return results

    def reference_backward(
        self, options: _SoftmaxOptions, tensors: Tensors, needs: Sequence[bool], upstreams: Tensors
    ) -> Gradients:
        (dim, log), (result,) = options, tensors
        backward = torch_private.log_softmax_backward if log else torch_private.softmax_backward
        return (backward(upstreams[0], result, dim, result.dtype),)


class Logsumexp(Op[_LogsumexpOptions]):
    """Backward computes the softmax from the input alone. exp(input − result) would be inaccurate
    for large logits, where the result's rounding error is large."""

    name = "logsumexp"
    tensor_schema = "Tensor input"
    options_schema = "int dim, ScalarType dtype"
    make_options = staticmethod(lambda *fields: fields)

    def forward(
        self, options: _LogsumexpOptions, tensors: Tensors, needs: Sequence[bool], may_keep: bool
    ) -> Forward:
        (result,), (input,) = self.fake(options, tensors), tensors
        if input.numel() == 0:
            return (result.fill_(-torch.inf),), None, None
        _C.softmax(settings=_settings(Function.LOGSUMEXP, options[0]), input=input, loss=result)
        return (result,), None, None

    def backward(
        self,
        options: _LogsumexpOptions,
        tensors: Tensors,
        state: Any,
        saved: Any,
        needs: Sequence[bool],
        upstreams: Tensors,
    ) -> Gradients:
        settings, grad = _settings(Function.LOGSUMEXP, options[0]), torch.empty_like(tensors[0])
        _C.softmax(settings=settings, input=tensors[0], upstream=upstreams[0], output=grad)
        return (grad,)

    def fake(self, options: _LogsumexpOptions, tensors: Tensors) -> Sequence[Tensor]:
        (dim, dtype), (input,) = options, tensors
        return (input.new_empty(row_shape(input.shape, dim), dtype=dtype),)

    def reference(self, options: _LogsumexpOptions, tensors: Tensors) -> Sequence[Tensor]:
        dim, dtype = options
        return (torch.logsumexp(tensors[0].to(dtype), dim),)

    def reference_backward(
        self,
        options: _LogsumexpOptions,
        tensors: Tensors,
        needs: Sequence[bool],
        upstreams: Tensors,
    ) -> Gradients:
        (dim, _), (input,) = options, tensors
        probabilities = input.softmax(dim, accumulator(input.dtype))
        return ((probabilities * upstreams[0].unsqueeze(dim)).to(input.dtype),)


@functools.cache
def _settings(function: int, dim: int) -> _C.Settings:
    return _C.Settings(function=function, dim=dim)


def _like_result(tensor: Tensor) -> Tensor:
    """Makes the last axis contiguous like the result's. The kernels are fast only if they match."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


softmax_op = Softmax()
logsumexp_op = Logsumexp()
