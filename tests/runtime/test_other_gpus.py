"""What other GPUs would run, forced on the one at hand."""

import divergence_oracle
import log_probs_oracle
import oracle
import pytest
import torch
from linear_oracle import check_linear, layer, least_limit, on_own_gemm, workspace
from oracle import labels_for, peaked, probabilities_for
from plans import GPUS

from softmax_xent import _C
from softmax_xent._linear.cublas import has_wide_gemm


@pytest.mark.cuda
@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize(
    "shape",
    [(9000, 1000), (300, 32_000), (200, 50_257), (70, 151_936), (3, 151_936), (4, 150, 16_384)],
    ids=str,
)
def test_their_plans(gpu, shape):
    _C.force_plan(device=GPUS[gpu])
    with torch.device("cuda"):
        input = peaked(shape, torch.bfloat16)
        oracle.check(input, labels_for(input))
        plan = dict(entry.split("=") for entry in _C.last_plan().split())
        assert int(plan["shared_bytes"]) < GPUS[gpu][2]
        assert int(plan["cluster"]) <= GPUS[gpu][3]
        oracle.check(input, probabilities_for(input))
        log_probs_oracle.check(input, labels_for(input), dim=1)
        divergence_oracle.check(input, peaked(shape, torch.bfloat16), dim=1)


@pytest.fixture
def as_a_t4(monkeypatch):
    def addmm(addend, left, right, *wide, own=torch.addmm, **keywords):
        assert not (wide and left.dtype == torch.bfloat16), "torch would raise on a T4"
        return own(addend, left, right, *wide, **keywords)

    monkeypatch.setattr(torch, "addmm", addmm)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (7, 5))
    has_wide_gemm.cache_clear()
    with on_own_gemm(False):
        yield
    has_wide_gemm.cache_clear()


@pytest.mark.usefixtures("as_a_t4")
def test_a_t4_upcasts_only_bfloat16():
    assert has_wide_gemm(torch.device("cuda", 0), torch.float16)
    assert not has_wide_gemm(torch.device("cuda", 0), torch.bfloat16)


@pytest.mark.usefixtures("as_a_t4", "planned_device")
@pytest.mark.filterwarnings("ignore:memory_limit is")
def test_the_linear_form_in_bfloat16_on_a_t4():
    input, weight, bias, labels = layer((600,), 64, 4001, torch.bfloat16)
    limit = 4 * 2**20
    assert limit > least_limit(input, weight, labels)
    check_linear(input, weight, labels, linear_bias=bias)
    check_linear(input, weight, labels, linear_bias=bias, memory_limit=limit)
    assert workspace(input, weight, labels, memory_limit=limit) <= limit
