"""Log-probabilities and divergences in bfloat16, under Inductor, autocast and CUDA graphs."""

import pytest
import torch
from compiling import compiled

import softmax_xent as sx

ROWS, HIDDEN, CLASSES = 40, 16, 1500


def make_inputs(device, dtype=torch.bfloat16):
    input, weight = torch.randn(ROWS, HIDDEN), torch.randn(CLASSES, HIDDEN)
    input[2] *= 40  # its ids lie far below the best class
    ids = torch.randint(CLASSES, (ROWS, 3)).masked_fill(torch.rand(ROWS, 3) < 0.3, -100)
    floats = [t.to(device, dtype) for t in (input, weight, input + 0.5, torch.randn(ROWS, CLASSES))]
    input, weight, teacher_input, logits = floats
    leaves = input, weight, logits, torch.rand(ROWS).to(device) + 0.5
    return *(leaf.requires_grad_() for leaf in leaves), teacher_input, ids.to(device)


def every_function(input, weight, logits, temperature, teacher_input, ids):
    mask, teacher = ids[:, 0] >= 0, logits.detach().flip(0)
    on_logits, stats = sx.log_probs(logits, ids, temperature=temperature, return_stats=True)
    return [
        on_logits,
        stats.entropy,
        sx.linear_log_probs(input, weight, ids[:, 0], temperature=0.5),
        sx.linear_log_probs(input, weight, ids, temperature=temperature),
        sx.distillation_loss(logits, teacher, beta=0.5, mask=mask),
        sx.linear_distillation_loss(input, weight, teacher_input, weight, mask=mask),
    ]


def step(function, inputs):
    """Returns each result, and its own gradients."""
    results, outcomes = function(*inputs), []
    for result in results:
        keywords = {"retain_graph": True, "materialize_grads": True}
        grads = torch.autograd.grad(result.square().sum(), inputs[:4], **keywords)
        outcomes += [result.detach(), *grads]
    assert all(result.dtype == torch.float32 for result in results)
    return outcomes


def test_inductor(on):
    inputs = make_inputs(on(0).device)
    with torch._functorch.config.patch(donated_buffer=False):  # for `retain_graph`
        outcomes = step(compiled(every_function, "inductor"), inputs)
    torch.testing.assert_close(outcomes, step(every_function, inputs))


def test_autocast_casts_only_the_operands_of_the_gemms(on):
    device = on(0).device
    inputs = make_inputs(device)
    wide = [t.detach().float().requires_grad_() for t in inputs[:2]]
    with torch.autocast(device.type, torch.bfloat16):
        results = every_function(*wide, *inputs[2:])
    torch.testing.assert_close(results, every_function(*inputs), rtol=0, atol=0)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_cuda_graph_replays_on_new_inputs(dtype):
    inputs, graph = make_inputs("cuda", dtype), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        step(every_function, inputs)
    with torch.cuda.graph(graph, stream=stream):
        captured = step(every_function, inputs)
    for _ in range(3):
        for held, new in zip(inputs, make_inputs("cuda", dtype), strict=True):
            held.detach().copy_(new.detach())
        graph.replay()
        eager = step(every_function, inputs)
        torch.testing.assert_close(captured, eager, rtol=0, atol=0, equal_nan=True)
    assert dtype == torch.float16 or all(each.isfinite().all() for each in captured)
