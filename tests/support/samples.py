"""Shapes and memory layouts that reach every path of a walk, and PyTorch's own samples."""

import pytest
import torch

SHAPES = [
    (5, 1),  # nothing to choose from
    (300, 3),  # shorter than a pack; several tiles and panels
    (131, 19),  # packs straddle rows
    (70, 64),  # whole packs, where the CPU changes its walk
    (37, 1000),
    (9, 2000),  # whole packs, several for each thread
    (9, 4099),  # every row aligned differently; several CPU chunks
    (3, 50257),  # needs the large shared-memory limit
    (3, 19, 7, 23),  # an inner class axis whose runs are misaligned
    (2, 150, 16, 16),  # aligned runs, more classes than a CPU panel holds
    (2, 1100, 37),  # too many classes for a full tile
    (40, 6, 3),  # too short an inner axis to coalesce
]


def offset_by(elements):
    def view(make):
        return make((6 * 1024 + elements,))[elements:].view(6, 1024)

    return view


LAYOUTS = {
    "offset": offset_by(1),
    "offset_short_rows": lambda make: make((1 + 200 * 5,))[1:].view(200, 5),
    "offset_columns": lambda make: make((3 + 2 * 5 * 96,))[3:].view(2, 5, 96),
    "column_major": lambda make: make((300, 40)).T,
    "padded_rows": lambda make: make((11, 1032))[:, :1027],
    "padded_short_rows": lambda make: make((90, 16))[:, :10],
    "every_other_class": lambda make: make((11, 600))[:, ::2],
    "shifted_tokens": lambda make: make((3, 6, 515))[:, :-1].transpose(1, 2),
    "channels_last": lambda make: make((2, 9, 11, 19)).permute(0, 3, 1, 2),
    "cropped_image": lambda make: make((2, 7, 9, 50))[:, :, 1:8, 3:44],
    "broadcast_rows": lambda make: make((1, 130)).expand(9, 130),
    "broadcast_classes": lambda make: make((9, 1)).expand(9, 130),
    "rank_7": lambda make: make((3,) * 7)[:, :, 1:, 1:, 1:, 1:, 1:].permute(6, 1, 4, 3, 2, 5, 0),
    "rank_9": lambda make: make((3,) * 9)[(..., *[slice(1, None)] * 8)].transpose(0, 8),
}


def samples_of(infos, device):
    """On a GPU, torch's own float32 results on some are off in the fifth digit."""
    dtypes = [torch.float64, torch.float32] if device == "cpu" else [torch.float64]
    return [s for info in infos for dtype in dtypes for s in info.sample_inputs(device, dtype)]


def op_infos(name):
    pytest.importorskip("expecttest")
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db
    return [info for info in op_db if info.name == name]
