"""Which tokens a call multiplies, and how it avoids waiting to find out.

The host needs the labels to choose the tiles. While it waits for them, and then queues the first
GEMM, the GPU is idle for a few tenths of a millisecond. So after a run of calls that skipped
nothing, a call guesses that it skips nothing either. It queues its forward pass first and looks at
the labels afterwards. A wrong guess is thrown away, so no result depends on earlier calls.
"""

import collections
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from softmax_xent._linear.sizes import Sizes
from softmax_xent._runtime.op import Forward

# A fused GEMM handles ignored rows in place. Gathering the other rows pays only if at least this
# share is ignored.
_LEAST_SHARE_TO_SKIP = 0.02

# A wrong guess costs a forward pass, so the run needed for the next guess grows by this factor.
_BACKOFF = 8

# For each head: how many calls in a row have skipped nothing, and how many are needed for a guess.
_histories: dict[tuple[int, int], tuple[int, int]] = collections.defaultdict(lambda: (0, 2))


class Tokens(NamedTuple):
    total: int
    kept: Tensor | None  # the indices of the tokens that are multiplied; None for all

    def of_kept(self, values: Tensor, *axes: int) -> Tensor:
        """Returns the kept tokens' values, in the shape (kept, *axes)."""
        values = values.reshape(self.total, *axes)
        return values.contiguous() if self.kept is None else values.index_select(0, self.kept)

    def of_all(self, values: Tensor, blank: int, shape: tuple[int, ...]) -> Tensor:
        """The inverse of `of_kept`. It returns no view, since autograd forbids editing a view that
        a Function returns."""
        if self.kept is None:
            return values if values.shape == shape else values.view(shape).clone()
        whole = values.new_full(shape, blank)
        whole.view(self.total, *values.shape[1:]).index_copy_(0, self.kept, values)
        return whole


def run_on_kept(
    run: Callable[[Tensor | None], Forward], target: Tensor, ignore_index: int, sizes: Sizes
) -> Forward:
    """Reads the target on the host to find the tokens that count, and returns `run(kept)`."""
    # Ranks must keep the same rows, even if their GPUs or their histories differ.
    tolerates = sizes.gemm.is_fused and not sizes.ranks
    marks = target.long()
    if marks.numel() != sizes.tokens:  # it has several entries for each token
        marks = marks.ne(ignore_index).reshape(sizes.tokens, -1 if sizes.tokens else 0).any(1)
        ignore_index = False
    streak, wanted = _histories[sizes.classes, sizes.hidden]
    guesses, results = tolerates and streak >= wanted, None
    marks = marks.contiguous().to("cpu", non_blocking=guesses)
    if guesses:
        copied = torch.cuda.current_stream(target.device).record_event() if target.is_cuda else None
        results = run(None)
        if copied is not None:
            copied.synchronize()
    counts = marks.view(-1).ne(ignore_index)
    ignored = sizes.tokens - int(counts.count_nonzero())
    if ignored <= tolerates * _LEAST_SHARE_TO_SKIP * sizes.tokens:
        _histories[sizes.classes, sizes.hidden] = streak + 1, wanted
        return results or run(None)
    _histories[sizes.classes, sizes.hidden] = 0, wanted * _BACKOFF if guesses else wanted
    del results  # its buffers are freed before the next are allocated
    return run(counts.nonzero().view(-1).to(target.device, non_blocking=True))
