"""Where torch gives an answer or an error, so do we; and our own arguments' errors."""

import inspect

import pytest
import torch
from oracle import X, Y
from torch.nn import functional

from softmax_xent import _C, cross_entropy, loss_and_grad

r = torch.randn


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.long)


def call(*arguments, **options):
    return arguments, options


def move(arguments, device):
    return [a.to(device) if isinstance(a, torch.Tensor) else a for a in arguments]


WEIGHT = torch.tensor([0.0, 1.0, 2.0])
ANSWERS = {
    "no batch": call(r(3), zeros()),
    "no batch, soft": call(r(3), r(3), reduction="none"),
    "positional": call(r(2, 3), torch.tensor(Y), WEIGHT, None, 1, None, "sum", 0.2),
    "size_average": call(r(2, 3), zeros(2), size_average=False),
    "reduce": call(r(2, 3), zeros(2), reduce=False),
    "old reduction name": call(r(2, 3), zeros(2), reduction="elementwise_mean"),
    "image": call(r(2, 3, 4, 5), zeros(2, 4, 5) + 1, WEIGHT, reduction="none"),
    "all smoothing": call(r(2, 3), zeros(2), label_smoothing=1),
    "options as tensors": call(
        r(2, 3), torch.tensor(Y), ignore_index=torch.tensor(1), label_smoothing=torch.tensor(0.1)
    ),
    "soft, promoted by target": call(r(2, 3), r(2, 3).double()),
    "soft, promoted by weight": call(r(2, 3), r(2, 3), WEIGHT.double()),
    "soft, integer weight": call(r(2, 3), r(2, 3), WEIGHT.long()),
    "soft, negative ignore_index": call(r(2, 3), r(2, 3), ignore_index=-1),
    "soft, empty batch": call(r(0, 3), r(0, 3)),
    "soft, no classes": call(r(2, 0), r(2, 0)),
    "soft, no classes, sum": call(r(2, 0), r(2, 0), reduction="sum"),
    "kept weights sum to 0": call(r(2, 3), torch.tensor([0, -100]), WEIGHT),
    "kept weights sum to 0, smoothed": call(r(2, 3), zeros(2), WEIGHT, label_smoothing=0.1),
    "all ignored, smoothed": call(r(2, 3), zeros(2) - 100, label_smoothing=0.1),
}


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("case", ANSWERS)
def test_same_answer(device, case):
    (input, *rest), options = ANSWERS[case]
    results = []
    for function, where in [(cross_entropy, device), (functional.cross_entropy, "cpu")]:
        leaf = input.detach().to(where).requires_grad_()
        loss = function(leaf, *move(rest, where), **options)
        results.append(move([loss, *torch.autograd.grad(loss.sum(), leaf)], "cpu"))
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-6, equal_nan=True)


def test_one_row_takes_its_label_in_a_list(planned_device):
    input = r(3)
    for reduction in ("none", "mean"):
        ours = cross_entropy(input, zeros(1), reduction=reduction)
        torch.testing.assert_close(
            ours, functional.cross_entropy(input, zeros(1), reduction=reduction)
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_same_dtype_under_autocast(planned_device, dtype):
    input = r(2, 3, dtype=dtype)
    for target in (torch.tensor(Y), r(2, 3, dtype=dtype)):
        with torch.autocast(planned_device, torch.bfloat16):
            ours, theirs = cross_entropy(input, target), functional.cross_entropy(input, target)
        assert ours.dtype == theirs.dtype


# The argument that the message must name, and the type that torch 2.13 raises on the CPU.
SHARED_ERRORS = [
    ("input", TypeError, call([1.0], zeros())),
    ("input", IndexError, call(r(()), r(()))),
    ("input", NotImplementedError, call(zeros(2, 3), zeros(2))),
    ("input", NotImplementedError, call(r(2, 3).to_sparse(), zeros(2))),
    ("target", TypeError, call(r(2, 3), [0, 1])),
    ("target", ValueError, call(r(3), zeros(2))),
    ("target", ValueError, call(r(2, 3), zeros())),
    ("target", ValueError, call(r(2, 3), zeros(3))),
    ("target", ValueError, call(r(2, 3, 4), zeros(3, 4))),
    ("target", IndexError, call(r(0, 3), zeros())),
    ("target", RuntimeError, call(r(3), r(2))),
    ("target", RuntimeError, call(r(3), zeros(1, 1))),
    ("target", RuntimeError, call(r(2, 3), zeros(2, 1))),
    ("target", RuntimeError, call(r(2, 3), zeros(2, 3))),
    ("target", RuntimeError, call(r(2, 3), r(2))),
    ("target", RuntimeError, call(r(2, 3), r(2, 4))),
    ("target", RuntimeError, call(r(2, 3), zeros(2).bool())),
    ("target", RuntimeError, call(r(2, 3, 4), zeros(2, 5))),
    ("weight", TypeError, call(r(2, 3), zeros(2), [1, 2, 3])),
    ("weight", RuntimeError, call(r(2, 3), zeros(2), r(4))),
    ("weight", RuntimeError, call(r(2, 3), r(2, 3), r(1, 3))),
    ("weight", RuntimeError, call(r(2, 3), zeros(2), zeros(3))),
    ("weight", RuntimeError, call(r(2, 3), zeros(2), r(3, requires_grad=True))),
    ("ignore_index", RuntimeError, call(r(2, 3), r(2, 3), ignore_index=0)),
    ("ignore_index", TypeError, call(r(2, 3), zeros(2), ignore_index=1.0)),
    ("ignore_index", TypeError, call(r(2, 3), zeros(2), ignore_index=True)),
    ("ignore_index", ValueError, call(r(2, 3), zeros(2), ignore_index=2**63)),
    ("reduction", ValueError, call(r(2, 3), zeros(2), reduction="average")),
    ("label_smoothing", RuntimeError, call(r(2, 3), zeros(2), label_smoothing=1.5)),
    ("label_smoothing", TypeError, call(r(2, 3), zeros(2), label_smoothing=None)),
]
OWN_ERRORS = [
    (name, error, call(r(2, 3), zeros(2), **{name: value}, **others))
    for name, error, value, others in [
        ("label_smoothing", RuntimeError, -0.1, {}),
        ("label_smoothing", RuntimeError, float("nan"), {}),
        ("dim", IndexError, 2, {}),
        ("dim", IndexError, -3, {}),
        ("dim", TypeError, 1.0, {}),
        ("normalizer", ValueError, 2, {"reduction": "sum"}),
        ("normalizer", ValueError, r(2), {}),
        ("normalizer", TypeError, r((), requires_grad=True), {}),
        ("normalizer", TypeError, "2", {}),
        ("from_logits", TypeError, "no", {}),
        ("loss_dtype", TypeError, torch.int32, {}),
        ("inplace_backward", TypeError, 1, {}),
    ]
]


@pytest.mark.parametrize(("name", "error", "case"), SHARED_ERRORS + OWN_ERRORS)
def test_errors_name_the_argument(planned_device, name, error, case):
    with pytest.raises(error, match=name) as raised:
        cross_entropy(*move(case[0], planned_device), **case[1])
    assert raised.type is error


def test_a_call_like_an_earlier_one_is_still_judged_by_itself(planned_device):
    input, labels, weight = torch.tensor(X).bfloat16(), torch.tensor([2, 0]), torch.rand(3)
    weight.requires_grad_()
    assert cross_entropy(input, labels).dtype == torch.bfloat16
    with torch.autocast(planned_device, torch.bfloat16):
        assert cross_entropy(input, labels).dtype == torch.float32
    with torch.no_grad():
        cross_entropy(input, labels, weight)
    with pytest.raises(RuntimeError, match="weight requires grad"):
        cross_entropy(input, labels, weight)
    cross_entropy(input, labels, ignore_index=1)
    with pytest.raises(TypeError, match="ignore_index"):
        cross_entropy(input, labels, ignore_index=True)
    with pytest.raises(NotImplementedError, match="input must be a dense"):
        cross_entropy(input.to_sparse(), labels)
    smoothing = torch.tensor(0.0)
    plain = cross_entropy(input, labels, label_smoothing=smoothing)
    assert cross_entropy(input, labels, label_smoothing=smoothing.add_(0.5)) > plain


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older releases raise other types")
@pytest.mark.parametrize(("name", "error", "case"), SHARED_ERRORS)
def test_torch_raises_the_same_type(name, error, case):
    with pytest.raises(error) as raised:
        functional.cross_entropy(*case[0], **case[1])
    assert raised.type is error


@pytest.mark.parametrize("name", ["target", "weight", "out"])
def test_tensors_on_another_device(planned_device, name):
    tensors = {"target": zeros(2), "weight": r(3), "out": r(2, 3)}
    tensors[name] = tensors[name].to("cpu" if planned_device == "cuda" else "meta")
    with pytest.raises(RuntimeError, match=f"{name} is on"):
        loss_and_grad(r(2, 3), **tensors)


@pytest.mark.parametrize(
    ("logits", "labels", "options", "ending"),
    [
        ((2, 9, 1000), (2, 9), {}, "the axis of size 1000, pass dim=-1"),
        ((2, 1000, 9), (2, 9), {"dim": -1}, "the axis of size 1000, pass dim=1"),
        ((2, 9, 1000), (2, 8), {}, "or probabilities of their shape"),
    ],
)
def test_labels_that_fit_another_axis_suggest_it(logits, labels, options, ending):
    with pytest.raises(RuntimeError, match=f"{ending}$"):
        cross_entropy(torch.zeros(logits), torch.zeros(labels, dtype=torch.long), **options)


def test_too_many_classes(planned_device):
    with pytest.raises(ValueError, match=f"the limit is {_C.MAX_CLASSES}"):
        cross_entropy(r(1, 1).expand(1, _C.MAX_CLASSES + 1), zeros(1))


def test_torchs_parameters_come_first():
    ours, theirs = (
        inspect.signature(f).parameters for f in (cross_entropy, functional.cross_entropy)
    )
    positional = [(p.name, p.default) for p in ours.values() if p.kind != p.KEYWORD_ONLY]
    assert positional == [(p.name, p.default) for p in theirs.values()]


def test_the_extension_refuses_what_would_run_out_of_bounds():
    settings = _C.Settings(function=_C.Function.CROSS_ENTROPY, reduction=_C.Reduction.SUM, dim=1)
    state = torch.empty(_C.state_doubles(2), dtype=torch.float64)
    good = {"input": torch.tensor(X), "target": zeros(2), "state": state, "loss": torch.empty(())}
    good |= {"settings": settings, "which_pass": _C.Pass.LOSS}
    _C.loss_on_logits(**good)
    for name, value in {
        "target": zeros(1),
        "state": state[:-1],
        "loss": None,
        "input": None,
        "settings": None,
    }.items():
        with pytest.raises(ValueError, match=name):
            _C.loss_on_logits(**good | {name: value})
    with pytest.raises(TypeError, match="no keyword linear_weight"):
        _C.loss_on_logits(**good, linear_weight=good["input"])
