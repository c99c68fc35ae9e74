"""Ways to compile a function, and to compare it with the eager one."""

import io

import pytest
import torch


def needs_jit_trace(test):
    test = pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")(test)
    return pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="torch has dropped it")(test)


def compiled(function, backend="aot_eager", **settings):
    return torch.compile(function, fullgraph=True, backend=backend, **settings)


def compiled_once(function):
    """With dynamic shapes. A later call that needs another graph raises."""
    with_guard = torch._dynamo.config.patch(error_on_recompile=True)
    return with_guard(compiled(function, "inductor", dynamic=True))


def assert_same_when_compiled(function, leaves, backend="inductor", **settings):
    """Compares the value and the gradients of a function that returns one tensor."""
    outcomes = []
    for run in (function, compiled(function, backend, **settings)):
        result = run(*leaves)
        outcomes.append(
            (result, *torch.autograd.grad(0.3 * result, leaves, materialize_grads=True))
        )
    torch.testing.assert_close(*outcomes)


def as_module(function):
    class Module(torch.nn.Module):
        def forward(self, *tensors):
            return function(*tensors)

    return Module()


def exported(function, *example):
    """Exports the function, saves the program and loads it again."""
    file = io.BytesIO()
    torch.export.save(torch.export.export(as_module(function), example), file)
    return torch.export.load(file).module()


USES_OF_STATS = {
    "read": lambda loss, stats: loss.sum() + stats.argmax.sum() + stats.entropy.detach().sum(),
    "differentiated": lambda loss, stats: loss.sum() + (stats.entropy * stats.logsumexp).sum(),
    "alone": lambda loss, stats: stats.entropy.sum(),
}
