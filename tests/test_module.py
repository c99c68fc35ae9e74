"""CrossEntropyLoss, and what users have stored of it."""

import copy
import pickle
from pathlib import Path

import torch
from oracle import labels_for, peaked

from softmax_xent import CrossEntropyLoss, cross_entropy

OPTIONS = {
    "ignore_index": 1,
    "label_smoothing": 0.1,
    "dim": -1,
    "from_logits": False,
    "loss_dtype": torch.float64,
    "inplace_backward": True,
}


def test_passes_every_option_on(device):
    input, weight = peaked((4, 6, 3)).softmax(-1), torch.rand(3)
    labels = labels_for(input, 2, ignored=0)
    loss = CrossEntropyLoss(weight, **OPTIONS)(input, labels, normalizer=5)
    expected = cross_entropy(input, labels, weight, normalizer=5, **OPTIONS)
    torch.testing.assert_close(loss, expected, rtol=0, atol=0)


def test_stands_in_for_torchs(device):
    theirs = torch.nn.CrossEntropyLoss(torch.rand(5), reduction="sum")
    ours = CrossEntropyLoss(torch.ones(5), reduction="sum")
    ours.load_state_dict(theirs.state_dict())
    assert isinstance(ours, torch.nn.CrossEntropyLoss)
    assert ours.state_dict().keys() == theirs.state_dict().keys()
    input = peaked((7, 5))
    labels = labels_for(input)
    torch.testing.assert_close(ours(input, labels), theirs(input, labels))


def test_copies_and_stored_pickles_keep_everything():
    module = CrossEntropyLoss(torch.tensor([1.0, 2.0, 3.0]), reduction="sum", **OPTIONS)
    # Written by release 0.1.0. Every later one must open it.
    stored = pickle.loads((Path(__file__).parent / "data/loss-0.1.0.pickle").read_bytes())
    for other in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), stored):
        assert type(other) is CrossEntropyLoss
        assert {name: getattr(other, name) for name in OPTIONS} == OPTIONS
        assert (other.weight.tolist(), other.reduction) == ([1, 2, 3], "sum")
