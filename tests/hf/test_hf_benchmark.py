"""The benchmark's ways to compute a model's loss agree, on small models."""

import pytest
import torch

import softmax_xent

pytest.importorskip("trl")
from benchmarks.hf_cases import CASES

SMALL = {"vocab_size": 300, "hidden_size": 28, "intermediate_size": 32, "num_hidden_layers": 1}
CHANGES = {
    "t5": {"vocab_size": 300, "d_model": 16, "d_ff": 16, "num_layers": 1, "num_decoder_layers": 1},
    "bert": SMALL | {"num_attention_heads": 2},
    "llama": SMALL | {"num_attention_heads": 2, "num_key_value_heads": 2},
}


@pytest.mark.filterwarnings("error:.*softmax_xent")
@pytest.mark.parametrize("name", CASES)
def test_every_way_gives_the_same_loss(name):
    _, ways = CASES[name][0]((4, 16), "cpu", **CHANGES.get(name, SMALL))
    losses = []
    for way in ways.values():
        way.prepare()
        torch.manual_seed(0)
        losses.append(way.loss().float())
        losses[-1].backward()
    softmax_xent.trl.disable()
    torch.testing.assert_close(losses[1:], losses[:1] * (len(ways) - 1), rtol=0.02, atol=0)
