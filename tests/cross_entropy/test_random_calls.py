"""Calls that nobody wrote by hand: Hypothesis's, and those that PyTorch tests itself with."""

import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from oracle import FLOATS, check, check_with_stats, labels_for, peaked, probabilities_for
from plans import PLANS
from samples import op_infos
from torch.nn import functional

from softmax_xent import _C, check_labels, cross_entropy

# The fixtures hold only a device, which the examples may share.
seeded = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
REDUCTIONS = st.sampled_from(["none", "mean", "sum"])
LABEL_DTYPES = [torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8]
CLASSES = st.integers(1, 70) | st.sampled_from([127, 128, 129, 256, 1000, 1025, 2056, 4099])


def laid_out(draw, values):
    """The same values at a random offset, order of axes, step and padding."""
    strides, span = [0] * values.dim(), 1
    for axis in draw(st.permutations(range(values.dim()))):
        strides[axis] = span * draw(st.sampled_from([1, 1, 1, 2]))
        span = strides[axis] * values.shape[axis] + draw(st.sampled_from([0, 0, 0, 1, 8]))
    offset = draw(st.sampled_from([0, 0, 1, 3, 8]))
    filler = math.nan if values.is_floating_point() else 99
    return (
        values.new_full((offset + span,), filler)
        .as_strided(values.shape, strides, offset)
        .copy_(values)
    )


@st.composite
def valid_calls(draw):
    torch.manual_seed(draw(st.integers(0, 2**16)))
    classes, dtype = draw(CLASSES), draw(st.sampled_from(FLOATS))
    shape = draw(st.lists(st.integers(1, 4), max_size=3))
    if shape and classes <= 256:
        shape[draw(st.integers(0, len(shape) - 1))] = draw(st.sampled_from([1, 5, 32, 131]))
    dim = draw(st.integers(0, len(shape)))
    input = peaked((*shape[:dim], classes, *shape[dim:]), dtype)
    options = {
        "dim": dim - draw(st.booleans()) * input.dim(),
        "reduction": draw(REDUCTIONS),
        "label_smoothing": draw(st.sampled_from([0.0, 0.0, 0.1, 1.0])),
    }
    if draw(st.booleans()):
        options["weight"] = laid_out(
            draw, (torch.rand(classes) + 0.25).to(draw(st.sampled_from(FLOATS)))
        )
    if options["reduction"] == "mean" and draw(st.booleans()):
        options["normalizer"] = draw(st.sampled_from([1, 2.5, 1000]))
    if draw(st.integers(0, 7)) == 7:
        input, options["from_logits"] = (torch.rand(input.shape) + 0.01).to(dtype), False
    elif draw(st.booleans()):
        options["logit_scale"] = draw(st.sampled_from([1.0, 0.25, 1.25]))
        options["softcap"] = draw(st.sampled_from([None, None, 15.0, 100.0]))
        options["z_loss"] = draw(st.sampled_from([0.0, 0.01]))
    if draw(st.integers(0, 3)) == 3:
        options["sample_weight"] = laid_out(draw, torch.randn(shape[draw(st.integers(0, 1)) :]))

    if draw(st.integers(0, 2)) == 2:
        target = probabilities_for(input, dim, draw(st.sampled_from([dtype, *FLOATS])))
    else:
        fitting = [kind for kind in LABEL_DTYPES if torch.iinfo(kind).max >= classes]
        kind = draw(st.sampled_from([torch.int64, *fitting]))
        ignored = options["ignore_index"] = draw(
            st.sampled_from([classes, -100 if kind.is_signed else classes])
        )
        labels = labels_for(input, dim)
        target = labels.where(labels >= 0, ignored).to(kind)
    if draw(st.booleans()):
        input, target = laid_out(draw, input), laid_out(draw, target)
    return input, target, options


@settings(seeded, max_examples=300)
@given(st.data())
def test_values_against_float64(planned_device, data):
    _C.force_plan(**PLANS[data.draw(st.sampled_from(["planned"] * 5 + list(PLANS)))])
    sets = _C.instruction_sets()
    _C.force_instruction_set(sets[data.draw(st.integers(0, 5)) % len(sets)])
    input, target, options = data.draw(valid_calls())
    with_stats = options.get("from_logits", True) and data.draw(st.integers(0, 3)) == 3
    (check_with_stats if with_stats else check)(input, target, **options)


@st.composite
def nearly_valid_calls(draw):
    """On the CPU, with at most one thing wrong, and none of the documented differences."""
    shape = draw(st.lists(st.integers(0, 3), min_size=1, max_size=4))
    dim, dtype = min(1, len(shape) - 1), draw(st.sampled_from(FLOATS))
    shape[dim] += 1
    soft = draw(st.booleans())
    target_shape = list(shape) if soft else shape[:dim] + shape[dim + 1 :]
    target_dtype = draw(st.sampled_from(FLOATS)) if soft else torch.int64
    options = {"reduction": draw(REDUCTIONS), "label_smoothing": draw(st.sampled_from([0.0, 0.2]))}
    weights, label = draw(st.sampled_from([None, shape[dim]])), draw(st.sampled_from([0, -100]))

    match draw(st.integers(0, 12)):
        case 1 if target_shape:
            target_shape[draw(st.integers(0, len(target_shape) - 1))] += 1
        case 2:
            target_shape.append(2)
        case 3:
            target_shape = target_shape[:-1]
        case 4:
            target_dtype = torch.int64 if soft else torch.float32
        case 5:
            weights = shape[dim] + 1
        case 6:
            label = draw(st.sampled_from([-1, shape[dim]]))
        case 7:
            options |= draw(
                st.sampled_from(
                    [{"reduction": "all"}, {"label_smoothing": 1.5}, {"ignore_index": 0}]
                )
            )
    weight = None if weights is None else torch.ones(weights, dtype=dtype)
    return (
        torch.zeros(shape, dtype=dtype),
        torch.full(target_shape, label, dtype=target_dtype),
        weight,
    ), options


def outcome(function, tensors, options):
    try:
        loss = function(*tensors, **options)
        check_labels()
    except Exception as error:
        return type(error)
    return loss.shape, loss.dtype


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@settings(seeded, max_examples=1000)
@given(nearly_valid_calls())
def test_shape_dtype_and_error_against_torch(where, call):
    tensors, options = call
    ours = outcome(cross_entropy, [t if t is None else t.to(where) for t in tensors], options)
    theirs = outcome(functional.cross_entropy, tensors, options)
    input, target, _ = tensors
    # Older releases raise other types, and let these through if there are none.
    float_labels = target.is_floating_point() and target.shape != input.shape
    if torch.__version__ < "2.13" and (isinstance(theirs, type) or float_labels):
        assert isinstance(ours, type)
    else:
        assert ours == theirs


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_pytorchs_own_samples(where, dtype):
    (info,) = op_infos("nn.functional.cross_entropy")
    samples = list(info.sample_inputs(where, dtype))
    assert len(samples) > 10
    for sample in samples + [sample.noncontiguous() for sample in samples]:
        ours, theirs = (
            f(sample.input, *sample.args, **sample.kwargs) for f in (cross_entropy, info.op)
        )
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        check(sample.input, *sample.args, **sample.kwargs)
