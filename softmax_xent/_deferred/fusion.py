"""`fuse`: any model's head defers its logits, which may then leave the model."""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from softmax_xent._cross_entropy.checks import check_loss_constants
from softmax_xent._cross_entropy.functional import cross_entropy
from softmax_xent._deferred import losses, marking, sharding
from softmax_xent._deferred.formula import Layer
from softmax_xent._deferred.source import may_defer, new_source
from softmax_xent._deferred.tensor import Deferred, stand_in_for, with_real_logits
from softmax_xent._deferred.tracing import is_exporting, must_be_one_graph, warn
from softmax_xent._linear.checks import check_memory_options
from softmax_xent._log_probs.functional import log_probs
from softmax_xent._runtime import torch_private
from softmax_xent._runtime.torch_private import hooks_of

_Head = TypeVar("_Head", bound=nn.Linear)


def fuse(
    head: _Head, *, z_loss: float = 0.0, memory_limit: int | None = None, fp8_backward: bool = False
) -> _Head:
    """Fuses a model's last linear layer with whichever cross-entropy takes its output, in place.

    In training mode with gradients on, the head returns logits that are not made yet. If they reach
    `F.cross_entropy`, `nn.CrossEntropyLoss`, or this package's `cross_entropy` or `log_probs`, the
    linear form runs in their place. Any other use makes them, with one warning.

    Args:
        head: The layer. It keeps its class and its `state_dict`, and can be copied and pickled.
        z_loss: Adds z_loss·logsumexp(logits)² to each row of a cross-entropy in training, unless
            the call has a `z_loss` of its own. A use of the logits that could lose it raises.
        memory_limit: The most bytes of workspace, as in `linear_cross_entropy`.
        fp8_backward: As in `linear_cross_entropy`, wherever the logits are skipped.

    Returns:
        `head` itself.

    Raises:
        TypeError: `head` is no `nn.Linear`.
        ValueError: `hf.patch` already serves this head.
    """
    _check_head(head)
    z_loss = check_loss_constants(0.0, z_loss)[1]
    memory_limit = check_memory_options(memory_limit, True, fp8_backward)
    if any(getattr(hook, "__module__", "") == "softmax_xent.hf" for hook in hooks_of(head)):
        raise ValueError("head is already fused by hf.patch, which takes the same options")
    unfuse(head).register_forward_pre_hook(Fusion(z_loss, memory_limit, fp8_backward))
    return head


def unfuse(head: _Head) -> _Head:
    """Makes `head` return plain logits again, and returns it. An unfused head stays as it is."""
    _check_head(head)
    if (fusion := fusion_of(head)) is not None:
        torch_private.remove_forward_pre_hook(head, fusion)
    return head


def explain(head: nn.Linear) -> str:
    """Says whether a fused head's last call in training skipped its logits, or why not."""
    _check_head(head)
    fusion = fusion_of(head)
    if fusion is None:
        return "This head is not fused, so it makes its logits."
    if not fusion.outcome:
        return "This head is fused, but has had no call in training mode with gradients on."
    return f"In its last call in training, this fused head {fusion.outcome}."


fuse.__module__ = unfuse.__module__ = explain.__module__ = "softmax_xent"  # for pickles


def _check_head(head: object) -> None:
    if not isinstance(head, nn.Linear):
        raise TypeError(f"head must be a model's last nn.Linear, not a {type(head).__name__}")


def fusion_of(head: nn.Module) -> "Fusion | None":
    return next((hook for hook in hooks_of(head) if isinstance(hook, Fusion)), None)


class Fusion:
    """A fused head's forward pre-hook, and the `Owner` of its logits. It holds no reference to the
    head. Pickled heads name this class, its module and its attributes."""

    outlives_forward = True
    remedy = (
        "Use them before optimizer.step(), or take them from a call in evaluation mode or under "
        "torch.no_grad(), or call softmax_xent.unfuse on the head"
    )

    def __init__(self, z_loss: float, memory_limit: int | None, fp8_backward: bool) -> None:
        self.z_loss, self.memory_limit, self.fp8_backward = z_loss, memory_limit, fp8_backward
        self.outcome = ""
        self.has_warned = False

    def __call__(self, head: nn.Linear, arguments: tuple[Any, ...]) -> tuple[Tensor] | None:
        if not head.training:
            return None
        if not torch.is_grad_enabled():
            if torch_private.is_within_autograd_function():
                self.passed_by("it ran in an autograd.Function, as under a reentrant checkpoint")
            return None
        if torch.compiler.is_compiling() and is_exporting():
            self._refuse_to_lose_z_loss("it is being exported")
            return None
        # Logits that leave a compiled graph must be computed, so break the graph at the head.
        if torch.compiler.is_compiling() and not must_be_one_graph():
            return self._mark_uncompiled(head, arguments)  # type: ignore[no-any-return]
        return self._mark(head, arguments)

    def _mark(self, head: nn.Linear, arguments: tuple[Any, ...]) -> tuple[Tensor] | None:
        if len(arguments) != 1 or not isinstance(arguments[0], Tensor):
            self.passed_by("it was not called with one positional argument")
        elif may_defer(arguments[0]):
            return (marking.mark(arguments[0], _Call(self, sharding.may_free_weight(head))),)
        elif not isinstance(arguments[0], marking.Marked):  # hf.log_probs may have marked it
            self.passed_by(marking.WATCHED)
        return None

    _mark_uncompiled = torch.compiler.disable(
        _mark, reason="a fused head's logits can leave a graph only by being made"
    )

    def passed_by(self, cause: str) -> None:
        self._refuse_to_lose_z_loss(cause)
        self.were_made(cause)

    def _refuse_to_lose_z_loss(self, cause: str) -> None:
        if self.z_loss:
            raise RuntimeError(
                f"the z_loss of softmax_xent.fuse might not reach the loss, since {cause}. Give it "
                "to softmax_xent.cross_entropy instead, or detach logits that you only log"
            )

    # The remaining methods implement `Owner`.

    def were_made(self, cause: str) -> None:
        self.outcome = f"made its logits, since {cause}"
        # Under the compiler the warning comes while tracing. Reading the flag would recompile.
        if torch.compiler.is_compiling() or not self.has_warned:
            self.has_warned = True
            warn(f"A head that softmax_xent has fused {self.outcome}. That costs time and memory.")

    def check_gradient_through(self, use: str) -> None:
        self._refuse_to_lose_z_loss(f"{use} makes the logits and passes a gradient to them")

    def take_loss(self, function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        (logits, target, *others), keywords = arguments, dict(keywords)
        if not isinstance(logits, Deferred) or logits.source.owner is not self:
            return None
        of_head = {"memory_limit": self.memory_limit, "fp8_backward": self.fp8_backward}
        if function is log_probs:
            result = losses.fused_log_probs(logits, target, keywords, of_head)
        else:
            if function is functional.cross_entropy:
                keywords = losses.options_of_torchs_call(*others, **keywords)
            keywords["z_loss"] = keywords.get("z_loss") or self.z_loss
            result = losses.fused_cross_entropy(logits, target, keywords, of_head)
        if result is not None:
            self.outcome = "skipped its logits"
        elif self.z_loss and function is not log_probs:
            call, keywords = with_real_logits(((logits, target), keywords), losses.UNFUSED)
            result = cross_entropy(*call, **keywords)
        return result


class _Call:
    """The `Marker` for one call of a fused head."""

    def __init__(self, fusion: Fusion, copies_weight: bool) -> None:
        self.fusion, self.copies_weight = fusion, copies_weight

    def defer(self, layer: Layer) -> Tensor:
        self.fusion.outcome = "deferred its logits, which nothing has used yet"
        source = new_source(self.fusion, layer[0].device)
        return stand_in_for(source, source.linear(layer, self.copies_weight))

    def passed_by(self, cause: str) -> None:
        self.fusion.passed_by(cause)
