"""`accumulate_main_grad`, and a weight's `grad_dtype`, in one process."""

import pytest
import torch
from linear_oracle import error, layer, noting_fp8, on_the_engine
from log_probs_oracle import ids_for
from meter import Meter
from oracle import FLOATS, Subclass, peaked
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import softmax_xent as sx

BF16 = torch.bfloat16
ON = {"accumulate_main_grad": True}


def with_main_grad(weight, dtype=torch.float32, offset=0):
    """Megatron's buffer holds all gradients side by side, at any offset."""
    weight = torch.nn.Parameter(weight.detach())
    dtype = torch.promote_types(dtype, weight.dtype) if dtype.itemsize > 2 else dtype
    weight.main_grad = torch.randn(offset + weight.numel(), dtype=dtype)[offset:].view(weight.shape)
    weight.grad_added_to_main_grad = False
    return weight


def forms(labels, classes, dtype, cut="whole"):
    ids, teacher = (
        ids_for(peaked((len(labels), classes)), 4),
        layer(labels.shape, 8, classes, dtype),
    )
    functions = {
        "mean": lambda *layer, **options: sx.linear_cross_entropy(*layer, labels, **options),
        "smoothed": lambda *layer, **options: sx.linear_cross_entropy(
            *layer, labels, label_smoothing=0.1, reduction="none", **options
        ),
        "log_probs": lambda *layer, **options: sx.linear_log_probs(*layer, ids, **options),
        "rest": lambda *layer, **options: sx.linear_log_probs(
            *layer, ids, append_rest=True, **options
        ),
        "support": lambda *layer, **options: sx.linear_log_probs(
            *layer, labels, support=ids, **options
        ),
        "distillation": lambda *layer, **options: sx.linear_distillation_loss(
            *layer, *teacher[:2], **options
        ),
    }
    if cut in ("classes", "both"):  # a divergence needs whole rows
        del functions["distillation"]
    return functions


def unrounded_gradient(form, input, weight, **options):
    """Under autocast, a float32 weight gets the GEMM's own float32 result."""
    wide = weight.detach().to(torch.promote_types(weight.dtype, torch.float32)).requires_grad_()
    with torch.autocast(input.device.type, input.dtype, enabled=input.itemsize == 2):
        loss = form(input, wide, **options)
    return torch.autograd.grad(loss.float().sum() * 0.75, (input, wide))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("hidden", "offset"), [(24, 0), (24, 1), (13, 0)])
@pytest.mark.usefixtures("either_gemm")
def test_backward_adds_the_unrounded_gradient(planned_device, cut, dtype, hidden, offset):
    input, weight, _, labels = layer((11,), hidden, 43, dtype)
    for name, form in forms(labels, 40, dtype, cut).items():
        labels.clamp_(max=39)
        of_input, expected = unrounded_gradient(form, input, weight, num_classes=40)
        own, input.grad = with_main_grad(weight, offset=offset), None
        before = own.main_grad.clone()
        for micro_batches in 1, 2:
            loss = form(input, own, num_classes=40, **ON)
            assert torch.equal(own.main_grad, before) == (micro_batches == 1), "only backward adds"
            (loss.float().sum() * 0.75).backward()
            assert error(own.main_grad - before, micro_batches * expected) < 2e-5, name
        assert torch.equal(own.main_grad[40:], before[40:])
        assert own.grad_added_to_main_grad
        assert not own.grad.any()
        torch.testing.assert_close(input.grad, 2 * of_input)


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.usefixtures("cut")
def test_with_fp8(own_gemm, offset):
    input, weight, _, labels = layer((11,), 24, 40, BF16)
    form = forms(labels, 40, BF16)["mean"]
    expected = unrounded_gradient(form, input, weight, fp8_backward=True)[1]
    own = with_main_grad(weight, offset=offset)
    before = own.main_grad.clone()
    with noting_fp8() as spy:
        (form(input, own, fp8_backward=True, **ON).float() * 0.75).backward()
    assert spy.called
    assert error(own.main_grad - before, expected) < 2e-5


@pytest.mark.usefixtures("cut", "either_gemm")
def test_a_16_bit_buffer_is_rounded_once(planned_device):
    input, weight, _, labels = layer((11,), 24, 40, BF16)
    form, own = forms(labels, 40, BF16)["log_probs"], with_main_grad(weight, BF16)
    expected = own.main_grad + unrounded_gradient(form, input, weight)[1]
    (form(input, own, **ON).sum() * 0.75).backward()
    assert ((own.main_grad - expected).abs() <= expected.abs() / 255 + 1e-6).all()


@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
@pytest.mark.usefixtures("either_gemm")
def test_a_float32_grad_dtype_gets_the_unrounded_gradient(planned_device, cut, dtype):
    input, weight, _, labels = layer((11,), 24, 40, dtype)
    weight.grad_dtype = torch.float32
    for name, form in forms(labels, 40, dtype, cut).items():
        weight.grad = None
        (form(input, weight).float().sum() * 0.75).backward()
        assert error(weight.grad, unrounded_gradient(form, input, weight)[1]) < 1e-6, name


def test_so_it_does_in_a_small_call_under_a_checkpoint_and_for_the_bias(planned_device):
    input, weight, bias, labels = layer((11,), 24, 40, BF16)
    weight.grad_dtype = bias.grad_dtype = torch.float32
    call = sx.linear_cross_entropy, input, weight, labels
    checkpoint(*call, linear_bias=bias, use_reentrant=False).backward()
    for grad in weight.grad, bias.grad:
        assert (grad != grad.bfloat16()).float().mean() > 0.9


def test_a_compiled_call_takes_a_weight_with_a_grad_dtype(on):
    input, weight, _, labels = (on(t.detach()) for t in layer((11,), 24, 40, BF16))
    weight.requires_grad_().grad_dtype = torch.float32
    (expected,) = torch.autograd.grad(sx.linear_cross_entropy(input, weight, labels), weight)
    torch.compile(sx.linear_cross_entropy, fullgraph=True)(input, weight, labels).backward()
    assert error(weight.grad, expected) < 1e-2


@pytest.mark.usefixtures("either_gemm")
def test_with_one_tile_the_peak_falls_by_the_weights_gradient(planned_device):
    dtype = BF16 if planned_device == "cuda" else torch.float32  # a CPU upcasts 16-bit operands
    input, weight, _, labels = layer((64,), 512, 4096, dtype)
    peaks = []
    for options in {}, ON:
        own, input.grad = with_main_grad(weight), None
        with Meter() as meter, on_the_engine():
            sx.linear_cross_entropy(input, own, labels, **options).backward()
        peaks.append(meter.peak)
    assert peaks[1] <= peaks[0] - 0.99 * weight.nbytes


def problem():
    input, weight, _, labels = layer((11,), 8, 40)
    (expected,) = torch.autograd.grad(functional.cross_entropy(input @ weight.T, labels), weight)
    own = with_main_grad(weight)
    own.main_grad.zero_()
    return input, own, labels, expected


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_under_a_checkpoint(use_reentrant):
    input, weight, labels, expected = problem()
    checkpoint(
        lambda input: sx.linear_cross_entropy(input, weight, labels, **ON),
        input,
        use_reentrant=use_reentrant,
    ).backward()
    torch.testing.assert_close(weight.main_grad, expected)


def test_only_a_pass_that_would_touch_grad_touches_main_grad():
    input, weight, labels, expected = problem()
    loss = sx.linear_cross_entropy(input, weight, labels, **ON)
    torch.autograd.grad(loss, input, retain_graph=True)
    loss.backward(inputs=[input], retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, weight, retain_graph=True)[0], expected)
    assert not weight.main_grad.any()
    assert not weight.grad_added_to_main_grad
    loss.backward(inputs=[weight])
    torch.testing.assert_close(weight.main_grad, expected)


@pytest.mark.parametrize("zero_out_wgrad", [False, True])
def test_the_signal_never_drops_a_tied_embeddings_gradient(zero_out_wgrad):
    _, weight, labels, _ = problem()
    weight.zero_out_wgrad, tokens = zero_out_wgrad, torch.arange(11)
    sx.linear_cross_entropy(weight[tokens], weight, labels, **ON).backward()
    assert weight.grad_added_to_main_grad == zero_out_wgrad
    loss = functional.cross_entropy(weight[tokens] @ weight.T, labels)
    torch.testing.assert_close(weight.main_grad + weight.grad, *torch.autograd.grad(loss, weight))


def test_without_megatrons_ddp_autograd_gets_nothing():
    input, weight, labels, expected = problem()
    del weight.grad_added_to_main_grad
    criterion = sx.LinearCrossEntropyLoss(8, 40, **ON)
    criterion.linear.weight = weight
    criterion(input, labels).backward()
    assert weight.grad is None
    assert not hasattr(weight, "grad_added_to_main_grad")
    torch.testing.assert_close(weight.main_grad, expected)


def test_a_compiled_model_runs_the_call_eagerly():
    input, weight, labels, expected = problem()
    torch.compiler.reset()
    step = torch.compile(
        lambda input: sx.linear_cross_entropy(input * 1, weight, labels, **ON), backend="aot_eager"
    )
    step(input).backward()
    torch.testing.assert_close(weight.main_grad, expected)


def test_a_weight_that_gets_no_gradient_needs_no_buffer():
    input, weight, _, labels = layer((11,), 8, 40)
    sx.linear_cross_entropy(input, weight.detach(), labels, **ON).backward()
    with torch.no_grad():
        assert sx.linear_cross_entropy(input, weight, labels, **ON).isfinite()


def test_refusals():
    input, weight, labels, _ = problem()
    for form in forms(labels, 40, torch.float32).values():
        for lacking in weight * 1, weight.detach().requires_grad_():
            with pytest.raises(ValueError, match="a parameter with a main_grad"):
                form(input, lacking, **ON)
        with pytest.raises(TypeError, match="accumulate_main_grad must be a bool"):
            form(input, weight, accumulate_main_grad=1)
        with pytest.raises(NotImplementedError, match="needs an eager call"):
            form(input.as_subclass(Subclass), weight, **ON)
        with pytest.raises(NotImplementedError, match="no second derivative"):
            torch.autograd.grad(form(input, weight, **ON).sum(), input, create_graph=True)
    for buffer in torch.zeros(8, 40), torch.zeros(8, 40).T, torch.zeros(40, 8, dtype=torch.int32):
        weight.main_grad = buffer
        with pytest.raises(
            ValueError, match=r"main_grad must be contiguous floats of shape \[40, 8"
        ):
            sx.linear_cross_entropy(input, weight, labels, **ON)
