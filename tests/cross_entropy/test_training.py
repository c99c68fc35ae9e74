"""What long training runs need: loss scaling, threads and streams, and memory that comes back."""

import ctypes
import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from oracle import (
    G,
    X,
    Y,
    assert_matches,
    assert_near,
    exact,
    labels_for,
    peaked,
    probabilities_for,
    through_autograd,
)

from softmax_xent import _C, cross_entropy, loss_and_grad


@pytest.fixture(params=["small", "large"])
def any_size(request):
    _C.force_plan(as_if_large=request.param == "large")


@pytest.mark.usefixtures("any_size")
def test_autocast_with_a_loss_scaler(planned_device):
    layer, features = torch.nn.Linear(16, 3000), torch.randn(8, 16)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
    scaler = torch.amp.GradScaler(planned_device, init_scale=2.0**21, growth_interval=3)
    labels, scales, steps = torch.randint(3000, (8,)), set(), 0
    for _ in range(16):
        optimizer.zero_grad()
        with torch.autocast(planned_device, torch.float16):
            logits = layer(features)
            loss = cross_entropy(logits, labels)
        logits.retain_grad()
        scale, before = scaler.get_scale(), layer.weight.clone()
        scaler.scale(loss).backward()
        assert loss.dtype == torch.float32
        assert_matches(logits.grad, exact(logits, labels, upstream=scale)[1], logits.dtype)
        scaler.step(optimizer)
        scaler.update()
        scales.add(scale)
        steps += not layer.weight.equal(before)
    assert len(scales) > 2  # it overflowed, backed off and went on
    assert 0 < steps < 16
    assert layer.weight.isfinite().all()


@pytest.mark.parametrize("shape", [(3000, 19), (70, 70_001), (4, 19, 5000)], ids=str)
def test_deterministic_mode_gives_the_same_bits(planned_device, shape):
    input, weight = peaked(shape), torch.rand(shape[1])
    targets = labels_for(input), probabilities_for(input)
    torch.use_deterministic_algorithms(True)
    for target in targets:
        results = [through_autograd(input, target, weight=weight) for _ in range(4)]
        torch.testing.assert_close(results[1:], results[:-1], rtol=0, atol=0)


@pytest.mark.usefixtures("any_size")
def test_threads_and_streams_at_once(planned_device):
    """They share one guess, and keep changing it under each other."""
    input, workers = peaked((600, 1000)), 4
    labels = [labels_for(input) for _ in range(workers)]
    upstreams = [torch.tensor(value) for value in (1.0, 1.0, 0.5, 3.0)]
    expected = [through_autograd(input, *pair) for pair in zip(labels, upstreams, strict=True)]
    expected[-1][0].item()  # the other streams do not wait for this one
    together = threading.Barrier(workers)

    def work(index):
        with torch.cuda.stream(torch.cuda.Stream() if input.is_cuda else None):
            together.wait()
            if input.is_cuda:
                torch.cuda._sleep(100_000_000)  # so that launches pile up, and then overlap
            results = [through_autograd(input, labels[index], upstreams[index]) for _ in range(30)]
            torch.testing.assert_close(results, [expected[index]] * 30, rtol=0, atol=0)

    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(work, range(workers)))


def test_running_out_of_memory_leaves_it_usable(planned_device):
    terabytes = torch.zeros(1, 1).expand(2**24, 2**24).requires_grad_()
    labels = torch.zeros(1, dtype=torch.long).expand(2**24)
    error = torch.OutOfMemoryError if planned_device == "cuda" else RuntimeError
    for function in (cross_entropy, loss_and_grad):
        with pytest.raises(error, match="allocate"):
            function(terabytes, labels)
        assert_near(2 * through_autograd(torch.tensor(X), torch.tensor(Y))[1], G)


@pytest.mark.cuda
def test_running_out_of_memory_in_backward():
    program = """
import torch, softmax_xent
input = torch.zeros(1024, 65536, device="cuda", requires_grad=True)
labels = torch.zeros(1024, device="cuda").long()
loss = softmax_xent.cross_entropy(input, labels, reduction="none").sum()
torch.cuda.set_per_process_memory_fraction(1.5 * input.nbytes / torch.cuda.mem_get_info()[1])
try:
    loss.backward(retain_graph=True)
except torch.OutOfMemoryError:
    torch.cuda.set_per_process_memory_fraction(1.0)
    loss.backward()
    print(f"{input.grad[-1, 0].item():.3f}")
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout.split() == ["-1.000"], result.stderr


class Heap(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in ("a", "b", "c", "d", "mapped", "f", "g", "used", "i", "j")
    ]


def bytes_in_use():
    """By glibc's count, Python's and the GPU allocator's."""
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Heap
    heap = mallinfo()
    return heap.mapped + heap.used + 16 * sys.getallocatedblocks() + torch.cuda.memory_allocated()


@pytest.mark.usefixtures("any_size")
def test_ten_thousand_steps_leak_nothing(planned_device):
    input = peaked((600, 20)).requires_grad_()
    labels, weight = labels_for(input), torch.rand(20, dtype=torch.float64)

    def train(steps):
        for step in range(steps):
            input.grad = None
            cross_entropy(
                input * 1, labels, weight, normalizer=5, inplace_backward=step % 2 == 0
            ).backward()
            if step % 10 == 0:
                cross_entropy(input, labels)  # never differentiated
                loss_and_grad(input, labels)

    train(1000)
    before = bytes_in_use()
    train(10_000)
    assert bytes_in_use() - before < 80_000  # half of the smallest allocation, for each step
