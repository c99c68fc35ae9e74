"""The sharded tests over NCCL, which needs a GPU for each rank, and so with one rank."""

import pytest
import test_distributed
import test_dtensor
import test_sharded_log_probs
import torch
from ranks import Ranks

CHECKS = [
    (test_distributed.logits_form, "chunks"),
    (test_distributed.linear_form, "chunks"),
    (test_distributed.gradients_of_the_other_arguments,),
    (test_distributed.hard_rows,),
    (test_distributed.bad_label,),
    (test_dtensor.dtensor_logits,),
    (test_dtensor.dtensor_linear,),
    (test_dtensor.narrow_integers_that_must_move,),
    (test_dtensor.data_parallel_step, "ddp"),
    (test_dtensor.data_parallel_step, "fsdp2"),
    (test_sharded_log_probs.on_logits,),
    (test_sharded_log_probs.on_a_layer, torch.float32, False),
]


# gloo shows that each check suits one rank, on a machine without a GPU too.
@pytest.fixture(scope="module", params=["gloo", pytest.param("nccl", marks=pytest.mark.cuda)])
def one_rank(request, tmp_path_factory):
    process = Ranks(1, tmp_path_factory, request.param)
    yield process, "cuda" if request.param == "nccl" else "cpu"
    process.stop()


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check[0].__name__)
def test_with_one_rank(one_rank, check):
    process, device = one_rank
    process.run(check[0], device, *check[1:])
