"""The modules, and what users have stored of them."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from linear_oracle import layer
from oracle import CONSTANTS, labels_for, peaked

from softmax_xent import (
    CrossEntropyLoss,
    LinearCrossEntropyLoss,
    cross_entropy,
    linear_cross_entropy,
)

OPTIONS = {
    "ignore_index": 1,
    "label_smoothing": 0.1,
    "dim": -1,
    "from_logits": False,
    "loss_dtype": torch.float64,
    "inplace_backward": True,
}
EXTRAS = CONSTANTS | {"return_stats": True}
LINEAR_OPTIONS = {
    "ignore_index": 1,
    "label_smoothing": 0.1,
    "loss_dtype": torch.float64,
    "memory_limit": 2**24,
    "skip_ignored": False,
    **EXTRAS,
}


def stored():
    """A CrossEntropyLoss and a LinearCrossEntropyLoss, as release 0.3.0 pickled them."""
    return pickle.loads((Path(__file__).parents[1] / "data/0.3.0/modules.pickle").read_bytes())


def assert_same(actual, expected):
    torch.testing.assert_close(
        *((loss, vars(stats)) for loss, stats in (actual, expected)), rtol=0, atol=0
    )


def test_passes_every_option_on(device):
    input, weight = peaked((4, 6, 3)).softmax(-1), torch.rand(3)
    labels = labels_for(input, 2, ignored=0)
    loss = CrossEntropyLoss(weight, **OPTIONS)(input, labels, normalizer=5)
    expected = cross_entropy(input, labels, weight, normalizer=5, **OPTIONS)
    torch.testing.assert_close(loss, expected, rtol=0, atol=0)
    weights = torch.rand(labels.shape)
    assert_same(
        CrossEntropyLoss(dim=-1, **EXTRAS)(input, labels, sample_weight=weights),
        cross_entropy(input, labels, dim=-1, sample_weight=weights, **EXTRAS),
    )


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
    input, labels = torch.full((2, 3), 1 / 3), torch.tensor([0, 2])
    for other in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), stored()[0]):
        assert type(other) is CrossEntropyLoss
        assert {name: getattr(other, name) for name in OPTIONS} == OPTIONS
        assert (other.weight.tolist(), other.reduction) == ([1, 2, 3], "sum")
        assert other(input, labels) == module(input, labels)


@pytest.mark.parametrize("out_features", [(), (2, 3)], ids=str)
def test_linear_passes_every_option_on(planned_device, out_features):
    input, _, _, labels = layer((6,), 4, 5, positions=out_features)
    labels, weight = labels.clamp(min=0), torch.rand(5)
    module = LinearCrossEntropyLoss(
        4, 5, out_features=out_features, bias=True, weight=weight, **LINEAR_OPTIONS
    )
    shape, each_call = (
        (5, *out_features),
        {"sample_weight": torch.rand(labels.shape), "normalizer": 5},
    )
    options = {"linear_bias": module.linear.bias.view(shape), "weight": weight, **LINEAR_OPTIONS}
    expected = linear_cross_entropy(
        input, module.linear.weight.view(*shape, 4), labels, **options, **each_call
    )
    assert_same(module(input, labels, **each_call), expected)
    module.memory_limit = 1
    with pytest.raises(ValueError, match="memory_limit"):
        module(input, labels)


@pytest.mark.skipif(not hasattr(torch.nn, "LinearCrossEntropyLoss"), reason="needs torch 2.13")
@pytest.mark.parametrize("out_features", [(), (2, 3)], ids=str)
def test_linear_stands_in_for_torchs(out_features):
    input, _, _, labels = layer((6,), 4, 5, positions=out_features)
    options = {"out_features": out_features, "bias": True, "reduction": "sum"}
    theirs = torch.nn.LinearCrossEntropyLoss(4, 5, weight=torch.rand(5), **options)
    options["options"] = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=2)
    ours = LinearCrossEntropyLoss(4, 5, weight=torch.ones(5), **options)
    ours.load_state_dict(theirs.state_dict())
    losses = [module(input, labels) for module in (ours, theirs)]
    grads = [
        torch.autograd.grad(loss, [*m.parameters()])
        for loss, m in zip(losses, (ours, theirs), strict=True)
    ]
    torch.testing.assert_close(*zip(losses, grads, strict=True))


@pytest.mark.parametrize("options", [{"weight": torch.ones(4)}, {"label_smoothing": 1.5}], ids=str)
def test_linear_constructor_refuses_what_torchs_does(options):
    with pytest.raises(RuntimeError, match=next(iter(options))):
        LinearCrossEntropyLoss(4, 5, **options)


def test_linear_copies_and_stored_pickles_keep_everything():
    module = LinearCrossEntropyLoss(2, 3, bias=True, weight=torch.ones(3), **LINEAR_OPTIONS)
    state = {
        "weight": [1, 2, 3],
        "linear.weight": [[0, 1], [2, 3], [4, 5]],
        "linear.bias": [1, 0, 2],
    }
    module.load_state_dict({name: torch.tensor(values) for name, values in state.items()})
    batch = torch.eye(2), torch.tensor([0, 2])
    for other in (
        copy.deepcopy(module),
        pickle.loads(pickle.dumps(module)),
        stored()[1],
    ):
        assert {name: getattr(other, name) for name in LINEAR_OPTIONS} == LINEAR_OPTIONS
        assert {name: values.tolist() for name, values in other.state_dict().items()} == state
        assert_same(other(*batch), module(*batch))
