"""Opens models that earlier releases patched and pickled, and gives them today's patch."""

import functools
import inspect
from typing import Any

from torch import nn

from softmax_xent._runtime import torch_private
from softmax_xent._transformers import patch
from softmax_xent._transformers.head import add_hook, unhook_heads
from softmax_xent._transformers.loss import _Loss

_Loss.fp8_backward = False  # up to 0.4.0, the pickled object lacks it


class _Head(nn.Linear):
    """Up to 0.4.0, the patch gave the head this class."""

    __module__ = "softmax_xent.hf"

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: value for name, value in state.items() if name != "defers"})
        self.__class__ = nn.Linear  # type: ignore[assignment]
        add_hook(self)


class _Patch:
    """In 0.3.0 this object was the model's `forward`, and `loss` and `replicate` were attributes
    of the model too."""

    __module__ = "softmax_xent.hf"

    model: Any
    replaced: dict[str, Any]  # what those three attributes had been, or None
    shifts: bool
    skip_logits: bool
    label_smoothing: float
    z_loss: float

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if torch_private.has_module_state(self.model):
            _migrate(self.model)
        else:  # this object is part of the model's state, which pickle sets next
            vars(self.model)["__setstate__"] = functools.partial(_set_state, self.model)

    def new_loss(self) -> _Loss:
        return _Loss(self.shifts, self.skip_logits, self.label_smoothing, self.z_loss)

    # Other objects in the pickle may refer to this one, such as a later wrapper of `forward`. The
    # remaining methods keep those working.

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._forward()(*arguments, **keywords)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._forward())

    def loss(self, *arguments: Any, **keywords: Any) -> Any:
        return self.new_loss()(*arguments, **keywords)

    def replicate(self) -> Any:
        return torch_private.replicate_for_data_parallel(self.model)

    def _forward(self) -> Any:
        return self.replaced["forward"] or functools.partial(type(self.model).forward, self.model)


def _set_state(model: Any, state: dict[str, Any]) -> None:
    del vars(model)["__setstate__"]
    model.__setstate__(state)
    _migrate(model)


def _migrate(model: Any) -> None:
    attributes = vars(model)
    old = getattr(attributes.get("_loss_function"), "__self__", None)
    if not isinstance(old, _Patch) or not vars(old):
        return
    for name, replaced in old.replaced.items():
        value = attributes.get(name)
        if getattr(value, "__self__", value) is old:
            del attributes[name]
            if replaced is not None:
                attributes[name] = replaced
    unhook_heads(model)
    patch.apply(model, old.new_loss())
