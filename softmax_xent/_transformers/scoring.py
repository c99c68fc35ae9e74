"""A model's own log-probabilities, and its divergence from a teacher, from deferred logits."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from softmax_xent._distillation.functional import distillation_loss, linear_distillation_loss
from softmax_xent._log_probs.functional import linear_log_probs, log_probs
from softmax_xent._transformers import models
from softmax_xent._transformers.deferred import formula_of, with_real_logits
from softmax_xent._transformers.formula import Formula
from softmax_xent._transformers.reading import read_logits

IGNORED = -100
_UNFUSED = "they could not be fused with the head"


class Task:
    """A model, the inputs to run it on, and the label that each of its last positions predicts."""

    def __init__(self, name: str, wrapper: nn.Module, labels: Any, inputs: dict[str, Any]) -> None:
        self.wrapper = wrapper
        found = models.models_in(wrapper, name)
        path, *others = models.candidates(found)
        if others:
            raise ValueError(f"{name} must hold one language model, not {models.listed(found)}")
        self.model = found[path]
        labels = _default_labels(self.model, inputs) if labels is None else labels
        if not isinstance(labels, Tensor) or labels.dim() != 2:
            given = list(labels.shape) if isinstance(labels, Tensor) else type(labels).__name__
            raise ValueError(f"labels must be a tensor of shape (batch, length), not {given}")
        self.shift = int(models.is_causal(self.model))
        self.shape, self.labels = labels.shape, labels[:, self.shift :]
        # Only the model knows how it makes its decoder's inputs from the labels.
        self.inputs = (
            inputs | {"labels": labels} if self.model.config.is_encoder_decoder else inputs
        )

    def labelled(self, logits: Tensor) -> Tensor:
        """Drops the positions that predict no label. Prompt tuning puts some in front."""
        batch, length = self.shape
        if logits.dim() != 3 or logits.shape[0] != batch or logits.shape[1] < length:
            raise ValueError(
                f"labels have shape {list(self.shape)}, but the logits have {list(logits.shape)}"
            )
        positions = logits.shape[1]
        return logits[:, positions - length : positions - self.shift]


def _default_labels(model: Any, inputs: dict[str, Any]) -> Tensor:
    tokens, mask = inputs.get("input_ids"), inputs.get("attention_mask")
    if model.config.is_encoder_decoder or not isinstance(tokens, Tensor):
        raise ValueError("labels are needed with an encoder-decoder model, or without input_ids")
    if mask is None:
        return tokens
    if not isinstance(mask, Tensor) or mask.shape != tokens.shape:
        raise ValueError("labels are needed unless attention_mask has the shape of input_ids")
    return tokens.masked_fill(mask == 0, IGNORED)


def model_log_probs(task: Task, memory_limit: int | None, **options: Any) -> Sequence[Tensor]:
    """Returns the log-probabilities, and then any stats."""

    def read(logits: Tensor) -> Sequence[Tensor]:
        logits, labels = task.labelled(logits), task.labels.to(logits.device)
        if (formula := formula_of(logits)) is None:
            result = log_probs(with_real_logits(logits, _UNFUSED), labels, **options)
        else:
            hidden, weight, bias = formula.layer()
            with formula.autocast():
                result = linear_log_probs(
                    hidden, weight, labels, linear_bias=bias, logit_scale=formula.scale,
                    softcap=formula.cap, memory_limit=memory_limit, **options,
                )  # fmt: skip
        if isinstance(result, Tensor):
            return [result]
        return [result[0], result[1].logsumexp, result[1].entropy, result[1].argmax]

    return read_logits(task.wrapper, task.model, task.inputs, read, "hf.log_probs")


def model_divergence(
    student: Task, teacher: Task, memory_limit: int | None, **options: Any
) -> Tensor:
    if student.shift != teacher.shift:
        raise ValueError(
            f"the student is a {type(student.model).__name__} and the teacher a "
            f"{type(teacher.model).__name__}, but only one of them predicts the next token"
        )
    taught: list[Formula | Tensor] = []

    def read_teacher(logits: Tensor) -> Sequence[Tensor]:
        logits = teacher.labelled(logits)
        formula = formula_of(logits)
        taught.append(with_real_logits(logits, _UNFUSED) if formula is None else formula)
        return []

    def read_student(logits: Tensor) -> Sequence[Tensor]:
        logits, mask = student.labelled(logits), student.labels.to(logits.device) != IGNORED
        return [_divergence(logits, taught.pop(), memory_limit, mask=mask, **options)]

    name = "hf.distillation_loss"
    with torch.no_grad():
        read_logits(teacher.wrapper, teacher.model, teacher.inputs, read_teacher, name, True)
    return read_logits(student.wrapper, student.model, student.inputs, read_student, name)[0]


def _divergence(
    logits: Tensor, teacher: Formula | Tensor, memory_limit: int | None, **options: Any
) -> Any:
    student = formula_of(logits)
    if student is None or not isinstance(teacher, Formula):
        if isinstance(teacher, Formula):
            teacher = teacher.logits(torch.promote_types(teacher.dtype, torch.float32))
        logits = with_real_logits(logits, "the teacher made its own")
        return distillation_loss(logits, teacher, **options)
    # Each head keeps its own dtype, which one autocast for both would not give.
    (hidden, weight, bias), of_teacher = student.cast_layer(), teacher.cast_layer()
    with torch.autocast(hidden.device.type, enabled=False):
        return linear_distillation_loss(
            hidden, weight, *of_teacher[:2], linear_bias=bias, teacher_bias=of_teacher[2],
            logit_scale=student.scale, softcap=student.cap, teacher_logit_scale=teacher.scale,
            teacher_softcap=teacher.cap, memory_limit=memory_limit, **options,
        )  # fmt: skip
