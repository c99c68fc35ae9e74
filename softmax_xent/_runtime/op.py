"""`Op`, the base of every function of this package. It alone decides which code runs a call."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, is_grad_enabled

from softmax_xent._runtime import kernels, paths, stash, storage, torch_private
from softmax_xent._runtime.operator import Operator, parameter_names
from softmax_xent._runtime.paths import DTENSOR, EAGER, TRACED
from softmax_xent._runtime.torch_private import (
    dispatch_mode_count,
    is_batched_by_autograd,
    under_saved_tensor_hooks,
)

Options = TypeVar("Options")
Tensors = Sequence[Any]  # each is a Tensor, or None where the schema allows it
Gradients = Sequence[Tensor | None]
# What `forward` returns: the results, the kernels' state if any, and anything else for backward.
Forward = tuple[Sequence[Tensor], Tensor | None, Any]

# These take precedence over the kernel that `custom_op` registers for autograd.
AUTOGRAD_KEYS = "AutogradCPU", "AutogradCUDA", "AutogradMeta"

_CHECKPOINT = "torch.utils.checkpoint"


class Op(Generic[Options]):
    """A function of some tensors and a tuple of options, which returns a list of tensors.

    A subclass sets the first four attributes, and gives `forward`, `backward`, `fake` and
    `reference`. An instance is then called as `op(options, *tensors)`, with checked arguments.
    """

    # The operators are `{name}_forward` and `{name}_backward`. Exported programs store the name and
    # both schemas, so those never change. An Op without a name runs only on the eager path.
    name = ""
    tensor_schema: str
    options_schema: str
    make_options: Callable[..., Options]  # from the values of `options_schema`

    # The options that the schema lacks on purpose. A traced call loses their values.
    unrecorded_options: Sequence[str] = ()
    takes_labels = False  # if so, a call on a GPU first raises an earlier call's bad label
    has_gradient = True  # if not, the caller must detach the tensors
    kernel_gradients: int | None = None  # `backward` serves only this many of the first tensors
    saved_names: Sequence[str] = ()  # for errors, if `tensors_to_save` is overridden
    gradient_format = torch.preserve_format  # of `backward`'s results, as `empty_like` takes it

    def forward(
        self, options: Options, tensors: Tensors, needs: Sequence[bool], may_keep: bool
    ) -> Forward:
        """Runs the kernels. `needs` says which tensors will get a gradient, and `may_keep` whether
        large buffers may be kept for backward."""
        raise NotImplementedError

    def backward(
        self,
        options: Options,
        tensors: Tensors,
        state: Any,
        saved: Any,
        needs: Sequence[bool],
        upstreams: Tensors,
    ) -> Gradients:
        """Returns a gradient or None for each of forward's tensors.

        `tensors` come from `tensors_to_save`. `state` and `saved` come from `forward`, but `saved`
        may be None, and the state is then cut to `state_size`. At least one upstream is a tensor.
        """
        raise NotImplementedError

    def fake(self, options: Options, tensors: Tensors) -> Sequence[Tensor]:
        """Returns empty tensors with the shapes, strides and dtypes of forward's results."""
        raise NotImplementedError

    def reference(self, options: Options, tensors: Tensors) -> Sequence[Tensor]:
        """Computes the results in plain torch operations."""
        raise NotImplementedError

    # A subclass overrides the next six only where their defaults do not fit.

    def has_kernels(self, input: Tensor) -> bool:
        """Whether the input's device has kernels. If not, even the operators run the reference."""
        return True

    def flatten_options(self, options: Any) -> Sequence[Any]:
        """The inverse of `make_options`."""
        return (*options[: self._option_count],)

    def state_size(self, options: Options) -> int:
        """Returns how many values at the start of the state a traced backward must be given."""
        return 0

    def tensors_to_save(self, tensors: Tensors, results: Sequence[Tensor]) -> Tensors:
        """Returns the tensors that backward gets. Each must have the shape and dtype of the
        gradient in its position."""
        return tensors

    def check_labels(self, options: Options, tensors: Tensors) -> Tensors:
        """Reports a label out of range before `reference`, and returns the tensors to pass it."""
        return tensors

    def reference_backward(
        self, options: Options, tensors: Tensors, needs: Sequence[bool], upstreams: Tensors
    ) -> Gradients:
        """Like `backward`, in torch operations that can be differentiated or batched."""
        create_graph = is_grad_enabled()
        with torch.enable_grad():
            # Each tensor gets its own view. Otherwise the gradient through a target that was
            # computed from the input would be counted twice.
            views = [t if t is None else t.view_as(t) for t in tensors[: len(needs)]]
            pairs = zip(self.reference(options, views), upstreams, strict=True)
        used = [(result, up) for result, up in pairs if up is not None and result.requires_grad]
        if not used:
            return [None] * len(needs)
        results, upstreams = zip(*used, strict=True)
        wanted: list[Any] = [view for view, needed in zip(views, needs, strict=True) if needed]
        grads = torch.autograd.grad(
            results, wanted, upstreams, create_graph=create_graph, allow_unused=True
        )
        return _in_their_places(grads, needs)

    def __init__(self) -> None:
        self._names = parameter_names(self.tensor_schema)
        self._needs_nothing = (False,) * len(self._names)
        self._eager_apply = self._make_function(self._eager_forward, self._eager_backward)
        # `_parallel` replaces this for the Ops that it can shard.
        self.on_dtensors: Callable[[Options, Tensors], Sequence[Tensor]] = self._run_reference
        if self.name:
            self._option_count = len(parameter_names(self.options_schema))
            self._check_schema()
            self._define_operators()

    def __call__(self, options: Options, *tensors: Any) -> Sequence[Tensor]:
        path = paths.choose(tensors[0], tensors)
        if path is EAGER and self.has_kernels(tensors[0]):
            if tensors[0].is_cuda:
                kernels.before_cuda_call(self.takes_labels)
            return self.run_eager(options, tensors)
        for tensor in tensors:
            if isinstance(tensor, paths.DeferredLogits):
                results: Sequence[Tensor] = self._run_on_deferred(tensor, options, tensors)
                return results
        if path is TRACED:
            return self._run_traced(options, tensors)
        if path is DTENSOR:
            return self.on_dtensors(options, tensors)
        return self._run_reference(options, tensors)

    def by_name(self, tensors: Tensors) -> dict[str, Any]:
        return dict(zip(self._names, tensors, strict=True))

    def _run_on_deferred(self, logits: Tensor, options: Options, tensors: Tensors) -> Any:
        def softmax_xent(*plain: Any) -> Sequence[Tensor]:  # a warning gives this name
            return self(options, *plain)

        return paths.pass_to_deferred(logits, softmax_xent, *tensors)

    # The reference path.

    def _run_reference(self, options: Options, tensors: Tensors) -> Sequence[Tensor]:
        storage.check(self._names, tensors)
        return self.reference(options, self.check_labels(options, tensors))

    def _backward_path(
        self, tensors: Tensors, needs: Sequence[bool], upstreams: Tensors
    ) -> paths.Path:
        """Chooses backward's path. Second derivatives, vmap and transforms take the reference."""
        storage.check(self.saved_names or self._names, tensors, upstreams)
        if is_grad_enabled() or (self.kernel_gradients and any(needs[self.kernel_gradients :])):
            return paths.REFERENCE
        has_upstream = False
        for upstream in upstreams:
            if upstream is not None:
                has_upstream = True
                if is_batched_by_autograd(upstream):
                    return paths.REFERENCE
        return paths.choose(tensors[0], upstreams) if has_upstream else paths.REFERENCE

    def _run_reference_backward(
        self, options: Options, tensors: Tensors, needs: Sequence[bool], upstreams: Tensors
    ) -> Gradients:
        if all(upstream is None for upstream in upstreams):
            return [None] * len(needs)
        run = self.reference_backward
        if torch.compiler.is_dynamo_compiling():
            # Compiled autograd may trace the saved tensors as needing no gradient, and give none.
            run = torch.compiler.disable(run)
        return run(options, tensors, needs, upstreams)

    # The eager path.

    def run_eager(self, options: Options, tensors: Tensors) -> Sequence[Tensor]:
        """Runs the kernels on plain tensors. Unlike a call, it raises no earlier call's error."""
        if dispatch_mode_count() and torch_private.has_dispatch_mode_from(_CHECKPOINT):
            # A selective checkpoint would save results that forward goes on to overwrite.
            with torch_private.without_dispatch_modes_from(_CHECKPOINT):
                return self.run_eager(options, tensors)
        if is_grad_enabled():
            for tensor in tensors:
                if tensor is not None and tensor.requires_grad:
                    results: Sequence[Tensor] = self._eager_apply(options, *tensors)
                    return results
        return self.forward(options, tensors, self._needs_nothing, False)[0]

    def _make_function(self, forward: Any, backward: Any) -> Callable[..., Any]:
        def plain_backward(ctx: Any, *upstreams: Tensor | None) -> Any:
            return backward(ctx, *upstreams)  # compiled autograd cannot call a bound method

        # Not in the style with `setup_context`, which costs each call several microseconds.
        methods = {"forward": staticmethod(forward), "backward": staticmethod(plain_backward)}
        function = type(type(self).__name__, (torch.autograd.Function,), methods)
        return torch_private.bare_apply(function)

    def _eager_forward(self, ctx: Any, options: Options, *tensors: Any) -> tuple[Tensor, ...]:
        # Checkpointing and offloading are there to free what forward would keep.
        may_keep = not under_saved_tensor_hooks()
        needs = ctx.needs_input_grad[1:]
        results, state, ctx.saved = self.forward(options, tensors, needs, may_keep)
        ctx.call = options, state, needs
        ctx.save_for_backward(*self.tensors_to_save(tensors, results))
        ctx.set_materialize_grads(False)  # a result that is only logged must cost backward nothing
        return tuple(results)

    def _eager_backward(self, ctx: Any, *upstreams: Tensor | None) -> tuple[Tensor | None, ...]:
        (options, state, needs), tensors = ctx.call, ctx.saved_tensors
        path = self._backward_path(tensors, needs, upstreams)
        if path is EAGER:
            return None, *self.backward(options, tensors, state, ctx.saved, needs, upstreams)
        ctx.saved = None  # the other paths have no use for it, and it may be large
        if path is TRACED and self.name:
            return None, *self.run_backward_operator(options, tensors, state, needs, upstreams)
        return None, *self._run_reference_backward(options, tensors, needs, upstreams)

    # The traced path. The forward operator returns the results and then the state. Anything else
    # that forward keeps is stashed on that state, where the compiler does not see it.

    def _define_operators(self) -> None:
        self.forward_operator = Operator(
            f"{self.name}_forward(bool[] needs, {self.tensor_schema}, {self.options_schema}) "
            "-> Tensor[]",
            self._forward_kernel,
            self._forward_fake,
        )
        self._backward_operator = Operator(
            f"{self.name}_backward(bool[] needs, Tensor?[] tensors, Tensor? state, "
            f"Tensor?[] upstreams, {self.options_schema}) -> Tensor[]",
            self._backward_kernel,
            self._backward_fake,
        )
        self._traced_apply = self._make_function(self._traced_forward, self._traced_backward)
        for key in *AUTOGRAD_KEYS, "FuncTorchBatchedDecomposition":
            self.forward_operator.register(key, self._forward_with_autograd)

    def _check_schema(self) -> None:
        """Raises if the schema lacks an option, since a traced call would silently drop it."""
        values = [object() for _ in range(self._option_count)]
        options, name = self.make_options(*values), type(self).__name__
        lost = {field for field, value in _fields_of(options) if value not in values}
        if lost := lost.difference(self.unrecorded_options):
            raise TypeError(
                f"the schema of {name} lacks the options {sorted(lost)}. Append them to it with "
                "defaults, or list them in unrecorded_options"
            )
        if list(self.flatten_options(options)) != values:
            raise TypeError(f"flatten_options of {name} does not return the values of its schema")

    def _parse(self, arguments: Sequence[Any]) -> tuple[Options, Tensors]:
        count = len(self._names)
        return self.make_options(*arguments[count:]), arguments[:count]

    def _run_traced(self, options: Options, tensors: Tensors) -> Sequence[Tensor]:
        # `needs` is empty in the graph, since an exported program may be run in any grad mode.
        outputs: list[Tensor] = self.forward_operator([], *tensors, *self.flatten_options(options))
        return outputs[:-1]

    def _forward_with_autograd(self, needs: list[bool], *arguments: Any) -> list[Tensor]:
        """The forward operator's autograd kernel, which fills in `needs`. A compiler traces its
        forward graph below this kernel, so that graph keeps `needs` although it runs with no
        grad."""
        if not self.has_gradient:  # a decomposed program has lost the caller's `detach`
            arguments = tuple(a.detach() if isinstance(a, Tensor) else a for a in arguments)
        options, tensors = self._parse(arguments)
        if torch_private.is_transformed() or tensors[0].is_meta or not self.has_kernels(tensors[0]):
            return [*self._run_reference(options, tensors), self._unused_state(options, tensors)]
        if is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors):
            return list(self._traced_apply(options, *tensors))
        with torch_private.below_autograd():
            outputs: list[Tensor] = self.forward_operator(needs, *arguments)
        return outputs

    def _unused_state(self, options: Options, tensors: Tensors) -> Tensor:
        input: Tensor = tensors[0]
        return input.new_full((self.state_size(options),), math.nan, dtype=torch.float64)

    def _traced_forward(self, ctx: Any, options: Options, *tensors: Any) -> tuple[Tensor, ...]:
        needs = list(ctx.needs_input_grad[1:])
        with torch_private.below_autograd():
            *results, state = self.forward_operator(needs, *tensors, *self.flatten_options(options))
        ctx.call = options, needs
        ctx.save_for_backward(*self.tensors_to_save(tensors, results), state)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(state)
        return *results, state

    def _traced_backward(self, ctx: Any, *upstreams: Tensor | None) -> tuple[Tensor | None, ...]:
        (options, needs), (*tensors, state) = ctx.call, ctx.saved_tensors
        upstreams = upstreams[:-1]
        if self._backward_path(tensors, needs, upstreams) in (EAGER, TRACED):
            return None, *self.run_backward_operator(options, tensors, state, needs, upstreams)
        return None, *self._run_reference_backward(options, tensors, needs, upstreams)

    def run_backward_operator(
        self,
        options: Options,
        tensors: Tensors,
        state: Tensor | None,
        needs: Sequence[bool],
        upstreams: Tensors,
    ) -> Gradients:
        call = list(needs), list(tensors), state, list(upstreams), *self.flatten_options(options)
        return _in_their_places(self._backward_operator(*call), needs)

    def _forward_kernel(self, needs: list[bool], *arguments: Any) -> list[Tensor]:
        options, tensors = self._parse(arguments)
        input = tensors[0]
        storage.check(self._names, tensors)
        # Inference mode skips the autograd kernel, which handles this otherwise.
        if not self.has_kernels(input):
            pairs = zip(self.fake(options, tensors), self.reference(options, tensors), strict=True)
            laid_out = [empty.copy_(result) for empty, result in pairs]
            return [*laid_out, self._unused_state(options, tensors)]
        if input.is_cuda:
            kernels.before_cuda_call(self.takes_labels)
        may_stash = any(needs) and stash.is_allowed(input)
        may_keep = may_stash and not under_saved_tensor_hooks()
        results, state, saved = self.forward(
            options, tensors, needs or self._needs_nothing, may_keep
        )
        if state is None:
            state = input.new_empty(0, dtype=torch.float64)
        if may_stash and saved is not None:
            stash.put(state, saved, input, needs)
        return [*results, state[: self.state_size(options)]]

    def _forward_fake(self, needs: list[bool], *arguments: Any) -> list[Tensor]:
        options, tensors = self._parse(arguments)
        state = tensors[0].new_empty(self.state_size(options), dtype=torch.float64)
        return [*self.fake(options, tensors), state]

    def _backward_kernel(
        self, needs: list[bool], tensors: Tensors, state: Any, upstreams: Tensors, *fields: Any
    ) -> list[Any]:
        if torch_private.is_transformed():  # torch would take this operator's tangents to be zero
            raise NotImplementedError(
                "a recorded backward pass of softmax_xent has no forward-mode derivative"
            )
        storage.check(self.saved_names or self._names, tensors, upstreams)
        state, saved = stash.take(state, tensors[0], needs)
        grads = self.backward(self.make_options(*fields), tensors, state, saved, needs, upstreams)
        return [grad for grad, needed in zip(grads, needs, strict=True) if needed]

    def _backward_fake(self, needs: list[bool], tensors: Tensors, *_: Any) -> list[Tensor]:
        empty_like = functools.partial(torch.empty_like, memory_format=self.gradient_format)
        return [empty_like(t) for t, needed in zip(tensors, needs, strict=False) if needed]


def _fields_of(options: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the name and the value of each option, through any nested tuples."""
    if not isinstance(options, tuple):
        yield name, options
        return
    for field, value in zip(
        getattr(options, "_fields", [name] * len(options)), options, strict=True
    ):
        yield from _fields_of(value, field)


def _in_their_places(grads: Sequence[Tensor | None], needs: Sequence[bool]) -> Gradients:
    """Spreads the needed gradients over all the tensors, with None for the others."""
    remaining = iter(grads)
    return [next(remaining) if needed else None for needed in needs]
