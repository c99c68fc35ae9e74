"""Loss and gradient against the float64 oracle, over shapes, layouts, dtypes and options."""

import pytest
import torch
from oracle import (
    FLOATS,
    KINDS,
    assert_matches,
    check,
    exact,
    labels_for,
    peaked,
    probabilities_for,
    target_of,
    through_autograd,
)
from samples import LAYOUTS, SHAPES

import softmax_xent
from softmax_xent import _C


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_shapes(device, shape, dtype):
    input = peaked(shape, dtype)
    for kind in KINDS:
        target, options = target_of(kind, input)
        check(input, target, **options)


@pytest.mark.parametrize("reduction", ["none", "sum"])
@pytest.mark.parametrize("shape", [(131, 19), (9, 1027), (3, 19, 7, 23)], ids=str)
def test_reductions(device, shape, reduction):
    for kind, dtype in zip(KINDS, FLOATS * 2, strict=False):
        input = peaked(shape, dtype)
        target, options = target_of(kind, input)
        check(input, target, reduction=reduction, **options)


def test_rows_too_long_for_any_cluster(planned_device):
    input = peaked((2, 2**20 + 3))
    for kind in ("labels", "smoothed", "soft"):
        target, options = target_of(kind, input)
        check(input, target, **options)


def test_more_rows_than_partial_sums(device):
    input = peaked((70_001, 4))
    target, options = target_of("weighted", input)
    check(input, target, **options)


LABEL_LAYOUTS = {
    "dense": lambda labels: labels,
    "int16": lambda labels: labels.short(),
    "every_other": lambda labels: labels.repeat_interleave(2, 1)[:, ::2],
    "padded": lambda labels: labels.repeat(1, 2)[:, : labels.shape[1]],
    "transposed": lambda labels: labels.T.contiguous().T,
    "expanded": lambda labels: labels[:1].expand_as(labels),
}


@pytest.mark.parametrize("layout", LABEL_LAYOUTS)
@pytest.mark.parametrize("length", [2001, 400_003], ids=["one_block", "several_rounds"])
def test_mean_counts_labels_in_any_layout(planned_device, layout, length):
    _C.force_plan(as_if_large=True)
    input = peaked((3, 4, length))
    target, options = target_of("weighted", input)
    check(input, LABEL_LAYOUTS[layout](target), **options)


@pytest.mark.parametrize("dim", [0, 1, 2, 3, -1, -4])
def test_class_axis(device, dim):
    input = peaked((5, 18, 3, 70))
    for kind in ("smoothed_weighted", "labels", "soft"):
        target, options = target_of(kind, input, dim % 4)
        check(input, target, dim=dim, reduction="none", **options)
        check(input, target, dim=dim, **options)


def test_one_row_without_a_batch_axis(device):
    input = peaked((1000,))
    for reduction in ("none", "mean"):
        check(input, torch.tensor(7), reduction=reduction)
        check(input, probabilities_for(input, 0), reduction=reduction)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, layout, dtype):
    input = LAYOUTS[layout](lambda shape: peaked(shape, dtype))
    labels, options = target_of("smoothed_weighted", input)
    check(input, labels)
    check(input, torch.stack([labels, labels], -1)[..., 0], reduction="none", **options)
    check(input, probabilities_for(input))
    check(input, LAYOUTS[layout](lambda shape: torch.rand(shape, dtype=dtype)))


@pytest.mark.parametrize("layout", ["column_major", "channels_last"])
def test_gradient_has_a_dense_inputs_strides(planned_device, layout):
    input = LAYOUTS[layout](peaked)
    assert through_autograd(input, labels_for(input))[1].stride() == input.stride()


@pytest.mark.parametrize(
    "name", ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
)
def test_label_dtypes(device, name):
    input = peaked((4, 101, 9))
    labels = labels_for(input)
    check(input, labels.where(labels >= 0, 127).to(getattr(torch, name)), ignore_index=127)
    if not name.startswith("u"):
        check(input, labels.to(getattr(torch, name)))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_targets_and_weights_of_another_dtype(device, dtype):
    for shape in [(7, 1027), (50, 10), (2, 5, 41)]:
        input = peaked(shape, dtype)
        for other in set(FLOATS) - {dtype}:
            weight = (torch.rand(2 * shape[1]) + 0.5).to(other)[::2]
            check(input, probabilities_for(input, dtype=other), weight=weight)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_probabilities_as_input(device, dtype):
    for shape in [(9, 300), (50, 10), (2, 5, 41)]:
        input = (torch.rand(shape) + 0.01).to(dtype)
        for kind in KINDS:
            target, options = target_of(kind, input)
            check(input, target, from_logits=False, **options)


def test_normalizer(device):
    input = peaked((40, 33))
    for kind in ("weighted", "soft"):
        target, options = target_of(kind, input)
        for normalizer in (7, 2.5, torch.tensor(9), torch.tensor(3.0, device="cpu")):
            check(input, target, normalizer=normalizer, **options)


@pytest.mark.parametrize("loss_dtype", FLOATS, ids=str)
def test_loss_dtype(device, loss_dtype):
    input = peaked((40, 33), torch.bfloat16)
    labels = labels_for(input)
    for reduction in ("mean", "none"):
        loss, grad = through_autograd(input, labels, reduction=reduction, loss_dtype=loss_dtype)
        exact_loss, exact_grad = exact(input, labels, reduction=reduction)
        assert (loss.dtype, grad.dtype) == (loss_dtype, torch.bfloat16)
        assert_matches(loss, exact_loss, input.dtype)
        assert_matches(grad, exact_grad, input.dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_half_value_is_read_and_written_exactly(device, dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(-1, 64)
    zeros = torch.zeros_like(values)
    labels = torch.zeros(len(values), dtype=torch.long)
    out = values.clone()
    softmax_xent.loss_and_grad(zeros, labels, out=out, accumulate=True, grad_scale=0.0)
    torch.testing.assert_close(out, values, rtol=0, atol=0, equal_nan=True)
