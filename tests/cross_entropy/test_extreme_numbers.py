"""Options at the ends of the accumulator's range."""

import pytest
import torch
from oracle import (
    FLOATS,
    Subclass,
    X,
    Y,
    assert_matches,
    assert_stats_match,
    check,
    exact,
    labels_for,
    peaked,
    plain,
)

from softmax_xent import cross_entropy, linear_cross_entropy

HUGE_CAPS = [1e30, 3e38, 1e39, 1e300, 1.7e308]
TINY_CAPS = [1e-30, 1e-39, 1e-46, 1e-300, 5e-324]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_huge_cap_changes_nothing(device, dtype):
    input = peaked((3, 301), dtype)
    labels = labels_for(input)
    for softcap in HUGE_CAPS:
        check(input, labels, softcap=softcap)
        check(input, labels, softcap=softcap, logit_scale=1e-3, label_smoothing=0.1)
        _, stats = cross_entropy(input, labels, softcap=softcap, return_stats=True)
        assert_stats_match(stats, input, labels, softcap=softcap)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_tiny_cap_leaves_a_slope_only_at_zero(device, dtype):
    input = peaked((3, 301), dtype).index_fill(1, torch.tensor(7), 0)
    for softcap in TINY_CAPS:
        check(input, labels_for(input), softcap=softcap)


@pytest.mark.parametrize("softcap", HUGE_CAPS + TINY_CAPS)
def test_the_reference_and_the_linear_form_take_any_cap(planned_device, softcap):
    input, labels = torch.tensor(X, requires_grad=True), torch.tensor(Y)
    expected = exact(input, labels, softcap=softcap)
    for loss in (
        cross_entropy(input.as_subclass(Subclass), labels, softcap=softcap),
        linear_cross_entropy(input, torch.eye(3), labels, softcap=softcap),
    ):
        outcome = plain(loss), plain(torch.autograd.grad(loss, input)[0])
        for actual, wanted in zip(outcome, expected, strict=True):
            assert_matches(actual, wanted, input.dtype)


@pytest.mark.parametrize(
    ("name", "value"), [("logit_scale", 1e39), ("logit_scale", 1e-46), ("z_loss", 1e39)]
)
def test_a_factor_that_float32_cannot_hold_is_refused(planned_device, name, value):
    input, labels = torch.tensor(X), torch.tensor(Y)
    with pytest.raises(ValueError, match=f"{name} is .* in torch.float32"):
        cross_entropy(input, labels, **{name: value})
    check(input.double(), labels, **{name: value})
