"""torch's private names stand in one file, and this torch has every one of them."""

import ast
import re
from pathlib import Path

import pytest
import torch

import softmax_xent

PACKAGE = Path(softmax_xent.__file__).parent
FILE = PACKAGE / "_runtime" / "torch_private.py"
TEXT = FILE.read_text("utf-8")

# What that file reads from the objects that it is given, and an example of each such object.
EXAMPLES = {
    "Tensor": lambda: torch.Tensor,
    "tensor": lambda: torch.zeros(1),
    "module": torch.nn.Identity,
    "_forward_ad": lambda: torch.autograd.forward_ad,
}
PATHS = re.findall(rf"\b(?:torch|{'|'.join(EXAMPLES)})(?:\.\w+)*\._[a-zA-Z][\w.]*", TEXT)


@pytest.mark.parametrize("path", sorted(set(PATHS)))
def test_torch_still_has(path):
    root, *names = path.split(".")
    value = torch if root == "torch" else EXAMPLES[root]()
    for name in names:
        assert hasattr(value, name), f"torch {torch.__version__} has lost {path}"
        value = getattr(value, name)


def test_torch_still_has_the_names_that_are_read_as_strings():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

    leaf = torch.zeros(1, requires_grad=True)
    native, custom = leaf.exp(), Square.apply(leaf)
    assert hasattr(native.grad_fn._raw_saved_result, "unpack_hook")
    assert hasattr(custom.grad_fn._raw_saved_tensors[0], "unpack_hook")
    assert "_modules" in vars(torch.nn.Identity())
    assert "apply" in vars(torch._C._FunctionBase)
    assert hasattr(torch.nn.Module, "_replicate_for_data_parallel")


def names_defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr


def names_used_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
            yield from (*node.module.split("."), *(alias.name for alias in node.names))
        elif isinstance(node, ast.Import):
            yield from (name for alias in node.names for name in alias.name.split("."))


def test_no_other_file_uses_a_private_name_that_the_package_does_not_define():
    trees = {file: ast.parse(file.read_text("utf-8")) for file in PACKAGE.rglob("*.py")}
    del trees[FILE]
    own = {name for tree in trees.values() for name in names_defined_in(tree)}
    own |= {"_replace", "_asdict", "_make", "_fields"}  # of a NamedTuple
    foreign = {
        f"{file.name}: {name}"
        for file, tree in trees.items()
        for name in names_used_in(tree)
        if re.match(r"_(?!_|softmax_xent)", name) and name not in own
    }
    assert not foreign
