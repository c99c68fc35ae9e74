"""`fuse` on models that know nothing of it, each against an equal model that is not fused."""

import copy
import gc
import io
import pickle
import warnings
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
from linear_oracle import noting_fp8
from meter import Meter
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import softmax_xent as sx
from benchmarks.nanogpt import GPT, loss_of
from softmax_xent._deferred import losses

pytestmark = pytest.mark.filterwarnings("error:.*softmax_xent")
VOCABULARY = 61
makes_logits = partial(pytest.warns, UserWarning, match="has fused made its logits")


def pair(device="cpu", **options):
    theirs = GPT(VOCABULARY, 16, 1, 7).to(device)
    ours = copy.deepcopy(theirs)
    assert sx.fuse(ours.head, **options) is ours.head
    return ours, theirs


def batch(device="cpu"):
    tokens, targets = torch.randint(VOCABULARY, (2, 3, 7), device=device)
    targets[0, :2] = -100
    return tokens, targets


def outside(model, tokens, targets):
    return loss_of(model(tokens), targets)


def inside(model, tokens, targets):
    return model(tokens, targets)[1]


def assert_same_step(models, loss, *inputs, tolerance=1e-5):
    outcomes = []
    for model in models:
        value = loss(model, *inputs)
        grads = torch.autograd.grad(value, [*model.parameters()])
        outcomes.append((value, torch.cat([grad.flatten() for grad in grads])))
    for actual, expected in zip(*outcomes, strict=True):
        assert actual.dtype == expected.dtype
        assert (actual - expected).norm() <= tolerance * expected.norm()


def assert_skipped(head):
    assert sx.explain(head) == "In its last call in training, this fused head skipped its logits."


def several_tokens_ahead(model, tokens, targets):
    logits, criterion = model(tokens), nn.CrossEntropyLoss(label_smoothing=0.1)
    return sum(
        criterion(logits[:, : 7 - ahead].flatten(0, 1), targets[:, ahead:].flatten()) / 2**ahead
        for ahead in range(3)
    )


def several_calls(model, tokens, targets):
    return outside(model, tokens, targets) + inside(model, tokens.flip(1), targets)


def our_losses(model, tokens, targets):
    logits = model(tokens)
    loss, stats = sx.CrossEntropyLoss(dim=-1, z_loss=0.1, return_stats=True)(logits, targets)
    ids = torch.stack([targets, tokens], -1)
    rest = sx.log_probs(logits, ids, temperature=0.5, append_rest=True)
    return loss + stats.entropy.mean() + rest.mean() + sx.log_probs(logits, targets).mean()


LOSSES = {
    "outside": outside,
    "inside": inside,
    "transposed": lambda model, x, y: functional.cross_entropy(model(x).permute(0, 2, 1), y),
    "masked": lambda model, x, y: functional.cross_entropy(model(x)[y >= 0], y[y >= 0]),
    "weighted": lambda model, x, y: functional.cross_entropy(
        model(x).flatten(0, 1), y.flatten(), torch.linspace(1, 2, VOCABULARY, device=x.device)
    ),
    "several_tokens_ahead": several_tokens_ahead,
    "several_calls": several_calls,
    "ours": our_losses,
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "autocast"])
def test_a_tied_padded_and_capped_head(planned_device, name, autocast):
    models = pair(planned_device)
    with torch.autocast(planned_device, torch.bfloat16, enabled=autocast):
        tolerance = 3e-2 if autocast else 1e-5
        assert_same_step(models, LOSSES[name], *batch(planned_device), tolerance=tolerance)
    assert_skipped(models[0].head)


def test_no_logits_are_allocated():
    model = GPT(20_000, 8, 1, 64)
    sx.fuse(model.head, memory_limit=4 << 20)
    tokens = torch.randint(20_000, (8, 64))
    with Meter() as meter:
        outside(model, tokens, tokens).backward()
    assert meter.peak < tokens.numel() * 20_000 * 4 / 4


def test_no_kernel_walks_over_the_skipped_logits():
    model, sizes = GPT(20_000, 8, 1, 64), []
    sx.fuse(model.head)

    class Writes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            if function._schema.is_mutable and not arguments[0].is_meta:
                sizes.append(arguments[0].numel())
            return function(*arguments, **keywords or {})

    with Writes():
        logits = model(torch.randint(20_000, (8, 64)))
    assert "deferred" in sx.explain(model.head)
    assert max(sizes) < logits.numel() / 100


def test_gradient_accumulation_and_an_optimizer():
    models, batches = pair(), [batch() for _ in range(6)]
    for model in models:
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for number, inputs in enumerate(batches, 1):
            (inside(model, *inputs) / 2).backward()
            if number % 2 == 0:
                optimizer.step()
                optimizer.zero_grad()
    torch.testing.assert_close(*(model.state_dict() for model in models))


def test_the_head_keeps_its_class_and_can_be_copied_and_pickled():
    ours, theirs = pair(z_loss=0.0, memory_limit=1 << 24)
    assert type(ours.head) is nn.Linear
    assert [*ours.state_dict()] == [*theirs.state_dict()]
    assert "no call in training" in sx.explain(ours.head)
    outside(ours, *batch())
    torch.save(ours, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for other in copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), loaded:
        assert_same_step((other, theirs), outside, *batch())
        assert_skipped(other.head)
        assert type(sx.unfuse(other.head)(torch.ones(2, 16))) is torch.Tensor
        assert "not fused" in sx.explain(other.head)
    assert_skipped(ours.head)
    assert pickle.loads(pickle.dumps(sx.fuse)) is sx.fuse


def test_only_training_with_gradients_defers():
    ours, _ = pair()
    with torch.no_grad():
        assert type(ours(batch()[0])) is torch.Tensor
    with torch.inference_mode():
        assert type(ours(batch()[0])) is torch.Tensor
    assert type(ours.eval()(batch()[0])) is torch.Tensor


def test_any_other_use_makes_the_logits_with_one_warning():
    def with_accuracy(model, tokens, targets):
        logits = model(tokens)
        return loss_of(logits, targets) * (logits.argmax(-1) != targets).sum()

    models = pair()
    with makes_logits() as seen:
        for _ in range(2):
            assert_same_step(models, with_accuracy, *batch())
    assert len(seen) == 1
    assert "since `argmax` needed their values" in sx.explain(models[0].head)


@pytest.mark.parametrize(
    "loss",
    [
        lambda z, y: sx.distillation_loss(z, z.new_ones(z.shape)),
        lambda z, y: sx.softmax(z, -1).square().sum(),
        lambda z, y: sx.cross_entropy(z, y, dim=-1, softcap=3.0),
        lambda z, y: sx.cross_entropy(z, y, dim=-1, sample_weight=z[..., 0]),
        lambda z, y: functional.cross_entropy(z, torch.zeros(3, VOCABULARY, dtype=torch.int64)),
    ],
    ids=["divergence", "softmax", "second_cap", "differentiable_weight", "other_axis"],
)
def test_a_loss_that_cannot_be_fused_runs_its_kernels_on_real_logits(loss):
    with makes_logits(), mock.patch("softmax_xent._runtime.op.Op._run_reference") as reference:
        assert_same_step(pair(), lambda model, x, y: loss(model(x), y), *batch())
    assert not reference.called


def fused_adam(model):
    torch.optim.AdamW(model.parameters(), fused=True).step()


def through_data(model):
    model.head.weight.data.sub_(model.head.weight.grad, alpha=1e-3)


@pytest.mark.parametrize(
    "update", [lambda m: torch.optim.SGD(m.parameters()).step(), fused_adam, through_data]
)
def test_a_first_use_after_the_weight_has_changed_raises(planned_device, update):
    (model, _), (tokens, targets) = pair(planned_device), batch(planned_device)
    logits, loss = model(tokens, targets)
    loss.backward()
    update(model)
    for use in torch.argmax, print, partial(loss_of, targets=targets):
        with pytest.raises(RuntimeError, match=r"Use them before optimizer\.step\(\)"):
            use(logits)


def test_another_optimizers_step_does_no_harm(planned_device):
    (ours, theirs), (tokens, targets) = pair(planned_device), batch(planned_device)
    logits, other = ours(tokens), torch.zeros(1, requires_grad=True)
    torch.optim.SGD([other]).step()
    torch.testing.assert_close(loss_of(logits, targets), outside(theirs, tokens, targets))


def test_a_loss_that_is_kept_keeps_no_operand():
    model, _ = pair()
    gc.disable()
    try:
        logits, loss = model(*batch())
        hidden = weakref.ref(logits.source.layers[0][0].untyped_storage())
        loss.backward()
        del logits
        assert hidden() is None
    finally:
        gc.enable()


class Casting(nn.Linear):
    def forward(self, x):
        return functional.linear(x.to(torch.float64), weight=self.weight.to(x.dtype))


class Normalising(nn.Linear):
    def forward(self, x):
        return functional.linear(functional.normalize(x), self.weight)


def classifier_loss(head, features, labels):
    return functional.cross_entropy(head(features), labels)


def test_a_head_with_a_forward_or_a_weight_of_its_own():
    features, labels = torch.randn(9, 8, dtype=torch.float64), torch.arange(9)
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(8, 11, dtype=torch.float64))
    for theirs in Casting(8, 11, bias=False), normed:
        ours = sx.fuse(copy.deepcopy(theirs))
        assert_same_step((ours, theirs), classifier_loss, features, labels)
        assert_skipped(ours)
    theirs = Normalising(8, 11, bias=False, dtype=torch.float64)
    with makes_logits():
        assert_same_step(
            (sx.fuse(copy.deepcopy(theirs)), theirs), classifier_loss, features, labels
        )


@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward"])
@pytest.mark.parametrize("is_first", [False, True])
def test_beside_other_hooks(kind, is_first):
    warnings.filterwarnings("ignore", "A head that")
    (ours, theirs), seen = pair(), []
    hooks = {
        "forward_pre": lambda head, inputs: inputs[0] * 2,
        "forward": lambda head, inputs, output: seen.append(inputs[0] + 0) or output / 2,
        "full_backward": lambda head, of_inputs, of_outputs: seen.append(of_outputs[0]),
    }
    for model in ours, theirs:
        getattr(model.head, f"register_{kind}_hook")(hooks[kind], prepend=is_first)
    assert_same_step((ours, theirs), outside, *batch())
    assert len(seen) == 2 * (kind != "forward_pre")
    torch.testing.assert_close(seen[:1], seen[1:])


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_around_the_head(use_reentrant):
    theirs, features = nn.Linear(8, 11), torch.randn(9, 8, requires_grad=True)
    ours = sx.fuse(copy.deepcopy(theirs))
    with makes_logits():
        for head in ours, theirs:
            logits = checkpoint(head, features, use_reentrant=use_reentrant)
            functional.cross_entropy(logits, torch.arange(9)).backward()
    torch.testing.assert_close(ours.weight.grad, theirs.weight.grad)
    with pytest.raises(RuntimeError, match="fuse might not reach the loss"):
        checkpoint(sx.fuse(ours, z_loss=0.1), features, use_reentrant=use_reentrant)


def test_z_loss_applies_or_raises():
    warnings.filterwarnings("ignore", "A head that")
    (ours, theirs), (tokens, targets) = pair(z_loss=0.1), batch()
    expected = sx.cross_entropy(theirs(tokens), targets, dim=-1, z_loss=0.1)
    logits = ours(tokens).flatten(0, 1)
    torch.testing.assert_close(loss_of(logits, targets), expected)
    logits.detach().max(), logits.argmax()
    torch.testing.assert_close(functional.cross_entropy(logits, targets.flatten()), expected)
    for use in torch.sigmoid, lambda z: z.view(-1, VOCABULARY), lambda z: z.backward(z.detach()):
        with pytest.raises(RuntimeError, match="fuse might not reach the loss"):
            use(logits)
    torch.testing.assert_close(
        inside(ours.eval(), tokens, targets), inside(theirs, tokens, targets)
    )


def test_the_options_reach_the_linear_form(own_gemm):
    head = sx.fuse(
        nn.Linear(16, 400, dtype=torch.bfloat16), fp8_backward=True, memory_limit=1 << 26
    )
    function = mock.patch.object(losses, "linear_cross_entropy", wraps=sx.linear_cross_entropy)
    with noting_fp8() as tails, function as spy:
        classifier_loss(head, torch.randn(9, 16).bfloat16(), torch.arange(9)).backward()
    assert tails.called
    assert spy.call_args.kwargs["memory_limit"] == 1 << 26


@pytest.mark.parametrize("name", ["outside", "inside", "several_tokens_ahead", "ours"])
@pytest.mark.parametrize("what", ["model", "step"])
def test_whole_model_compile(on, name, what):
    device = on(0).device
    (ours, theirs), loss = pair(device), LOSSES[name]
    backend = "inductor" if name == "outside" else "aot_eager"
    if what == "model":
        ours.compile(backend=backend)
    compiled = torch.compile(loss, backend=backend) if what == "step" else loss
    for step in range(3):
        with torch.compiler.set_stance("fail_on_recompile" if step == 2 else "default"):
            choose = lambda model, *inputs: (compiled if model is ours else loss)(model, *inputs)  # noqa: E731
            assert_same_step((ours, theirs), choose, *batch(device), tolerance=1e-4)
    assert_skipped(ours.head)


def test_a_full_graph_drops_the_logits_that_only_the_loss_uses():
    (ours, theirs), graphs = pair(z_loss=0.1), []

    def backend(graph, inputs):
        from functorch.compile import aot_module_simplified, make_boxed_func

        def keep(graph, _):
            graphs.append(graph)
            return make_boxed_func(graph)

        return aot_module_simplified(graph, inputs, keep)

    torch.compiler.reset()
    compiled = torch.compile(outside, backend=backend, fullgraph=True)

    def loss(model, tokens, targets):
        if model is ours:
            return compiled(model, tokens, targets)
        return sx.cross_entropy(model(tokens), targets, dim=-1, z_loss=0.1)

    assert_same_step((ours, theirs), loss, *batch())
    targets = [str(node.target) for graph in graphs for node in graph.graph.nodes]
    assert "softmax_xent.linear_cross_entropy_forward.default" in targets
    assert "aten.tanh.default" not in targets


def test_a_full_graph_makes_the_logits_that_it_returns():
    ours, theirs = pair()
    torch.compiler.reset()
    ours.compile(backend="aot_eager", fullgraph=True)
    with makes_logits():
        assert_same_step((ours, theirs), outside, *batch())


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_model_has_plain_logits(strict):
    (ours, theirs), (tokens, _) = pair(), batch()
    program = torch.export.export(ours, (tokens,), strict=strict)
    torch.testing.assert_close(program.module()(tokens), theirs(tokens))


def test_torch_func():
    (ours, theirs), (tokens, targets) = pair(), batch()

    def gradients(model):
        call = partial(torch.func.functional_call, model, args=(tokens, targets))
        return torch.func.grad(lambda state: call(state)[1])(dict(model.named_parameters()))

    with makes_logits():
        torch.testing.assert_close(gradients(ours), gradients(theirs))


def test_a_second_derivative():
    head = sx.fuse(nn.Linear(3, 5, dtype=torch.float64))
    features = torch.randn(4, 3, dtype=torch.float64, requires_grad=True)
    function = partial(classifier_loss, head, labels=torch.arange(4))
    assert torch.autograd.gradgradcheck(function, features)


@pytest.mark.cuda
def test_a_cuda_graph():
    (ours, theirs), inputs = pair("cuda"), batch("cuda")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.autograd.grad(outside(ours, *inputs), ours.head.weight)
    with torch.cuda.graph(graph, stream=stream):
        (grad,) = torch.autograd.grad(outside(ours, *inputs), ours.head.weight)
    inputs[0].copy_(inputs[0].flip(1))
    graph.replay()
    (expected,) = torch.autograd.grad(outside(theirs, *inputs), theirs.head.weight)
    torch.testing.assert_close(grad, expected)


def test_bad_arguments():
    for function in sx.fuse, sx.unfuse, sx.explain:
        with pytest.raises(TypeError, match=r"last nn\.Linear, not a Sequential"):
            function(nn.Sequential(nn.Linear(2, 3)))
    for options, kind in [
        ({"z_loss": -1.0}, ValueError),
        ({"memory_limit": 1.5}, TypeError),
        ({"fp8_backward": 1}, TypeError),
    ]:
        with pytest.raises(kind, match=next(iter(options))):
            sx.fuse(nn.Linear(2, 3), **options)
    head = sx.fuse(nn.Linear(2, 3))
    with pytest.raises(IndexError, match="Target 3 is out of bounds"):
        classifier_loss(head, torch.ones(1, 2), torch.tensor([3]))
    with makes_logits(), pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        head(torch.ones(1, 5))


def test_a_lightning_loop(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Training(lightning.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def training_step(self, inputs):
            self.log("loss", loss := outside(self.model, *inputs))
            return loss

        def validation_step(self, inputs):
            self.log("accuracy", (self.model(inputs[0]).argmax(-1) == inputs[1]).float().mean())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    models, batches = pair(), torch.utils.data.DataLoader([batch() for _ in range(4)], None)
    for number, model in enumerate(models):
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=2, accumulate_grad_batches=2, gradient_clip_val=1.0,
            default_root_dir=tmp_path / str(number), logger=False, enable_progress_bar=False,
        )  # fmt: skip
        trainer.fit(Training(model), batches, batches)
    torch.testing.assert_close(*(model.state_dict() for model in models))
    assert_skipped(models[0].head)


@pytest.mark.parametrize("name", ["resnet10t", "test_vit"])
def test_a_timm_classifier(name):
    timm = pytest.importorskip("timm")
    from timm.data import Mixup
    from timm.loss import SoftTargetCrossEntropy

    theirs = timm.create_model(name, num_classes=300)
    ours = copy.deepcopy(theirs)
    head = sx.fuse(ours.get_classifier())
    images, labels = torch.randn(4, 3, 160, 160), torch.randint(300, (4,))
    mixed = Mixup(num_classes=300)(images.clone(), labels)
    for criterion, inputs in [
        (nn.CrossEntropyLoss(label_smoothing=0.1), (images, labels)),
        (nn.CrossEntropyLoss(), mixed),
        (SoftTargetCrossEntropy(), mixed),
    ]:
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            loss = lambda model, x, y, criterion=criterion: criterion(model(x), y)  # noqa: E731
            assert_same_step((ours, theirs), loss, *inputs, tolerance=1e-3)
        is_fused = isinstance(criterion, nn.CrossEntropyLoss)
        assert ("skipped" in sx.explain(head)) == is_fused
        assert any("`log_softmax` needed" in str(each.message) for each in seen) != is_fused
