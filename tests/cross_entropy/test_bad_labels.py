"""A label out of range: an IndexError at once on the CPU, and soon after on a GPU."""

import pytest
import torch
from oracle import G, X, Y, assert_near, through_autograd

from softmax_xent import check_labels, cross_entropy, loss_and_grad

# The last two are a valid class and ignore_index, once cut to 32 bits.
BAD = [3, -1, -(2**63), 2**63 - 1, 2**32 + 1, 2**32 - 100]


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("label", BAD)
def test_is_reported_once_by_name(device, label):
    input, labels = torch.tensor(X), torch.tensor([2, label])
    message = f"Target {label} is out of bounds.*position 1.*3 classes"
    if device == "cpu":
        with pytest.raises(IndexError, match=message):
            through_autograd(input, labels)
    else:
        loss, grad = through_autograd(input, labels)
        assert loss.isnan()
        assert_near(grad, [G[0], [0, 0, 0]])
        with pytest.raises(IndexError, match=message + ".*earlier call"):
            check_labels()
    check_labels()
    assert_near(cross_entropy(input, torch.tensor(Y)), 0.907606)


def test_position_is_in_the_targets_own_order(device):
    labels = torch.zeros(40, 50, dtype=torch.long)
    labels[7, 9] = 3
    input = torch.randn(50, 40, 3).permute(1, 2, 0)
    with pytest.raises(IndexError, match="position 359,"):
        cross_entropy(input, labels, reduction="none"), check_labels()


def test_a_huge_unsigned_label_is_not_ignore_index(device):
    labels = torch.tensor([2, -100]).view(torch.uint64)
    with pytest.raises(IndexError):
        cross_entropy(torch.tensor(X), labels), check_labels()


def test_the_cpu_writes_nothing():
    input = torch.tensor(X)
    with pytest.raises(IndexError):
        loss_and_grad(input, torch.tensor([2, 3]), out=input)
    assert input.tolist() == X


@pytest.mark.cuda
def test_a_later_call_raises_one_error_for_many_labels():
    input = torch.randn(100_000, 3, device="cuda")
    labels = torch.full((100_000,), 5, device="cuda")
    assert cross_entropy(input, labels, reduction="none").isnan().all()
    with pytest.raises(IndexError, match="Target 5"):
        cross_entropy(input, labels * 0)
    assert cross_entropy(input, labels * 0).isfinite()
    check_labels()


@pytest.mark.cuda
def test_the_report_waits_for_no_stream():
    """A stream may be waiting for a receive, whose sender waits for this rank's next call."""
    input, labels = torch.randn(2, 3, device="cuda"), torch.tensor([[2, 1], [2, 3]], device="cuda")
    other = torch.cuda.Stream()
    assert cross_entropy(input, labels[1]).isnan()
    with torch.cuda.stream(other):
        torch.cuda._sleep(2**32)  # cycles
    with pytest.raises(IndexError, match="Target 3"):
        cross_entropy(input, labels[0])
    assert not other.query()
    cross_entropy(input, labels[0] * 2)
    with pytest.raises(IndexError, match="Target 4"):
        check_labels()
