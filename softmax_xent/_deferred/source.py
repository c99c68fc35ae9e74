"""A `Source` records a head's call and the operations after it, and makes the logits on demand.

Under LoRA, one source covers all the linear layers whose results are added up.
"""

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
    """Whether an operation on `tensors` can be deferred. That needs plain tensors, and no tracer,
    transform or saved-tensor hook other than torch.compile."""
    path = paths.choose(tensors[0], tensors)
    # Non-strict export also counts as compiling, but its fake tensors are not plain.
    if torch.compiler.is_compiling():
        return path is paths.TRACED and all(t is None or paths.is_plain(t) for t in tensors)
    # A tracer would not see a placeholder get its values. A checkpoint runs its operations again in
    # backward, when the logits may be real, and needs the same operations then.
    return path is paths.EAGER and not torch_private.under_saved_tensor_hooks()


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _as_long_as_version(tensor: Tensor) -> Tensor:
    return tensor.new_empty(version_of(tensor) or 0)


def edits_while_compiled(logits: Tensor) -> int:
    """Returns the logits' version counter under torch.compile, and 0 otherwise.

    The compiler runs some in-place edits, such as `logits[0] = 1` in torch 2.16, without calling
    `__torch_function__`. Traced code cannot read a version, so it is passed as a tensor's length.
    """
    return len(_as_long_as_version(logits)) if torch.compiler.is_compiling() else 0


class Owner(Protocol):
    """The feature that made a head defer its logits: `fuse` or `hf.patch`."""

    outlives_forward: bool  # whether the logits may stay deferred once the model has returned
    remedy: str  # the advice in the error for a weight that has changed

    def take_loss(self, function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        """Computes a cross-entropy or log-probabilities, or returns None for the usual function."""

    def were_made(self, cause: str) -> None: ...

    def check_gradient_through(self, use: str) -> None:
        """Called for a use that can pass a gradient to the logits. It may raise."""


class Status:
    """The part of a source that autograd's nodes refer to. The nodes outlive backward, so they must
    not keep the source's tensors alive."""

    def __init__(self) -> None:
        self.is_real = False


def new_source(owner: Owner, device: torch.device) -> "Source":
    return Source(owner) if torch.compiler.is_compiling() else LazySource(owner, device)


class Source:
    """The source under torch.compile. It traces the real logits, and the compiler removes them if
    nothing uses them."""

    def __init__(self, owner: Owner) -> None:
        self.owner, self.status = owner, Status()
        self.layers: list[Layer] = []  # the operands of each call of a head
        self.taken_by_loss: list[int] = []  # indices into `layers`
        self.cause = ""  # why the logits were made
        self._grad_modes = torch_private.grad_modes()
        self._graph = torch_private.compile_id() if torch.compiler.is_compiling() else None

    @property
    def is_real(self) -> bool:
        return self.status.is_real

    def may_go_on(self, logits: Tensor) -> bool:
        """Whether one more operation on `logits` can be deferred here."""
        if self._graph is not None and self._graph != torch_private.compile_id():
            return False  # an earlier graph made the logits, and may have edited them
        # Under the compiler `grad_modes` has only its first entry, so only that is compared.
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
        """Returns the plain tensor, and a tensor with the real logits' shape, strides and dtype."""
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
    """The source of an eager call. It returns placeholders, and refers to them weakly."""

    def __init__(self, owner: Owner, device: torch.device) -> None:
        super().__init__(owner)
        self._dispatch_modes = torch_private.dispatch_mode_count()
        self._inference = torch.is_inference_mode_enabled()
        self._stream = _current_stream(device)
        self._operations: list[_Operation] = []
        self._weight_checks: list[WeightCheck] = []
        self._stand_ins: list[weakref.ref[Tensor]] = []

    def may_go_on(self, logits: Tensor) -> bool:
        """Also needs the head's stream, since work on another would not wait for the operands."""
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
        """Called when the model's forward ends. Makes any logits that the model has kept, since the
        weights may change before they are read."""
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
        """Restores the modes and the stream that the head ran under. It also turns autograd off,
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
