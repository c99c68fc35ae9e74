import os
import sys
from unittest import mock

import pytest
import torch
from torch.nn import functional

from softmax_xent._deferred.tensor import Deferred


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def where(request):
    torch.compiler.reset()
    return request.param


@pytest.fixture
def made_logits(monkeypatch):
    """Lists the shapes of the logits that a head makes."""
    from tiny_models import VOCABULARY

    shapes, linear = [], functional.linear

    def spy(*arguments):
        result = linear(*arguments)
        if result.shape[-1] == VOCABULARY and not isinstance(result, Deferred):
            shapes.append(result.shape)
        return result

    monkeypatch.setattr(functional, "linear", spy)
    return shapes


@pytest.fixture(autouse=True)
def _forget_accelerates_choices():
    with mock.patch.dict(os.environ):
        yield
    if accelerate := sys.modules.get("accelerate"):
        accelerate.state.AcceleratorState._reset_state(True)
