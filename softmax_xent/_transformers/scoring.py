"""A model's own log-probabilities, and its divergence from a teacher, from deferred logits."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from softmax_xent._deferred.formula import Formula
from softmax_xent._deferred.tensor import formula_of, with_real_logits
from softmax_xent._distillation.functional import distillation_loss, linear_distillation_loss
from softmax_xent._log_probs.functional import linear_log_probs, log_probs
from softmax_xent._log_probs.top_functional import linear_top_log_probs, top_log_probs
from softmax_xent._runtime.checks import as_integer
from softmax_xent._transformers import keywords, models
from softmax_xent._transformers.reading import read_logits
from softmax_xent._transformers.sequences import Arranged, arrange

IGNORED = -100
_UNFUSED = "they could not be fused with the head"


class Task:
    """A model, the inputs to run it on, and the label that each of its last positions predicts."""

    def __init__(
        self,
        name: str,
        wrapper: nn.Module,
        labels: Any,
        inputs: dict[str, Any],
        takes_ids: bool = False,
    ) -> None:
        """With `takes_ids`, a position may have several labels."""
        self.wrapper = wrapper
        self.model = models.language_model_in(wrapper, name)
        keywords.check(wrapper, self.model, inputs)
        labels = _default_labels(self.model, inputs) if labels is None else labels
        _check_labels(self.model, labels, inputs, takes_ids)
        self.shift = int(models.is_causal(self.model))
        batch = Arranged(inputs, labels.shape[:2])
        if self.shift:
            batch = arrange(wrapper, self.model, inputs, labels.shape[:2])
        if batch.is_predicted is not None:
            counts = batch.is_predicted.to(labels.device)
            labels = labels.where(counts if labels.dim() == 2 else counts[..., None], IGNORED)
        self.labels, self.inputs, self._batch = labels[:, self.shift :], batch.inputs, batch
        if models.is_encoder_decoder(self.model) and labels.dim() == 2:
            # The model makes its decoder's inputs from the labels.
            self.inputs = inputs | {"labels": labels}

    def shifted_support(self, support: object) -> Tensor:
        shape = [len(self.labels), self.labels.shape[1] + self.shift]
        if not isinstance(support, Tensor) or support.dim() != 3 or [*support.shape[:2]] != shape:
            raise ValueError(
                f"support must be a tensor of shape [{shape[0]}, {shape[1]}, K], unshifted as the "
                f"labels are, not {_shape_or_type(support)}"
            )
        return support[:, self.shift :]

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


def _shape_or_type(value: object) -> object:
    return list(value.shape) if isinstance(value, Tensor) else type(value).__name__


def _check_labels(model: Any, labels: object, inputs: dict[str, Any], takes_ids: bool) -> None:
    if not isinstance(labels, Tensor) or not 2 <= labels.dim() <= 2 + takes_ids:
        shapes = "(batch, length) or (batch, length, K)" if takes_ids else "(batch, length)"
        raise ValueError(f"labels must be a tensor of shape {shapes}, not {_shape_or_type(labels)}")
    prefix = "decoder_" if models.is_encoder_decoder(model) else ""
    names = f"{prefix}input_ids", f"{prefix}inputs_embeds"
    if prefix and labels.dim() == 3 and all(inputs.get(name) is None for name in names):
        raise ValueError(
            "labels with K ids do not give the decoder's inputs; pass decoder_input_ids"
        )
    for name in names:
        if isinstance(tokens := inputs.get(name), Tensor) and tokens.shape[:2] != labels.shape[:2]:
            raise ValueError(
                f"labels have shape {list(labels.shape)}, but the logits follow {name}, which has "
                f"{list(tokens.shape)}. Pass unshifted labels, with -100 where none counts"
            )


def _of_logits(
    logits: Formula | Tensor, functions: Any, ids_or_k: Any, of_head: dict[str, Any], **options: Any
) -> Any:
    """Runs a loss on logits or on a formula. `functions` is the pair of the function on logits and
    its linear form, and `of_head` has the keywords that only the latter takes."""
    if not isinstance(logits, Formula):
        return functions[0](logits, ids_or_k, **options)
    hidden, weight, bias = logits.layer()
    with logits.autocast():
        return functions[1](
            hidden, weight, ids_or_k, linear_bias=bias, logit_scale=logits.scale,
            softcap=logits.cap, num_classes=logits.classes, **of_head, **options,
        )  # fmt: skip


def model_log_probs(
    task: Task, of_head: dict[str, Any], support: Tensor | None, **options: Any
) -> Sequence[Tensor]:
    """Returns the log-probabilities, and then any stats."""
    support = None if support is None else task.shifted_support(support)

    def read(logits: Tensor) -> Sequence[Tensor]:
        result = _of_logits(
            task.labelled(logits), (log_probs, linear_log_probs), task.labels.to(logits.device),
            of_head, support=None if support is None else support.to(logits.device), **options,
        )  # fmt: skip
        if isinstance(result, Tensor):
            return [result]
        return [result[0], result[1].logsumexp, result[1].entropy, result[1].argmax]

    return read_logits(task.wrapper, task.model, task.inputs, read, "hf.log_probs")


def model_top_log_probs(
    task: Task, k: int, of_head: dict[str, Any], **options: Any
) -> Sequence[Tensor]:
    """Returns the values and the indices, which are 0 and −100 where the label is ignored."""

    def read(logits: Tensor) -> Sequence[Tensor]:
        functions = top_log_probs, linear_top_log_probs
        values, indices = _of_logits(task.labelled(logits), functions, k, of_head, **options)
        counts = (task.labels != IGNORED).to(logits.device)[..., None]
        return [values.where(counts, 0), indices.where(counts, IGNORED)]

    with torch.no_grad():
        return read_logits(task.wrapper, task.model, task.inputs, read, "hf.top_log_probs")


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
    student: Formula | Tensor,
    teacher: Formula | Tensor,
    memory_limit: int | None,
    num_classes: int | None,
    **options: Any,
) -> Any:
    if not isinstance(student, Formula):
        if isinstance(teacher, Formula):
            teacher = teacher.logits(torch.promote_types(teacher.dtype, torch.float32))
        return distillation_loss(student, teacher, num_classes=num_classes, **options)
    assert isinstance(teacher, Formula), "else the student has made its logits too"
    num_classes = _shared_classes(student, teacher, num_classes)
    # Each head keeps its own dtype, which one autocast for both would not give.
    (hidden, weight, bias), of_teacher = student.cast_layer(), teacher.cast_layer()
    with torch.autocast(hidden.device.type, enabled=False):
        return linear_distillation_loss(
            hidden, weight, *of_teacher[:2], linear_bias=bias, teacher_bias=of_teacher[2],
            logit_scale=student.scale, softcap=student.cap, teacher_logit_scale=teacher.scale,
            teacher_softcap=teacher.cap, memory_limit=memory_limit, num_classes=num_classes,
            **options,
        )  # fmt: skip


def _shared_classes(student: Formula, teacher: Formula, num_classes: int | None) -> int:
    """Returns the class count for both models. Either may already have sliced its padding off."""
    own, other = (len(f.weights[0]) if f.classes is None else f.classes for f in (student, teacher))
    counts = f"the teacher has {other} classes, {{}} the student has {own}"
    if num_classes is None and own != other:
        raise ValueError(f"{counts.format('but')}. If one head is only padded, pass num_classes")
    if num_classes is not None and as_integer("num_classes", num_classes) > min(own, other):
        raise ValueError(f"num_classes is {num_classes}, but {counts.format('and')}")
    return own if num_classes is None else num_classes
