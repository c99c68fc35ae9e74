"""Every private name of torch's that this package uses.

A new torch may drop any of them. tests/runtime/test_torch_private.py then says which, and it keeps
such names out of all other files.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.nn._reduction
import torch.utils._python_dispatch
import torch.utils._pytree
from torch import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])

Loss = torch.nn.modules.loss._Loss
WeightedLoss = torch.nn.modules.loss._WeightedLoss
reduction_of_name = torch.nn._reduction.get_enum
reduction_of_legacy_flags = torch.nn._reduction.legacy_get_string

linear = torch._C._nn.linear  # DeepSpeed replaces the public name
softmax_backward = torch._softmax_backward_data
log_softmax_backward = torch._log_softmax_backward_data
assert_in_graph = torch._check
tree_map_only = torch.utils._pytree.tree_map_only

# Returns a capsule with a new handle of the stable ABI, which the receiver must delete.
new_tensor_handle = torch._C._aoti.unsafe_alloc_void_ptr_from_tensor
has_storage = torch._C._has_storage
zero_tensor = torch._efficientzerotensor
get_base = Tensor._base.__get__  # type: ignore[union-attr]
swap_tensor_impl = torch._C._swap_tensor_impl
TracerWarning = torch.jit._trace.TracerWarning
is_jit_tracing = torch._C._is_tracing
is_batched_by_autograd = torch._C._functorch.is_legacy_batchedtensor
dispatch_mode_count = torch._C._len_torch_dispatch_stack
below_autograd = torch._C._AutoDispatchBelowAutograd
is_forward_grad_enabled = torch._C._is_fwd_grad_enabled  # not in an autograd.Function's forward
without_torch_functions = torch._C.DisableTorchFunction
is_graph_retained = torch._C._autograd._get_current_graph_task_keep_graph

_forward_ad = torch.autograd.forward_ad
_are_transforms_active = torch._C._are_functorch_transforms_active
_has_function_modes = torch._C._is_torch_function_mode_enabled
_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks


def is_transformed() -> bool:
    """Whether a transform of `torch.func`, or forward-mode differentiation, is active."""
    return _are_transforms_active() or _forward_ad._current_level >= 0


def is_plain_eager() -> bool:
    """Whether no transform, mode or tracer is active. One call, since every eager call asks."""
    return not (
        _are_transforms_active()
        or _forward_ad._current_level >= 0
        or dispatch_mode_count()
        or _has_function_modes()
        or is_jit_tracing()
    )


def is_recording_graph() -> bool:
    """Whether `make_fx` is tracing, as it does for export and for AOTAutograd."""
    if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None:
        return True
    return torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)


def sees_only_operators() -> bool:
    """Whether a tracing or fake mode is active. Those see only operators, so a call must not use
    `_C` directly."""
    keys = torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.FUNCTIONAL
    return is_recording_graph() or any(torch._C._get_dispatch_mode(key) for key in keys)


def has_dispatch_mode_from(module: str) -> bool:
    """Whether a dispatch mode is active whose class the named module defines."""
    if not dispatch_mode_count():
        return False
    modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    return any(type(mode).__module__ == module for mode in modes)


@contextlib.contextmanager
def without_dispatch_modes_from(module: str) -> Iterator[None]:
    """Suspends those modes, and leaves the others active."""
    with contextlib.ExitStack() as stack:
        popped = []
        while has_dispatch_mode_from(module):
            popped.append(stack.enter_context(torch.utils._python_dispatch._pop_mode_temporarily()))
        for mode in reversed(popped):
            if type(mode).__module__ != module:
                torch.utils._python_dispatch._push_mode(mode)
                stack.callback(torch.utils._python_dispatch._pop_mode)
        yield


def under_saved_tensor_hooks() -> bool:
    """Whether checkpointing or offloading is active."""
    return _saved_tensor_hooks(True) is not None


def bare_apply(function: type) -> Callable[..., Any]:
    """Returns `function.apply` without its check for `torch.func`, which takes microseconds."""
    apply: Callable[..., Any] = vars(torch._C._FunctionBase)["apply"].__get__(None, function)
    return apply


def constant_when_compiled(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without its import of the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@constant_when_compiled
def compile_id() -> str:
    """Names the graph that is being compiled."""
    return str(torch._guards.CompileContext.current_compile_id())


def is_graph_break_an_error() -> bool:
    """Whether the running `torch.compile` has `fullgraph=True`, or the like."""
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._dynamo.utils import _get_error_on_graph_break

    return InstructionTranslator.current_tx().one_graph or _get_error_on_graph_break()


def is_within_autograd_function() -> bool:
    """Whether an autograd.Function's forward is running. Grad mode is off there, but its results
    still get gradients."""
    if torch.compiler.is_compiling():
        return False
    return not is_forward_grad_enabled() and not torch.is_inference_mode_enabled()


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


def is_zero_tensor(tensor: Tensor) -> bool:
    """Whether this is one of autograd's tensors of zeros, which have no memory."""
    return Tensor._is_zerotensor(tensor)


def will_accumulate_grad(leaf: Tensor) -> bool:
    """Whether the running backward pass will add to the leaf's `.grad`."""
    try:
        return torch._C._will_engine_execute_node(torch.autograd.graph.get_gradient_edge(leaf).node)
    except RuntimeError:  # torch raises this for a leaf that is an input of torch.autograd.grad
        return False


def version_of(tensor: Tensor) -> int:
    """Counts the in-place edits of the tensor and its views."""
    return tensor._version


def is_view(result: Tensor, input: Tensor) -> bool:
    """Whether an operation's result shares the memory of its input, on the meta device too."""
    return bool(torch._C._is_alias_of(result, input))  # type: ignore[attr-defined]


def set_data(tensor: Tensor, values: Tensor) -> None:
    """Sets `tensor.data`, without the subclass dispatch that inference mode would run."""
    with torch._C._DisableTorchDispatch():
        tensor.data = values


def grad_modes() -> tuple[bool, ...]:
    """Returns the grad, inference and forward-grad modes. The last tells an autograd.Function's
    forward from plain `no_grad`."""
    if torch.compiler.is_compiling():
        return (torch.is_grad_enabled(),)
    inference = torch.is_inference_mode_enabled()
    return torch.is_grad_enabled(), inference, is_forward_grad_enabled()


def producer_of(tensor: Tensor) -> Any:
    """Returns the autograd node that made the tensor's memory, or None for a leaf."""
    return (tensor if tensor._base is None else tensor._base).grad_fn


def saved_through_hooks(node: Any) -> bool:
    """Whether an autograd node has saved its result through saved-tensor hooks."""
    result = getattr(node, "_raw_saved_result", None)
    saved = getattr(node, "_raw_saved_tensors", ()) if result is None else (result,)
    return any(getattr(tensor, "unpack_hook", None) is not None for tensor in saved)


def hooks_of(module: torch.nn.Module) -> list[Any]:
    forward = *module._forward_hooks.values(), *module._forward_pre_hooks.values()
    return [*forward, *module._backward_hooks.values(), *module._backward_pre_hooks.values()]


def is_managed_by_fsdp(module: torch.nn.Module) -> bool:
    """Whether either FSDP shards this module, alone or as a part of another."""
    return getattr(module, "_is_fsdp_managed_module", False)


def remove_forward_pre_hook(module: torch.nn.Module, hook: object) -> None:
    """Removes a hook without its handle, which a copied module does not have."""
    for key in [key for key, own in module._forward_pre_hooks.items() if own is hook]:
        del module._forward_pre_hooks[key]


def without_compiler(module: torch.nn.Module) -> torch.nn.Module:
    """Returns the module that `torch.compile` has wrapped, or else `module`."""
    return module._modules.get("_orig_mod") or module


def has_module_state(module: torch.nn.Module) -> bool:
    """False for a module that pickle has created, and whose state it has yet to set."""
    return "_modules" in vars(module)


def replicate_for_data_parallel(module: torch.nn.Module) -> Any:
    """Calls the method of the module's class, whatever the instance has in its place."""
    return type(module)._replicate_for_data_parallel(module)


@contextlib.contextmanager
def without_modes(dispatch_modes_kept: int) -> Iterator[None]:
    """Suspends `__torch_function__`, `torch.func`, and all but the outermost dispatch modes."""
    with contextlib.ExitStack() as stack:
        for _ in range(dispatch_mode_count() - dispatch_modes_kept):
            stack.enter_context(torch.utils._python_dispatch._pop_mode_temporarily())
        stack.enter_context(torch._C.DisableTorchFunction())
        stack.enter_context(torch._C._DisableFuncTorch())
        yield
