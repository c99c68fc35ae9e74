"""What mypy says of a user's code. Each line that must be an error ignores just that error."""

import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import softmax_xent
from softmax_xent import distributed
from softmax_xent._cross_entropy import functional as loss_functions
from softmax_xent._cross_entropy import linear_functional as linear_functions
from softmax_xent._distillation import functional as distillation_functions
from softmax_xent._log_probs import functional as log_probs_functions

SAMPLE = """
import torch
from torch import Tensor
from typing_extensions import assert_type

import softmax_xent as sx
from softmax_xent import RowStats, compat


def train(x: Tensor, w: Tensor, y: Tensor, model: torch.nn.Linear, name: str, flag: bool) -> None:
    assert_type(sx.cross_entropy(x, y, reduction=name, softcap=30, dim=-1), Tensor)
    assert_type(sx.linear_cross_entropy(x, w, y, reduction=name, memory_limit=None), Tensor)
    assert_type(sx.distributed.cross_entropy(x, y, num_classes=8, reduction=name), Tensor)
    assert_type(sx.distributed.linear_cross_entropy(x, w, y, num_classes=8, z_loss=0.1), Tensor)
    assert_type(sx.log_probs(x, y, temperature=w), Tensor)
    assert_type(sx.linear_log_probs(x, w, y, return_stats=True)[1], RowStats)
    assert_type(sx.distributed.log_probs(x, y, num_classes=8, softcap=30), Tensor)
    assert_type(sx.distillation_loss(x, x, beta=0.5, mask=y), Tensor)
    assert_type(sx.linear_distillation_loss(x, w, x, w, teacher_softcap=30), Tensor)
    assert_type(sx.binary_cross_entropy_with_logits(x, y, reduction=name), Tensor)
    assert_type(compat.softmax_with_cross_entropy(x, y), Tensor)
    assert_type(compat.softmax_with_cross_entropy(x, y, return_softmax=True)[1], Tensor)
    assert_type(sx.hf.patch(model, skip_logits=False), torch.nn.Linear)
    sx.cross_entropy(x, y, return_stats=flag).backward()  # a flag that is not known stays unchecked

    loss, stats = sx.cross_entropy(x, y, return_stats=True)
    assert_type(loss, Tensor)
    assert_type(stats, RowStats)
    assert_type(stats.entropy, Tensor)

    stats.entropyy  # type: ignore[attr-defined]
    sx.cross_entropy(x, y, return_stats=True).backward()  # type: ignore[attr-defined]
    sx.linear_cross_entropy(x, w, y, return_stats=True).backward()  # type: ignore[attr-defined]
    pair = sx.distributed.cross_entropy(x, y, num_classes=8, return_stats=True)
    pair.backward()  # type: ignore[attr-defined]
    sx.hf.patch(model, skip_logit=True)  # type: ignore[call-arg]
    sx.cross_entropy(x, y, soft_cap=30.0)  # type: ignore[call-overload]
    sx.cross_entropi  # type: ignore[attr-defined]
"""


def test_mistakes_are_errors_and_nothing_else_is(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "sample.py").write_text(SAMPLE)
    flags = "--warn-unused-ignores", "--follow-imports=silent", "--ignore-missing-imports"
    command = (
        sys.executable,
        "-m",
        "mypy",
        *flags,
        f"--cache-dir={tmp_path}",
        tmp_path / "sample.py",
    )
    root = Path(softmax_xent.__file__).parents[1]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("function", "keywords"),
    [
        (softmax_xent.cross_entropy, loss_functions._Keywords),
        (softmax_xent.linear_cross_entropy, linear_functions.LinearKeywords),
        (softmax_xent.log_probs, log_probs_functions.Keywords),
        (softmax_xent.linear_log_probs, log_probs_functions.LinearKeywords),
        (softmax_xent.distillation_loss, distillation_functions._Keywords),
        (softmax_xent.linear_distillation_loss, distillation_functions._LinearKeywords),
        (distributed.cross_entropy, distributed._Keywords),
    ],
)
def test_the_overloads_know_every_keyword(function, keywords):
    parameters = inspect.signature(function).parameters.values()
    own = {p.name: p.annotation for p in parameters if p.kind is p.KEYWORD_ONLY}
    spelled_out = {"return_stats", "num_classes", "class_offset", "group"}
    spelled_out -= keywords.__annotations__.keys()
    assert keywords.__annotations__ == {name: own[name] for name in own.keys() - spelled_out}
