"""Puts the patch on a model, and takes it off.

The patch must run around `forward`, since PEFT calls that and bypasses any hook. The model gets
a subclass of its class for this. `forward` then stays a bound method, which accelerate, TRL and
torch.export expect, and which copies rebind. Stored on the instance, it would be a reference cycle.
"""

import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

from softmax_xent._transformers.call import Call
from softmax_xent._transformers.forward import _forward
from softmax_xent._transformers.head import find_heads, hook_heads, unhook_heads
from softmax_xent._transformers.loss import _Loss
from softmax_xent._transformers.models import names_in_code
from softmax_xent._transformers.notices import _BackboneHook


def why_no_effect(model: Any) -> str:
    """Returns why the patch cannot reach the loss, as part of a sentence, or "" if it
    can."""
    from transformers.loss.loss_utils import ForCausalLMLoss, ForMaskedLMLoss

    own_loss = model.loss_function
    if isinstance(own_loss, _Loss):
        return ""
    if own_loss is not ForCausalLMLoss and own_loss is not ForMaskedLMLoss:
        return f"has the loss {own_loss!r}, which is not the default of a language model"
    if "loss_function" not in names_in_code(type(model)) and model.get_output_embeddings() is None:
        return "has no output embeddings, and computes any loss without self.loss_function"
    return ""


def loss_for(model: Any, *options: Any) -> _Loss:
    from transformers.loss.loss_utils import ForCausalLMLoss

    loss = _Loss(model.loss_function is ForCausalLMLoss, *options)
    names = names_in_code(type(model))
    has_criterion, has_only_own = "CrossEntropyLoss" in names, "loss_function" not in names
    loss.has_own_loss = has_only_own or has_criterion or "cross_entropy" in names
    loss.is_hidden_by_compiler = has_only_own and has_criterion
    return loss


def apply(model: Any, loss: _Loss) -> None:
    attributes = vars(model)
    attributes["_softmax_xent_loss"] = loss
    attributes["_softmax_xent_replaced_loss"] = attributes.get("_loss_function")
    attributes["_loss_function"] = loss
    model.__class__ = _patched_class(_unpatched_class(type(model)))
    # A forward on the instance, as accelerate puts there, hides that of the class.
    wrapper = attributes.get("forward")
    if inspect.ismethod(wrapper) and wrapper.__self__ is model:
        attributes["forward"] = MethodType(_around_method(wrapper.__func__), model)
    elif wrapper is not None:
        around = functools.partial(_forward, model, wrapper)
        attributes["forward"] = functools.update_wrapper(around, wrapper, updated=())
    if model.base_model is not model:
        hook = _BackboneHook(loss, type(model).__name__)
        attributes["_softmax_xent_hook"] = model.base_model.register_forward_hook(hook)
    if loss.skip_logits:  # hook the heads now, since compiled code cannot
        call = Call()
        find_heads(call, model, model)
        hook_heads(call)


def remove(model: Any) -> None:
    """Removes the patch. If our forward has since been wrapped, it stays inside as a no-op."""
    attributes = vars(model)
    loss = attributes.pop("_softmax_xent_loss", None)
    if loss is None:
        return
    if hook := attributes.pop("_softmax_xent_hook", None):
        hook.remove()
    replaced = attributes.pop("_softmax_xent_replaced_loss")
    if attributes.get("_loss_function") is loss:
        del attributes["_loss_function"]
        if replaced is not None:
            attributes["_loss_function"] = replaced
    model.__class__ = _unpatched_class(type(model))
    wrapper: Any = attributes.get("forward")
    if getattr(wrapper, "__code__", None) is _around_method(_forward).__code__:
        attributes["forward"] = MethodType(wrapper.__wrapped__, model)
    elif isinstance(wrapper, functools.partial) and wrapper.func is _forward:
        attributes["forward"] = wrapper.args[1]
    unhook_heads(model)


def _unpatched_class(model_class: type) -> Any:
    return vars(model_class).get("_softmax_xent_base", model_class)


@functools.cache
def _patched_class(base: Any) -> Any:
    """Returns a subclass of `base` with our forward. It has the name and module of `base`, which
    transformers uses to save and look up a model."""

    @functools.wraps(base.forward)
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        return _forward(self, functools.partial(base.forward, self), *arguments, **keywords)

    # When accelerate removes its own wrapper, it strips everything that has a `__wrapped__`.
    vars(forward)["__signature__"] = inspect.signature(vars(forward).pop("__wrapped__"))

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        """Pickles the model by its base class, since pickle cannot find this one by name."""
        reduced = base.__reduce_ex__(self, protocol)
        return (_new_model, (base,), *reduced[2:]) if type(self) is patched else reduced

    names = list(inspect.signature(base.forward).parameters)[1:]
    namespace = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    namespace |= {
        "forward": forward,
        "__reduce_ex__": reduce,
        "_softmax_xent_base": base,
        "_softmax_xent_place_of_labels": names.index("labels") if "labels" in names else len(names),
    }
    patched = type(base)(base.__name__, (base,), namespace)
    return patched


def _new_model(base: type) -> Any:
    return object.__new__(_patched_class(base))


def _around_method(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        return _forward(self, functools.partial(function, self), *arguments, **keywords)

    return forward


# Pickled models name these two functions as attributes of that module.
_new_model.__module__ = _forward.__module__ = "softmax_xent.hf"
