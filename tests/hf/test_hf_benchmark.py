"""The benchmark's ways to compute a model's loss agree, on small models."""

import functools

import pytest
import torch

import softmax_xent

pytest.importorskip("trl")
from benchmarks.hf_cases import CASES

SMALL = {"vocab_size": 300, "hidden_size": 28, "intermediate_size": 32, "num_hidden_layers": 1}
CHANGES = {
    "t5": {"vocab_size": 300, "d_model": 16, "d_ff": 16, "num_layers": 1, "num_decoder_layers": 1},
    "bert": SMALL | {"num_attention_heads": 2},
    **{name: {"vocabulary": 300, "width": 16, "layers": 1} for name in ("gpt", "gpt-compiled")},
    "gemma3": SMALL | {"head_dim": 8},
    "llama": SMALL | {"num_attention_heads": 2, "num_key_value_heads": 2},
}


@pytest.mark.filterwarnings("error:.*softmax_xent", "ignore:fp8_backward is passed by")
@pytest.mark.parametrize("name", CASES)
def test_every_way_gives_the_same_loss_and_gradient(name, monkeypatch):
    """In float32, since a random model's loss is within bfloat16's error of a constant."""
    monkeypatch.setattr(torch.nn.Module, "bfloat16", lambda model: model)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    model, ways = CASES[name][0]((4, 16), "cpu", **CHANGES.get(name, SMALL))
    head = (model.head if name.startswith("gpt") else model.get_output_embeddings()).weight
    outcomes = []
    for way in ways.values():
        way.prepare()
        torch.manual_seed(0)
        loss = way.loss()
        outcomes.append((loss, *torch.autograd.grad(loss, head)))
    softmax_xent.trl.disable()
    (expected, grad), *others = outcomes
    assert others
    assert grad.any()
    for loss, other_grad in others:
        torch.testing.assert_close(loss, expected, rtol=1e-5, atol=0)
        assert (other_grad - grad).norm() < 1e-4 * grad.norm()
