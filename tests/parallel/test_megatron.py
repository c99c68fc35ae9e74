"""Our sharded loss in the place of megatron-core's output layer and loss, under its own DDP."""

import contextlib
import os
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
from ranks import Ranks
from torch import distributed as dist
from torch import nn

from softmax_xent import distributed

pytestmark = pytest.mark.skipif(not find_spec("megatron"), reason="needs megatron-core")
HIDDEN, CLASSES, PADDED = 16, 53, 64


def where_megatron_allocates(device):
    """It puts every buffer on the current GPU, and asks for that one's stream."""
    if device == "cuda":
        return contextlib.nullcontext()
    on_the_cpu = {"current_device": lambda: "cpu", "current_stream": torch.cpu.current_stream}
    return mock.patch.multiple(torch.cuda, **on_the_cpu)


class Model(nn.Module):
    def __init__(self, config, is_tied, is_ours):
        from megatron.core import tensor_parallel

        super().__init__()
        self.config, self.is_ours = config, is_ours
        options = {"config": config, "init_method": nn.init.normal_}
        self.embedding = tensor_parallel.VocabParallelEmbedding(
            PADDED, HIDDEN, reduce_scatter_embeddings=config.sequence_parallel, **options
        )
        self.output_layer = tensor_parallel.ColumnParallelLinear(
            HIDDEN, PADDED, bias=False, skip_weight_param_allocation=is_tied, **options
        )
        if is_tied:
            self.embedding.weight.zero_out_wgrad = True  # as Megatron's language models do

    def forward(self, tokens, labels):
        from megatron.core import parallel_state, tensor_parallel

        hidden, weight = self.embedding(tokens) / 2, self.output_layer.weight
        weight = self.embedding.weight if weight is None else weight
        if not self.config.sequence_parallel:
            hidden = hidden.transpose(0, 1).contiguous()
        if not self.is_ours:
            logits = self.output_layer(hidden, weight=weight)[0].float()
            first = parallel_state.get_tensor_model_parallel_rank() * len(weight)
            is_padding = torch.arange(first, first + len(weight), device=logits.device) >= CLASSES
            logits = logits.masked_fill(is_padding, -1e9)
            return tensor_parallel.vocab_parallel_cross_entropy(logits, labels.T.contiguous())
        if self.config.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden)
        return distributed.linear_cross_entropy(
            hidden, weight, labels.T, num_classes=CLASSES, reduction="none",
            group=parallel_state.get_tensor_model_parallel_group(), loss_dtype=torch.float32,
            accumulate_main_grad=True, reduce_input_grad=not self.config.sequence_parallel,
        )  # fmt: skip


def train(device, config, is_tied, is_ours):
    """Returns the losses and the reduced buffers of two steps of three micro-batches."""
    from megatron.core import parallel_state
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig

    torch.manual_seed(0)
    settings = DistributedDataParallelConfig(grad_reduce_in_fp32=True, overlap_grad_reduce=True)
    model = DistributedDataParallel(config, settings, Model(config, is_tied, is_ours).to(device))
    torch.manual_seed(parallel_state.get_data_parallel_rank())
    seen = []
    for _ in range(2):
        model.zero_grad_buffer()
        for context in model.no_sync, model.no_sync, contextlib.nullcontext:
            tokens, labels = torch.randint(CLASSES, (2, 3, 8)).to(device)
            with context():
                losses = model(tokens, labels)
                (losses * losses.detach().cos().sign()).mean().backward()
            seen.append(losses.detach())
        model.finish_grad_sync()
        assert all(parameter.grad is None for parameter in model.parameters())
        seen += [parameter.main_grad.clone() for parameter in model.parameters()]
    assert not is_ours or [*model.parameters()][-1].grad_added_to_main_grad
    return seen


def _trains_alike(device, layout):
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    # Its last release for Python 3.11 names this on import, and torch 2.16 has removed it.
    with mock.patch.object(torch.jit, "script", lambda function: function, create=True):
        from megatron.core import parallel_state
        from megatron.core.transformer import TransformerConfig

    size = 1 if layout == "data" else dist.get_world_size()
    config = TransformerConfig(
        num_layers=1, hidden_size=HIDDEN, num_attention_heads=2, use_cpu_initialization=True,
        tensor_model_parallel_size=size, sequence_parallel=layout == "sequence",
    )  # fmt: skip
    with where_megatron_allocates(device):
        parallel_state.initialize_model_parallel(size)
        try:
            for is_tied in False, True:
                ours, theirs = (train(device, config, is_tied, own) for own in (True, False))
                torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
        finally:
            parallel_state.destroy_model_parallel()


@pytest.mark.parametrize("layout", ["data", "tensor", "sequence"])
@pytest.mark.parametrize("ranks", [2], indirect=True)
def test_the_buffers_get_what_megatrons_own_layer_gives(ranks, layout):
    ranks.run(_trains_alike, "cpu", layout)


@pytest.mark.cuda
def test_on_a_gpu(tmp_path_factory):
    """gloo lacks the coalesced sum of CUDA tensors, and NCCL needs a GPU for each rank."""
    process = Ranks(1, tmp_path_factory, "nccl")
    process.run(_trains_alike, "cuda", "data")
    process.stop()
