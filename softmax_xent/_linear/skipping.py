"""Which tokens a call leaves out of its GEMMs, and how it avoids waiting to find out.

The host needs the labels to choose the tiles. While it waits for them, and then queues the first
GEMM, the GPU is idle for a few tenths of a millisecond. So after a run of calls that skipped
nothing, a call guesses that it skips nothing either. It queues its forward pass first and looks at
the labels afterwards. A wrong guess is thrown away, so no result depends on earlier calls.
"""

import collections
from dataclasses import dataclass

import torch
from torch import Tensor

from softmax_xent._linear.sizes import Sizes

# Our GEMM takes ignored rows as they lie. Gathering the others pays only from this share on.
_LEAST_SHARE_TO_SKIP = 0.02

# A wrong guess costs a forward pass, so each makes the next wait for a run this many times as long.
_BACKOFF = 8


@dataclass
class _History:
    """Of one head's calls."""

    run: int = 0  # how many of the latest calls skipped nothing
    run_to_guess: int = 2

    def note(self, skips: bool) -> None:
        self.run = 0 if skips else self.run + 1


_histories: dict[tuple[int, int], _History] = collections.defaultdict(_History)


def _history_of(sizes: Sizes) -> _History:
    return _histories[sizes.classes, sizes.hidden]


def _counted(labels: Tensor, sizes: Sizes, ignore_index: int) -> Tensor:
    """Marks the tokens that have a label at any position."""
    counted = labels.long().flatten() != ignore_index
    return counted if sizes.positions == 1 else counted.view(sizes.tokens, sizes.positions).any(1)


def _skips(counted: int, sizes: Sizes) -> bool:
    # Ranks must keep the same rows, even if their GPUs differ.
    least_share = _LEAST_SHARE_TO_SKIP if sizes.own_gemm and not sizes.ranks else 0
    return sizes.tokens - counted > least_share * sizes.tokens


def find_kept(labels: Tensor, sizes: Sizes, ignore_index: int) -> Tensor | None:
    """Waits for the labels, and returns the tokens to multiply, or None for all."""
    kept = _counted(labels.cpu(), sizes, ignore_index).nonzero()
    skips = _skips(kept.shape[0], sizes)
    _history_of(sizes).note(skips)
    return kept.view(-1).to(labels.device, non_blocking=True) if skips else None


def may_guess(sizes: Sizes) -> bool:
    """Only our GEMM takes ignored rows as they lie, and ranks could not agree on a guess."""
    history = _history_of(sizes)
    is_steady = history.run >= history.run_to_guess
    return is_steady and sizes.may_skip and sizes.own_gemm and not sizes.ranks


class NoSkipGuess:
    """Starts to copy the labels to the host."""

    def __init__(self, labels: Tensor) -> None:
        self._labels, self._copied = labels.contiguous().to("cpu", non_blocking=True), None
        if labels.is_cuda:
            self._copied = torch.cuda.current_stream(labels.device).record_event()

    def was_right(self, sizes: Sizes, ignore_index: int) -> bool:
        if self._copied is not None:
            self._copied.synchronize()
        counted = int(_counted(self._labels, sizes, ignore_index).count_nonzero())
        history, skips = _history_of(sizes), _skips(counted, sizes)
        history.note(skips)
        history.run_to_guess *= _BACKOFF if skips else 1
        return not skips
