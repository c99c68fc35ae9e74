"""Trains a small GPT three ways from one seed: with torch's loss, with ours, and with our linear
form. An H100 or H200 adds a run with `fp8_backward`. Prints the loss curves, and each way's speed
and peak memory."""

import argparse
import multiprocessing
import re
import resource
import sys
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

import softmax_xent

VOCABULARY = 50257  # GPT-2's
HEAD_WIDTH = 64
WARM_UP_STEPS = 3
LARGEST_GAP = 0.02  # between the curves, as a share of torch's loss


def with_torch(hidden: Tensor, head: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(functional.linear(hidden, head).flatten(0, 1), labels.flatten())


def with_our_loss(hidden: Tensor, head: Tensor, labels: Tensor) -> Tensor:
    loss: Tensor = softmax_xent.cross_entropy(functional.linear(hidden, head), labels, dim=-1)
    return loss


WAYS: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "torch": with_torch,
    "cross_entropy": with_our_loss,
    "linear_cross_entropy": softmax_xent.linear_cross_entropy,
    "fp8_backward": partial(softmax_xent.linear_cross_entropy, fp8_backward=True),
}


def tokenize(text: str) -> list[int]:
    """Words and marks, numbered by frequency. Those beyond the vocabulary share its last place."""
    words = re.findall(r"\w+|\S", text)
    ranks = {word: rank for rank, (word, _) in enumerate(Counter(words).most_common())}
    return [min(ranks[word], VOCABULARY - 1) for word in words]


class GPT(nn.Module):
    """Returns the last hidden states. The head is the embedding."""

    def __init__(self, width: int, layers: int, context: int) -> None:
        super().__init__()
        self.embedding = nn.Parameter(0.02 * torch.randn(VOCABULARY, width))
        self.positions = nn.Parameter(0.02 * torch.randn(context, width))
        shape = width, width // HEAD_WIDTH, 4 * width
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(*shape, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], tokens.device)
        hidden = functional.embedding(tokens, self.embedding) + self.positions
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        normalized: Tensor = self.norm(hidden)
        return normalized


class Run(NamedTuple):
    losses: list[float]
    tokens_per_second: float
    peak_mib: float


def new_model(settings: argparse.Namespace, width: int, layers: int) -> GPT:
    torch.manual_seed(0)
    return GPT(width, layers, settings.context).to(settings.device)


def fit(
    model: GPT, loss_of: Callable[[Tensor], Tensor], text: list[int], settings: argparse.Namespace
) -> Run:
    """`loss_of` takes a batch of windows of the text, each one token longer than the context."""
    device = torch.device(settings.device)
    on_gpu = device.type == "cuda"
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)
    windows = torch.tensor(text, device=device).unfold(0, settings.context + 1, 1)
    batches = torch.randint(len(windows), (WARM_UP_STEPS + settings.steps, settings.batch))

    losses: list[Tensor] = []
    start = 0.0
    for batch in batches.to(device):
        if len(losses) == WARM_UP_STEPS:
            losses[-1].item()  # waits for the GPU
            start = time.perf_counter()
        with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
            loss = loss_of(windows[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    curve = torch.stack(losses).tolist()
    speed = settings.steps * settings.batch * settings.context / (time.perf_counter() - start)
    if on_gpu:
        return Run(curve, speed, torch.cuda.max_memory_allocated(device) / 2**20)
    return Run(curve, speed, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10)


def train(way: str, text: list[int], settings: argparse.Namespace) -> Run:
    model = new_model(settings, settings.width, settings.layers)

    def loss_of(tokens: Tensor) -> Tensor:
        return WAYS[way](model(tokens[:, :-1]), model.embedding, tokens[:, 1:])

    return fit(model, loss_of, text, settings)


def in_new_process(function: Callable[..., Run], *arguments: object) -> Run:
    """Gives each run a peak of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def show(title: str, cells: list[str]) -> None:
    print(f"{title:<16}" + "".join(f"{cell:>22}" for cell in cells))


def check_gap(curves: Tensor) -> None:
    """Exits if a curve strays from the first, which is torch's."""
    gap = float((curves / curves[0] - 1).abs().max())
    print(f"The curves are at most {gap:.2%} apart.")
    if not gap <= LARGEST_GAP:
        sys.exit(f"That is more than {LARGEST_GAP:.0%}.")


def parse_arguments(description: str | None) -> tuple[argparse.Namespace, list[int]]:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--text", type=Path, help="a UTF-8 file; by default Python's help topics")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    # On a GPU, and on the CPU.
    sizes = {"steps": (200, 10), "batch": (32, 16), "context": (512, 128), "width": (512, 64)}
    sizes["layers"] = 6, 2
    for name, (on_gpu, on_cpu) in sizes.items():
        parser.add_argument(f"--{name}", type=int, help=f"{on_gpu} on a GPU, else {on_cpu}")
    settings = parser.parse_args()
    for name, defaults in sizes.items():
        if getattr(settings, name) is None:
            setattr(settings, name, defaults[settings.device == "cpu"])
        if getattr(settings, name) < 1:
            parser.error(f"--{name} must be positive")
    if settings.width % HEAD_WIDTH:
        parser.error(f"--width must be a multiple of {HEAD_WIDTH}")
    try:
        text = settings.text.read_text("utf-8") if settings.text else "\n".join(topics.values())
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"--text: {error}")
    tokens = tokenize(text)
    if len(tokens) <= settings.context:
        parser.error(f"--text has {len(tokens)} tokens, and --context needs {settings.context + 1}")
    return settings, tokens


def main() -> None:
    settings, text = parse_arguments(__doc__)
    has_fp8 = settings.device != "cpu" and torch.cuda.get_device_capability(settings.device) == (
        9,
        0,
    )
    runs = {}
    for way in WAYS:
        if way == "fp8_backward" and not has_fp8:
            continue
        print(f"Training with {way} on {len(text)} tokens of text", file=sys.stderr)
        runs[way] = in_new_process(train, way, text, settings)

    curves = torch.tensor([run.losses for run in runs.values()])
    show("loss at step", list(runs))
    for step in torch.linspace(0, curves.shape[1] - 1, 6).long().unique().tolist():
        show(str(step), [f"{loss:.4f}" for loss in curves[:, step]])
    show("tokens a second", [f"{run.tokens_per_second:,.0f}" for run in runs.values()])
    show("peak MiB", [f"{run.peak_mib:,.0f}" for run in runs.values()])
    check_gap(curves)


if __name__ == "__main__":
    main()
