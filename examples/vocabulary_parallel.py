"""Trains a head whose vocabulary is sharded over the ranks, beside an unsharded copy.

torchrun --standalone --nproc-per-node=2 examples/vocabulary_parallel.py
"""

import argparse
import os
import sys

import torch
from torch import distributed as dist
from torch import nn
from torch.nn import functional

from softmax_xent.distributed import linear_cross_entropy

VOCABULARY, WIDTH, TOKENS, STEPS = 50257, 64, 128, 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    has_gpu_each = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if has_gpu_each else "cpu"
    )
    device = parser.parse_args().device
    if "RANK" not in os.environ:
        parser.error("start it with torchrun")
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    # NCCL needs a GPU for each rank.
    dist.init_process_group("nccl" if device == "cuda" and has_gpu_each else "gloo")

    torch.manual_seed(0)  # the ranks of a tensor-parallel group share their batch and their body
    labels = torch.randint(VOCABULARY, (TOKENS,)).to(device)
    start = torch.randn(TOKENS, WIDTH), 0.02 * torch.randn(VOCABULARY, WIDTH)
    whole_hidden, whole_head = (nn.Parameter(tensor.to(device, copy=True)) for tensor in start)
    own = start[0], start[1].chunk(dist.get_world_size())[dist.get_rank()]
    hidden, head = (nn.Parameter(tensor.to(device, copy=True)) for tensor in own)
    optimizer = torch.optim.SGD([hidden, head, whole_hidden, whole_head], lr=1)

    for step in range(STEPS):
        loss = linear_cross_entropy(hidden, head, labels, num_classes=VOCABULARY)
        whole_loss = functional.cross_entropy(functional.linear(whole_hidden, whole_head), labels)
        optimizer.zero_grad()
        (loss + whole_loss).backward()
        optimizer.step()
        if dist.get_rank() == 0:
            print(f"step {step} sharded {loss.item():.5f} unsharded {whole_loss.item():.5f}")
    dist.destroy_process_group()
    if not torch.isclose(loss, whole_loss, rtol=1e-4):
        sys.exit("The two losses differ.")


if __name__ == "__main__":
    main()
