"""Imports point down the table of layers in docs/design.md."""

import ast
import re
from pathlib import Path

import pytest

import softmax_xent

PACKAGE = Path(softmax_xent.__file__).parent
LAYERS = [
    ["_C", "_stats"],
    ["_runtime"],
    ["_linear"],
    ["_cross_entropy", "_softmax", "_pointwise"],
    ["_log_probs", "_distillation", "_user_loss"],
    ["_deferred"],
    ["_transformers", "_parallel", "compat"],
    ["_migrations"],
]
HEIGHTS = {name: height for height, names in enumerate(LAYERS) for name in names}


def imported_by(file):
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("softmax_xent"):
            yield from (f"{node.module}.{alias.name}".split(".")[1] for alias in node.names)


@pytest.mark.parametrize(
    "folder", sorted(file.parent.name for file in PACKAGE.glob("*/__init__.py"))
)
def test_no_import_points_upward(folder):
    names = {name for file in (PACKAGE / folder).glob("*.py") for name in imported_by(file)}
    assert names
    assert {name for name in names - {folder} if HEIGHTS[name] >= HEIGHTS[folder]} == set()


def test_the_linear_engine_names_no_client():
    for file in (PACKAGE / "_linear").glob("*.py"):
        text = file.read_text("utf-8")
        assert not re.findall(r"teacher|temperature|divergence|log.prob|\bids\b", text), file
