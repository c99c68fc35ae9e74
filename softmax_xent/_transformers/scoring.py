"""A model's own log-probabilities, and its divergence from a teacher, from deferred logits."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from softmax_xent._distillation.functional import distillation_loss, linear_distillation_loss
from softmax_xent._log_probs.functional import linear_log_probs, log_probs
from softmax_xent._transformers import keywords, models
from softmax_xent._transformers.deferred import formula_of, with_real_logits
from softmax_xent._transformers.formula import Formula
from softmax_xent._transformers.reading import read_logits
from softmax_xent._transformers.sequences import Arranged, arrange

IGNORED = -100
_UNFUSED = "they could not be fused with the head"


class Task:
    """A model, the inputs to run it on, and the label that each of its last positions predicts."""

    def __init__(self, name: str, wrapper: nn.Module, labels: Any, inputs: dict[str, Any]) -> None:
        self.wrapper = wrapper
        self.model = models.language_model_in(wrapper, name)
        keywords.check(wrapper, self.model, inputs)
        labels = _default_labels(self.model, inputs) if labels is None else labels
        _check_labels(self.model, labels, inputs)
        self.shift = int(models.is_causal(self.model))
        batch = Arranged(inputs, labels.shape)
        if self.shift:
            batch = arrange(wrapper, self.model, inputs, labels.shape)
        if batch.is_predicted is not None:
            labels = labels.where(batch.is_predicted.to(labels.device), IGNORED)
        self.labels, self.inputs, self._batch = labels[:, self.shift :], batch.inputs, batch
        if models.is_encoder_decoder(self.model):  # it makes its decoder's inputs from the labels
            self.inputs = inputs | {"labels": labels}

    def labelled(self, logits: Tensor, cause: str | None = None) -> Formula | Tensor:
        """Returns the logits that predict the labels, as a formula unless there is a `cause`."""
        batch, length = self._batch.shape
        if logits.dim() != 3 or logits.shape[0] != batch or logits.shape[1] < length:
            raise ValueError(
                f"labels have shape {[batch, length]}, but the logits have {list(logits.shape)}"
            )
        logits = logits[:, logits.shape[1] - length :]  # prompt tuning puts positions in front
        if cause is None and (formula := formula_of(logits)) is not None:
            return formula.with_rows(self._predictors)
        return self._predictors(with_real_logits(logits, cause or _UNFUSED))

    def _predictors(self, rows: Tensor) -> Tensor:
        if (places := self._batch.predictors) is None:
            return rows[:, : rows.shape[1] - self.shift]
        return rows.flatten(0, 1)[places[:, 1:].to(rows.device)]


def _default_labels(model: Any, inputs: dict[str, Any]) -> Tensor:
    tokens, mask = inputs.get("input_ids"), inputs.get("attention_mask")
    if models.is_encoder_decoder(model) or not isinstance(tokens, Tensor):
        raise ValueError("labels are needed with an encoder-decoder model, or without input_ids")
    if mask is None:
        return tokens
    if not isinstance(mask, Tensor) or mask.shape != tokens.shape:
        raise ValueError("labels are needed unless attention_mask has the shape of input_ids")
    return tokens.masked_fill(mask == 0, IGNORED)


def _check_labels(model: Any, labels: object, inputs: dict[str, Any]) -> None:
    if not isinstance(labels, Tensor) or labels.dim() != 2:
        given = list(labels.shape) if isinstance(labels, Tensor) else type(labels).__name__
        raise ValueError(f"labels must be a tensor of shape (batch, length), not {given}")
    prefix = "decoder_" if models.is_encoder_decoder(model) else ""
    for name in f"{prefix}input_ids", f"{prefix}inputs_embeds":
        if isinstance(tokens := inputs.get(name), Tensor) and tokens.shape[:2] != labels.shape:
            raise ValueError(
                f"labels have shape {list(labels.shape)}, but the logits follow {name}, which has "
                f"{list(tokens.shape)}. Pass unshifted labels, with -100 where none counts"
            )


def model_log_probs(task: Task, of_head: dict[str, Any], **options: Any) -> Sequence[Tensor]:
    """Returns the log-probabilities, and then any stats. `of_head` are the linear form's own
    keywords."""

    def read(logits: Tensor) -> Sequence[Tensor]:
        own, labels = task.labelled(logits), task.labels.to(logits.device)
        if not isinstance(own, Formula):
            result = log_probs(own, labels, **options)
        else:
            hidden, weight, bias = own.layer()
            with own.autocast():
                result = linear_log_probs(
                    hidden, weight, labels, linear_bias=bias, logit_scale=own.scale,
                    softcap=own.cap, **of_head, **options,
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
    for name in *keywords.caches_in(student.inputs), "encoder_outputs":
        if student.inputs.get(name) is not None:
            raise ValueError(
                f"{name} belongs to one model, but the student and teacher would share it"
            )
    taught: list[Formula | Tensor] = []

    def read_teacher(logits: Tensor) -> Sequence[Tensor]:
        taught.append(teacher.labelled(logits))
        return []

    def read_student(logits: Tensor) -> Sequence[Tensor]:
        target, mask = taught.pop(), student.labels.to(logits.device) != IGNORED
        cause = None if isinstance(target, Formula) else "the teacher made its own"
        own = student.labelled(logits, cause)
        return [_divergence(own, target, memory_limit, mask=mask, **options)]

    name = "hf.distillation_loss"
    with torch.no_grad():
        read_logits(teacher.wrapper, teacher.model, teacher.inputs, read_teacher, name, True)
    return read_logits(student.wrapper, student.model, student.inputs, read_student, name)[0]


def _divergence(
    student: Formula | Tensor, teacher: Formula | Tensor, memory_limit: int | None, **options: Any
) -> Any:
    if not isinstance(student, Formula):
        if isinstance(teacher, Formula):
            teacher = teacher.logits(torch.promote_types(teacher.dtype, torch.float32))
        return distillation_loss(student, teacher, **options)
    assert isinstance(teacher, Formula), "else the student has made its logits too"
    # Each head keeps its own dtype, which one autocast for both would not give.
    (hidden, weight, bias), of_teacher = student.cast_layer(), teacher.cast_layer()
    with torch.autocast(hidden.device.type, enabled=False):
        return linear_distillation_loss(
            hidden, weight, *of_teacher[:2], linear_bias=bias, teacher_bias=of_teacher[2],
            logit_scale=student.scale, softcap=student.cap, teacher_logit_scale=teacher.scale,
            teacher_softcap=teacher.cap, memory_limit=memory_limit, **options,
        )  # fmt: skip
