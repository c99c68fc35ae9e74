"""What only a GPU can show: plans, streams, graphs, memory and very large tensors."""

import math
import subprocess
import sys

import pytest
import torch
from oracle import (
    FLOATS,
    G,
    X,
    Y,
    assert_matches,
    assert_near,
    check,
    exact,
    labels_for,
    peaked,
    probabilities_for,
    through_autograd,
)
from plans import PLANS

from softmax_xent import _C, cross_entropy, loss_and_grad

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def _on_the_gpu():
    with torch.device("cuda"):
        yield


@pytest.mark.parametrize("name", [name for name, plan in PLANS.items() if "kernel" in plan])
def test_forced_plans_are_really_used(name):
    plan = PLANS[name]
    if plan.get("cluster", 1) > 1 and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs clusters")
    _C.force_plan(**plan)
    input = peaked((61, 19))
    through_autograd(input, labels_for(input))
    wanted = {
        f"{key}={value}"
        for key, value in plan.items()
        if key not in ("max_clusters", "as_if_large", "device")
    }
    assert wanted <= set(_C.last_plan().split())


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("inner", [(), (96,), (3,)], ids=["rows", "columns", "few_columns"])
@pytest.mark.parametrize("classes", [2, 16, 48, 129, 300, 511, 1000, 2000, 4096, 40_001])
def test_plans_for_problems_beyond_the_cache(classes, inner, dtype):
    batch = _C.CACHED_BYTES // (dtype.itemsize * classes * math.prod(inner)) + 1
    input = peaked((batch, classes, *inner), dtype)
    check(input, labels_for(input))
    check(input, probabilities_for(input))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize(
    "shape",
    [(4096, 10), (1024, 1000), (40, 8200), (1, 65_544), (16, 151_936), (3, 262_144), (2, 9001, 2)],
    ids=str,
)
def test_plans_for_problems_within_the_cache(shape, smoothing, dtype):
    input = peaked(shape, dtype)
    check(input, labels_for(input), label_smoothing=smoothing)


@pytest.mark.parametrize("classes", [220_001, 450_001, 2**20 + 1])
def test_rows_that_fill_a_cluster_or_outgrow_it(classes):
    input = peaked((21, classes), torch.float32)
    check(input, labels_for(input))
    check(input, probabilities_for(input))


@pytest.mark.usefixtures("either_way")
def test_nothing_synchronises():
    input, weight, count = peaked((64, 100)), torch.rand(100).half(), torch.tensor(5)
    labels = labels_for(input)
    torch.cuda.set_sync_debug_mode("error")
    try:
        through_autograd(input, labels, weight=weight, normalizer=count)
        through_autograd(input, labels, normalizer=3)
        loss_and_grad(input, labels, grad_scale=2.0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    # torch cannot see our own runtime's calls, but a stream that is still busy shows them too.
    torch.cuda._sleep(1_000_000_000)
    through_autograd(input, labels)
    assert not torch.cuda.current_stream().query()


@pytest.mark.usefixtures("either_way")
def test_runs_on_the_current_stream():
    source, labels, input = torch.tensor(X), torch.tensor(Y), torch.zeros(2, 3)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        loss, grad = through_autograd(input.copy_(source), labels)
        assert_near(loss, 0.907606)
        assert_near(2 * grad, G)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_tensors_own_device():
    loss, grad = through_autograd(
        torch.tensor(X, device="cuda:1"), torch.tensor(Y, device="cuda:1")
    )
    assert torch.cuda.current_device() == 0
    assert_near(loss, 0.907606)
    assert_near(2 * grad, G)


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("plan", ["planned", "as_if_large", "register_loss_cluster"])
def test_a_graph_replays_on_new_labels_and_upstream_values(plan):
    _C.force_plan(**PLANS[plan])
    input, labels, upstream = torch.tensor(X), torch.tensor(Y), torch.tensor(1.0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss, grad = through_autograd(input, labels, upstream)
    labels[1] = -100
    for value in (1.0, 1.0, 2.0, 3.0, 4.0, 4.0, 4.0):
        upstream.fill_(value)
        graph.replay()
        assert_near(loss, 0.407606)
        assert_near(grad / value, [G[0], [0, 0, 0]])


@pytest.mark.parametrize("plan", ["planned", "as_if_large", "register_loss_cluster"])
def test_a_backward_graph_replays_without_its_forward(plan):
    _C.force_plan(**PLANS[plan])
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        input, upstream = torch.tensor(X, requires_grad=True), torch.tensor(1.0)
        for _ in range(2):
            through_autograd(input, torch.tensor(Y))
        loss = cross_entropy(input, torch.tensor(Y), reduction="sum")
    with torch.cuda.graph(graph, stream=stream):
        (grad,) = torch.autograd.grad(loss, input, upstream, retain_graph=True)
    for value in (1.0, 2.0, 1.0):
        upstream.fill_(value)
        graph.replay()
        assert_near(grad / value, G)


def test_a_process_may_start_under_capture():
    program = """
import torch, softmax_xent
input = torch.zeros(256, 128256, device="cuda", requires_grad=True)
labels = torch.zeros(256, dtype=torch.long, device="cuda")
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    loss = softmax_xent.cross_entropy(input, labels, reduction="sum")
    loss.backward()
graph.replay()
print(f"{loss.item() / 256:.4f} {input.grad[-1, 0].item():.4f}")
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout.split() == ["11.7618", "-1.0000"], result.stderr


@pytest.mark.parametrize("inplace", [False, True])
def test_memory_is_the_gradient_and_a_few_values_a_row(inplace):
    logits = peaked((1024, 32000), torch.bfloat16).requires_grad_() * 1
    labels = labels_for(logits)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    torch.autograd.grad(cross_entropy(logits, labels, inplace_backward=inplace), logits)
    extra = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    assert extra <= (0 if inplace else logits.nbytes) + 32 * 1024


@pytest.mark.parametrize(
    "shape",
    [(17_000, 128_256), (3, 19, 80_000_000), (220_000_000, 10), (3, 5000, 300_000)],
    ids=["staged", "tiled_columns", "tiled_rows", "strided"],
)
def test_offsets_beyond_32_bits(shape):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 28 * 2**30:
        pytest.skip("needs 28 GiB of GPU memory")
    input = torch.empty(shape, dtype=torch.bfloat16).normal_(std=3)
    labels = torch.randint(shape[1], shape[:1] + shape[2:], dtype=torch.int32)
    loss, grad = through_autograd(input, labels, reduction="none")
    last = (slice(-3, None),) if len(shape) == 2 else (slice(-1, None), ..., slice(-50, None))
    exact_loss, exact_grad = exact(input[last], labels[last], reduction="none")
    assert_matches(loss[last], exact_loss, input.dtype)
    assert_matches(grad[last], exact_grad, input.dtype)
