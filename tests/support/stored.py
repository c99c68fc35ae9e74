"""What users can store, and a script that stores it: `python tests/support/stored.py`.

Run it once for each release, under the oldest torch and transformers at hand, since they open no
newer files. It writes tests/data/<version>, which never changes afterwards.
"""

import inspect
import json
import pickle
from functools import partial
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

import softmax_xent
from softmax_xent import compat, distributed, hf, trl

DATA = Path(__file__).parents[1] / "data"


def public_callables():
    """By their paths within the package."""
    modules = {"": softmax_xent, "compat.": compat, "distributed.": distributed}
    modules |= {"hf.": hf, "trl.": trl}
    return {
        prefix + name: getattr(module, name)
        for prefix, module in modules.items()
        for name in module.__all__
        if callable(getattr(module, name))
    }


def signatures():
    """The name, kind and default of each parameter, for functions, constructors and `forward`s."""
    callables = public_callables()
    for path, value in list(callables.items()):
        if hasattr(value, "forward"):
            callables[f"{path}.forward"] = value.forward
    return {
        path: [
            [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
            for p in inspect.signature(value).parameters.values()
        ]
        for path, value in callables.items()
    }


def schemas():
    """Of every operator, since a program may name any of them."""
    return sorted(
        str(schema)
        for schema in torch._C._jit_get_all_schemas()
        if schema.name.startswith("softmax_xent::") and "example" not in schema.name
    )


def nodes_of(program):
    return [node for module in program.graph_module.modules() for node in module.graph.nodes]


def values_and_gradients(module, inputs):
    """The results, then the gradients of a fixed weighted sum of them."""
    inputs = [t.clone().requires_grad_(t.requires_grad) for t in inputs]
    results = tree_leaves(module(*inputs))
    terms = [
        (result.flatten() * torch.linspace(0.5, 1.5, result.numel())).sum()
        for result in results
        if result.requires_grad
    ]
    leaves = [t for t in inputs if t.requires_grad]
    grads = torch.autograd.grad(sum(terms), leaves) if terms else []
    return [t.detach() for t in (*results, *grads)]


def training_step(model, tokens):
    """The loss, then the parameters' gradients."""
    loss = model(tokens, labels=tokens).loss
    return [loss.detach(), *torch.autograd.grad(loss, [*model.parameters()])]


@softmax_xent.pointwise_loss
def _with_every_operation(x, t, *, k):
    """A program stores the names of the operations that this is traced to."""
    condition = ((x < t) & (x <= 2 * k)) | ~((x.sign() == 1) ^ (t < k))
    chosen = torch.where(condition, t.log() * x.abs() ** k, -t.sqrt() / x.exp())
    tails = t.expm1() + t.log1p() - x.tanh() * x.erf() + x.sigmoid() * x.detach()
    return chosen + tails + torch.nn.functional.softplus(x)


def _calls():
    """A function and its inputs, for each way to reach each operator."""
    x, y = 3 * torch.randn(4, 5), torch.tensor([2, -100, 0, 4])
    soft, weight, rows = torch.rand(4, 5), torch.rand(5) + 0.5, torch.rand(4)
    hidden, head, bias = torch.randn(4, 3), torch.randn(5, 3), torch.randn(5)
    constants = {"label_smoothing": 0.1, "logit_scale": 0.7, "softcap": 4.0, "z_loss": 0.01}
    for leaf in x, rows, hidden, head, bias:
        leaf.requires_grad_()

    def every_option(x, y, weight, rows):
        options = {"sample_weight": rows, "normalizer": 7, "return_stats": True, **constants}
        return softmax_xent.cross_entropy(x, y, weight, **options)

    def linear_with_every_option(hidden, head, y, bias, weight, rows):
        options = {"sample_weight": rows, "reduction": "none", "return_stats": True, **constants}
        return softmax_xent.linear_cross_entropy(
            hidden, head, y, linear_bias=bias, weight=weight, memory_limit=2**24, **options
        )

    def binary(x, tags, weight):
        return softmax_xent.binary_cross_entropy_with_logits(
            x, tags, weight, pos_weight=weight + 1, ignore_index=-1
        )

    def log_probs(x, ids, rows):
        options = {"logit_scale": 0.7, "softcap": 4.0, "return_stats": True}
        return softmax_xent.log_probs(x, ids, temperature=rows + 0.5, **options)

    def linear_log_probs(hidden, head, y, bias):
        return softmax_xent.linear_log_probs(hidden, head, y, linear_bias=bias, temperature=0.7)

    def subset(x, ids, **options):
        return softmax_xent.log_probs(x, ids, temperature=0.7, **options)

    def linear_subset(hidden, head, ids, **options):
        return softmax_xent.linear_log_probs(hidden, head, ids, softcap=4.0, **options)

    def padded(x, hidden, head, y):
        """Each family's `num_classes`."""
        y, options = y.clamp(max=3), {"num_classes": 4}
        return [
            softmax_xent.cross_entropy(x, y, **options),
            softmax_xent.loss_and_grad(x.detach(), y, **options),
            softmax_xent.log_probs(x, y, **options),
            softmax_xent.distillation_loss(x, x.detach().flip(0), **options),
            softmax_xent.linear_cross_entropy(hidden, head, y, **options),
            softmax_xent.linear_log_probs(hidden, head, y, **options),
            softmax_xent.linear_distillation_loss(
                hidden, head, hidden.detach().flip(0), head.detach(), **options
            ),
        ]

    def fp8(hidden, head, y):
        return [
            function(hidden, head, y, fp8_backward=True)
            for function in (softmax_xent.linear_cross_entropy, softmax_xent.linear_log_probs)
        ]

    def top(x, hidden, head):
        options = {"temperature": 0.7, "append_rest": True, "num_classes": 4}
        return [
            *softmax_xent.top_log_probs(x, 2, **options),
            *softmax_xent.linear_top_log_probs(hidden, head, 2, **options),
        ]

    def distillation(x, teacher, mask):
        return softmax_xent.distillation_loss(x, teacher, beta=0.3, temperature=2.0, mask=mask)

    def user_loss(x, t, weight):
        return _with_every_operation(x, t, k=1.5, weight=weight, normalizer=7)

    linear_distillation = partial(
        softmax_xent.linear_distillation_loss, beta=1.0, softcap=4.0, teacher_logit_scale=0.7
    )
    ids = torch.tensor([[2, 1], [-100, -100], [0, 3], [4, -100]])
    loss_and_grad = partial(softmax_xent.loss_and_grad, grad_scale=3.0, **constants)
    paddle = partial(compat.softmax_with_cross_entropy, return_softmax=True)
    mxnet = partial(compat.softmax_output, ignore_label=-100, use_ignore=True, smooth_alpha=0.1)
    return {
        "cross_entropy": (softmax_xent.cross_entropy, x, y),
        "cross_entropy_with_every_option": (every_option, x, y, weight, rows),
        "cross_entropy_of_probabilities": (
            partial(softmax_xent.cross_entropy, reduction="none"),
            x,
            soft.clone().requires_grad_(),
            weight.clone().requires_grad_(),
        ),
        "loss_and_grad": (loss_and_grad, x.detach(), y),
        "linear": (softmax_xent.linear_cross_entropy, hidden, head, y),
        "linear_with_every_option": (linear_with_every_option, hidden, head, y, bias, weight, rows),
        "softmax": (partial(softmax_xent.softmax, dim=0), x),
        "log_softmax": (partial(softmax_xent.log_softmax, dim=1), x),
        "logsumexp": (partial(softmax_xent.logsumexp, dim=1), x),
        "binary": (binary, x, torch.randint(-1, 2, (4, 5)), weight),
        "hinge": (partial(softmax_xent.hinge_loss, margin=1.5), x, (soft - 0.5).sign()),
        "log_probs": (log_probs, x, torch.stack([y, y.flip(0)], 1), rows),
        "linear_log_probs": (linear_log_probs, hidden, head, y, bias),
        "rest": (partial(subset, append_rest=True), x, ids),
        "support": (lambda x, y, ids: subset(x, y, support=ids), x, y, ids.flip(0)),
        "linear_rest": (partial(linear_subset, append_rest=True), hidden, head, ids),
        "linear_support": (
            lambda hidden, head, y, ids: linear_subset(hidden, head, y, support=ids),
            *(hidden, head, y, ids.flip(0)),
        ),
        "padded": (padded, x, hidden, head, y),
        "fp8": (fp8, hidden, head, y),
        "top": (top, x, hidden, head),
        "distillation": (distillation, x, soft, y >= 0),
        "linear_distillation": (linear_distillation, hidden, head, soft, torch.randn(5, 5)),
        "focal": (partial(softmax_xent.sigmoid_focal_loss, alpha=0.4, gamma=1.5), x, soft),
        "user_loss": (user_loss, x, soft.clone().requires_grad_(), weight),
        "paddle": (paddle, x, y),
        "mxnet": (mxnet, x, y),
    }


class _Call(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


class _Gradient(_Call):
    """Its program names the operators of the backward pass too."""

    def forward(self, first, *others):
        return torch.autograd.grad(self.function(first, *others).square().sum(), first)[0].detach()


_WITH_GRADIENT = (
    "cross_entropy", "linear", "binary", "logsumexp", "linear_log_probs", "focal", "rest",
    "linear_rest", "linear_support",
)  # fmt: skip


def _programs():
    for name, (function, *inputs) in _calls().items():
        yield name, torch.export.export(_Call(function), tuple(inputs))
        if name in _WITH_GRADIENT:
            yield f"{name}_gradient", torch.export.export(_Gradient(function), tuple(inputs))


def fused_step(model, tokens):
    """Like `training_step`, for a model that returns its logits."""
    loss = torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
    return [loss.detach(), *torch.autograd.grad(loss, [*model.parameters()])]


def _fused_model():
    model = torch.nn.Sequential(torch.nn.Embedding(61, 8), torch.nn.Linear(8, 61))
    softmax_xent.fuse(model[-1], z_loss=0.01, memory_limit=2**24)
    return model


def _models():
    from tiny_models import make

    # transformers does not open its own older pickles of a decoder layer, so there is none.
    llama = partial(make, "LlamaForCausalLM", {"num_hidden_layers": 0})
    options = {"label_smoothing": 0.1, "z_loss": 0.01}
    wrapped = llama()
    wrapped.forward = partial(type(wrapped).forward, wrapped, use_cache=False)
    return {
        "patched": hf.patch(llama(), memory_limit=2**24, **options),
        "patched_over_a_wrapper": hf.patch(wrapped, **options),
        "patched_always": hf.patch(llama(), skip_logits="always", **options),
        "patched_with_logits": hf.patch(llama(), skip_logits=False, **options),
    }


def _modules():
    """Each module, and its inputs."""
    x, y, soft = 3 * torch.randn(4, 5), torch.tensor([2, -100, 0, 4]), torch.rand(4, 5)
    weight = torch.rand(5) + 0.5
    x.requires_grad_()
    return [
        (softmax_xent.CrossEntropyLoss(weight, label_smoothing=0.1, softcap=4.0), (x, y)),
        (softmax_xent.LinearCrossEntropyLoss(5, 7, z_loss=0.01), (x, y)),
        (softmax_xent.DistillationLoss(beta=0.3, temperature=2.0, reduction="none"), (x, soft)),
        (softmax_xent.CrossEntropyLoss(num_classes=4), (x, y.clamp(max=3))),
        (softmax_xent.DistillationLoss(num_classes=4), (x, soft)),
        (softmax_xent.BCEWithLogitsLoss(weight, pos_weight=weight + 1), (x, soft)),
        (softmax_xent.HingeLoss("sum", margin=2), (x, (soft - 0.5).sign())),
    ]


def main():
    torch.manual_seed(0)
    folder, expected = DATA / softmax_xent.__version__, {}
    folder.mkdir()
    for name, program in _programs():
        for node in nodes_of(program):
            node.meta.pop("stack_trace", None)  # it holds absolute paths
        torch.export.save(program, folder / f"{name}.pt2")
        expected[name] = values_and_gradients(program.module(), program.example_inputs[0])
    expected["tokens"] = torch.randint(3, 61, (2, 6))
    for name, model in _models().items():
        expected[name] = training_step(model, expected["tokens"])
        torch.save(model, folder / f"{name}.pt")
    fused = _fused_model()
    expected["fused"] = fused_step(fused, expected["tokens"])
    torch.save(fused, folder / "fused.pt")
    modules = _modules()
    torch.save(modules, folder / "modules.pt")
    expected["modules"] = [values_and_gradients(*pair) for pair in modules]
    (folder / "schemas.txt").write_text("".join(f"{schema}\n" for schema in schemas()))
    _, stats = softmax_xent.cross_entropy(torch.randn(2, 3), torch.arange(2), return_stats=True)
    expected["stats"] = tree_leaves(stats)
    (folder / "stats.pickle").write_bytes(pickle.dumps(stats))
    (folder / "callables.pickle").write_bytes(pickle.dumps(public_callables()))
    lines = (f"{json.dumps(path)}: {json.dumps(rows)}" for path, rows in signatures().items())
    (folder / "signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    torch.save(expected, folder / "expected.pt")


if __name__ == "__main__":
    main()
