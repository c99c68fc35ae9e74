"""One call of a head, or those that LoRA adds up, and the tensors that wait for their logits."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from softmax_xent._deferred import placeholders
from softmax_xent._deferred.formula import Formula, Layer, linear_in
from softmax_xent._deferred.steps import Logits, Step
from softmax_xent._deferred.weight_check import WeightCheck, version_of
from softmax_xent._runtime import paths, torch_private


def may_defer(*tensors: Any) -> bool:
    """Whether an operation on `tensors` here is watched by nothing but autograd or the compiler."""
    path = paths.choose(tensors[0], tensors)
    if torch.compiler.is_compiling():  # but not non-strict export, whose tensors are fake ones
        return path is paths.TRACED and all(t is None or paths.is_plain(t) for t in tensors)
    # A trace would miss a placeholder's values. A checkpoint runs its operations again, when the
    # logits may be real, and expects the same ones.
    return path is paths.EAGER and not torch_private.under_saved_tensor_hooks()


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _as_long_as_version(tensor: Tensor) -> Tensor:
    return tensor.new_empty(version_of(tensor) or 0)


def edits_while_compiled(logits: Tensor) -> int:
    """Counts edits in place. The compiler makes some, such as `logits[0] = 1` in torch 2.16,
    without a call of `__torch_function__`. It keeps a version from us, but not a shape."""
    return len(_as_long_as_version(logits)) if torch.compiler.is_compiling() else 0


class Owner(Protocol):
    """Whoever has had a head defer its logits."""

    outlives_forward: bool  # whether the logits may stay deferred once the model has returned
    remedy: str  # for a weight that has changed

    def take_loss(self, function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        """Computes a cross-entropy or log-probabilities, or returns None for the usual function."""

    def were_made(self, cause: str) -> None: ...

    def check_gradient_through(self, use: str) -> None:
        """May refuse a use of the logits that can pass them a gradient."""


class Status:
    """What autograd's nodes know of a source. They outlive backward, and its tensors must not."""

    def __init__(self) -> None:
        self.is_real = False


def new_source(owner: Owner, device: torch.device) -> "Source":
    return Source(owner) if torch.compiler.is_compiling() else LazySource(owner, device)


class Source:
    """The source under a compiler, which gets real logits and drops them if nothing uses them."""

    def __init__(self, owner: Owner) -> None:
        self.owner, self.status = owner, Status()
        self.layers: list[Layer] = []  # the operands of each call of a head
        self.taken_by_loss: list[int] = []  # places in `layers`
        self.cause = ""  # why it was made real
        self._grad_modes = torch_private.grad_modes()
        self._graph = torch_private.compile_id() if torch.compiler.is_compiling() else None

    @property
    def is_real(self) -> bool:
        return self.status.is_real

    def may_go_on(self, logits: Tensor) -> bool:
        """Whether one more operation on `logits` can be deferred here."""
        if self._graph is not None and self._graph != torch_private.compile_id():
            return False  # a graph that has ended has made them, and may have edited them unseen
        # A compiler that takes over after the head knows only the first of the modes.
        modes = zip(self._grad_modes, torch_private.grad_modes(), strict=False)
        return not self.is_real and all(then == now for then, now in modes) and may_defer(logits)

    def linear(self, layer: Layer, copies_weight: bool) -> Logits:
        # The model may go on to edit its hidden states or its bias, or to swap its weight's data.
        hidden, weight, bias = layer
        weight = weight.clone() if copies_weight else weight.view_as(weight)
        layer = hidden.clone(), weight, None if bias is None else bias.clone()
        self.layers.append(layer)
        formula = Formula.of_head(*layer)
        return Logits(*self._linear(formula.dtype, layer), formula, len(self.layers) - 1)

    def _linear(self, dtype: torch.dtype, layer: Layer) -> tuple[Tensor, Tensor]:
        """Returns the plain tensor and its layout."""
        plain = linear_in(dtype, *layer)
        return plain, plain

    def after_step(self, logits: Tensor, step: Step) -> Tensor:
        return step.function(logits, *step.arguments)

    def make_real(self, cause: str) -> None:
        if not self.is_real:
            self.status.is_real, self.cause = True, cause
            self.owner.were_made(cause)


class _Operation(NamedTuple):
    """An operation that has been deferred. An argument of this type stands for its result."""

    function: Callable[..., Tensor]
    arguments: tuple[Any, ...]
    waiting: list[weakref.ref[Tensor]]  # the tensors that are to get the result's values


class LazySource(Source):
    """The source of an eager call, which gets placeholders. It refers to them only weakly."""

    def __init__(self, owner: Owner, device: torch.device) -> None:
        super().__init__(owner)
        self._dispatch_modes = torch_private.dispatch_mode_count()
        self._inference = torch.is_inference_mode_enabled()
        self._stream = _current_stream(device)
        self._operations: list[_Operation] = []
        self._weight_checks: list[WeightCheck] = []
        self._stand_ins: list[weakref.ref[Tensor]] = []

    def may_go_on(self, logits: Tensor) -> bool:
        """A formula's operations on another stream would not wait for the head's operands."""
        return super().may_go_on(logits) and _current_stream(logits.device) == self._stream

    def _linear(self, dtype: torch.dtype, layer: Layer) -> tuple[Tensor, Tensor]:
        placeholder: Tensor = placeholders.DeferredLinear.apply(dtype, *layer)
        self._operations.append(_Operation(linear_in, (dtype, *layer), [weakref.ref(placeholder)]))
        self._weight_checks.append(WeightCheck(layer[1], self.owner.outlives_forward))
        return placeholder, torch.empty(placeholder.shape, dtype=dtype, device="meta")

    def after_step(self, logits: Tensor, step: Step) -> Tensor:
        results = placeholders.after_step(logits, step, self.status)
        arguments = tuple(map(self._operation_for, (logits, *step.arguments)))
        self._operations.append(_Operation(step.function, arguments, [*map(weakref.ref, results)]))
        return results[0]

    def _operation_for(self, argument: object) -> object:
        if not isinstance(argument, Tensor):
            return argument
        return next((op for op in self._operations if op.waiting[0]() is argument), argument)

    def add_stand_in(self, stand_in: Tensor) -> None:
        """Registers the tensor that the model gets in place of the newest placeholder."""
        self._stand_ins.append(weakref.ref(stand_in))
        self._operations[-1].waiting.append(self._stand_ins[-1])

    def make_real(self, cause: str) -> None:
        if self.is_real:
            return
        self.check_weights()
        with self._as_at_the_head():
            made: dict[int, Tensor] = {}
            for operation in self._operations:
                arguments = (made.get(id(a), a) for a in operation.arguments)
                made[id(operation)] = operation.function(*arguments)
                for reference in operation.waiting:
                    if (tensor := reference()) is not None:
                        torch_private.set_data(tensor, made[id(operation)])
        super().make_real(cause)

    def close(self) -> None:
        """Ends the model's forward. Logits that it has kept must not wait for the next weights."""
        if any(reference() is not None for reference in self._stand_ins):
            self.make_real("the model kept them after its forward")

    def check_weights(self) -> None:
        with self._as_at_the_head():
            has_changed = any(check.has_changed() for check in self._weight_checks)
        if has_changed:
            raise RuntimeError(
                "the head's weight was edited in place before its logits were used, so they cannot "
                f"be made any more. {self.owner.remedy}"
            )

    @contextlib.contextmanager
    def _as_at_the_head(self) -> Iterator[None]:
        """Suspends the modes that the model has entered since the head. It suspends autograd too,
        since the placeholders already have their nodes."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch_private.without_modes(self._dispatch_modes))
            stack.enter_context(torch.inference_mode(self._inference))
            stack.enter_context(torch.no_grad())
            if self._stream is not None:
                reader = torch.cuda.current_stream(self._stream.device)
                if reader != self._stream:
                    stack.callback(reader.wait_stream, self._stream)
                stack.enter_context(torch.cuda.stream(self._stream))
            yield


def _current_stream(device: torch.device) -> torch.cuda.Stream | None:
    return torch.cuda.current_stream(device) if device.type == "cuda" else None
