"""An `Op` refuses options that a traced call would lose."""

from typing import NamedTuple

import pytest

from softmax_xent._runtime.op import Op


class Inner(NamedTuple):
    scale: float
    added: bool = False


class Outer(NamedTuple):
    dim: int
    inner: Inner


def define(name, **attributes):
    attributes = {
        "name": f"example_{name}",
        "tensor_schema": "Tensor input",
        "options_schema": "int dim, float scale",
        "make_options": staticmethod(lambda dim, scale: Outer(dim, Inner(scale))),
        "flatten_options": lambda self, options: (options.dim, options.inner.scale),
    } | attributes
    return type("Example", (Op,), attributes)()


def test_an_option_that_the_schema_lacks():
    with pytest.raises(TypeError, match=r"schema of Example lacks the options \['added'\]"):
        define("lacking")
    assert define("declared", unrecorded_options=["added"]).forward_operator


def test_options_that_are_flattened_in_another_order():
    def swapped(self, options):
        return options.inner.scale, options.dim

    with pytest.raises(TypeError, match="flatten_options of Example"):
        define("swapped", unrecorded_options=["added"], flatten_options=swapped)
