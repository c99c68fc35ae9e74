"""Which calls get a buffer for their guessed gradient."""

import pytest
import torch
from oracle import assert_matches, exact, labels_for, peaked, waiting_guesses

from softmax_xent import binary_cross_entropy_with_logits, cross_entropy
from softmax_xent._runtime import guess

LARGE_ROWS = 100


@pytest.fixture(autouse=True)
def _large_is_small(monkeypatch, planned_device):
    monkeypatch.setattr(guess, "LARGE_BYTES", LARGE_ROWS * 10 * 4)


class Loss:
    def __init__(self, rows):
        self.input = peaked((rows, 10)).requires_grad_()
        self.labels = labels_for(self.input)
        self.value = cross_entropy(self.input, self.labels)

    def assert_right(self):
        assert_matches(self.input.grad, exact(self.input, self.labels)[1], torch.float32)


def rows_with_a_buffer():
    return [len(waiting.grad) for waiting in waiting_guesses()]


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([100, 101, 102], [100]),
        ([2, 3, 100, 4], [2, 3, 100, 4]),
        ([100, 400, 401, 100], [100, 400]),
    ],
    ids=["one_large_buffer", "small_ones_never_count", "nor_a_much_smaller_one"],
)
def test_losses_that_are_added_up(sizes, expected):
    for _ in range(2):
        losses = [Loss(rows) for rows in sizes]
        assert rows_with_a_buffer() == expected
        sum(loss.value for loss in losses).backward()
        assert not waiting_guesses()
        for loss in losses:
            loss.assert_right()


def test_the_pointwise_losses_share_the_rule():
    logits = torch.randn(LARGE_ROWS, 10, requires_grad=True)
    kept = [binary_cross_entropy_with_logits(x, x.detach().sigmoid()) for x in (logits[:2], logits)]
    kept.append(Loss(LARGE_ROWS + 1))
    assert rows_with_a_buffer() == [2, LARGE_ROWS]


def test_a_loss_that_is_only_kept_gives_its_buffer_up_after_one_step():
    kept = Loss(100)
    for expected in [100], [101], [101]:
        main = Loss(101)
        assert rows_with_a_buffer() == expected
        main.value.backward()
        main.assert_right()
    kept.value.backward()
    kept.assert_right()


def test_a_pipeline_of_micro_batches_loses_no_guess():
    """Each backward pass comes one forward pass late, and in order."""
    earlier = Loss(100)
    for rows in range(101, 106):
        waiting = waiting_guesses()
        later = Loss(rows)
        assert all(each.grad is not None for each in waiting)
        earlier.value.backward()
        earlier.assert_right()
        earlier = later
