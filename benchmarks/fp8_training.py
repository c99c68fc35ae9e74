"""Trains pairs of small GPTs with and without `fp8_backward`, and compares their validation losses.

The two runs of a pair share their seed, and so their first weights and their batches.
"""

import argparse
import math
import random
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import softmax_xent
from benchmarks import accuracy, report
from examples.gpt import GPT, tokenize
from softmax_xent._linear import gemm_hopper
from softmax_xent._self_check import hardware

BATCH, CONTEXT, VALIDATION_BATCHES = 64, 256, 16
LEARNING_RATE, WARM_UP_STEPS, CHECKS = 1e-3, 100, 10
RESAMPLES = 100_000


def torchs_sources() -> str:
    """Real text that every machine has: torch's Python files, in a fixed random order."""
    files = sorted(Path(torch.__file__).parent.rglob("*.py"))
    random.Random(0).shuffle(files)
    return "\n".join(file.read_text("utf-8", "replace") for file in files)


def load_windows(text: Path | None, cache: Path) -> Tensor:
    """Returns rows of tokens that do not overlap, each one longer than the context."""
    if text is not None or not cache.exists():
        tokens = torch.tensor(tokenize(text.read_text("utf-8") if text else torchs_sources()))
        windows = tokens.unfold(0, CONTEXT + 1, CONTEXT + 1).contiguous()
        if text is not None:
            return windows
        torch.save(windows, cache)
    loaded: Tensor = torch.load(cache)
    return loaded


def layer_of(model: GPT, batch: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return model(batch[:, :-1]).flatten(0, 1), model.embedding, batch[:, 1:].flatten()


def validate(model: GPT, held_out: Tensor) -> float:
    with torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
        layers = (layer_of(model, batch) for batch in held_out.split(BATCH))
        log_probs = [softmax_xent.linear_log_probs(*layer) for layer in layers]
    return -float(torch.cat(log_probs).mean())


def captured(step: Callable[[], None]) -> Callable[[], None]:
    """A small model's step would otherwise wait for the host. It runs `step` once first."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


def train(
    windows: Tensor, seed: int, fp8_backward: bool, settings: argparse.Namespace
) -> tuple[GPT, list[float]]:
    """Returns the model, and its validation loss after each tenth of the steps."""
    torch.manual_seed(seed)
    with torch.device("cuda"):
        model, rate = GPT(settings.width, settings.layers, CONTEXT), torch.zeros(())
    held_out, rows = windows.tensor_split([VALIDATION_BATCHES * BATCH])
    optimizer = torch.optim.AdamW(
        model.parameters(), rate, (0.9, 0.95), fused=True, capturable=True
    )
    epochs = math.ceil(settings.steps * BATCH / len(rows))
    order = torch.cat([torch.randperm(len(rows), device="cuda") for _ in range(epochs)])
    batch = rows[order[:BATCH]]
    loss_of = partial(
        softmax_xent.linear_cross_entropy, skip_ignored=False, fp8_backward=fp8_backward
    )

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            loss = loss_of(*layer_of(model, batch))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    replay, curve = captured(step), []
    for done in range(1, settings.steps + 1):
        decay = (1 + math.cos(math.pi * (done - 1) / settings.steps)) / 2
        rate.fill_(LEARNING_RATE * min(done / WARM_UP_STEPS, decay))
        batch.copy_(rows[order[(done - 1) * BATCH : done * BATCH]])
        replay()
        if done % (settings.steps // CHECKS) == 0:
            curve.append(validate(model, held_out))
    return model, curve


def confidence_interval(differences: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the 95% interval of the mean over the first axis, by Student's t."""
    count = len(differences)
    torch.manual_seed(0)
    factor = torch.distributions.StudentT(count - 1).sample((RESAMPLES,)).abs().quantile(0.95)
    margin = factor * differences.std(0) / count**0.5
    return differences.mean(0) - margin, differences.mean(0) + margin


def chart(curves: Tensor, steps: int, title: str, path: Path) -> None:
    """`curves` is seeds × (usual, FP8) × checks."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    losses, gaps = figure.subplots(1, 2)
    at, differences = torch.arange(1, CHECKS + 1) * (steps // CHECKS), curves[:, 1] - curves[:, 0]
    losses.plot(at, curves[:, 0].mean(0), label="usual path")
    losses.plot(at, curves[:, 1].mean(0), "--", label="fp8_backward")
    losses.set(xlabel="step", ylabel="mean validation loss, nats")
    gaps.plot(at, differences.T, color="gray", linewidth=0.5)
    gaps.plot(at, differences.mean(0), label="mean")
    gaps.fill_between(at, *confidence_interval(differences), alpha=0.3, label="95% interval")
    gaps.axhline(0, color="black", linewidth=0.6)
    gaps.set(xlabel="step", ylabel="FP8 less usual, for each seed")
    for axes in losses, gaps:
        axes.legend(frameon=False)
    figure.suptitle(title)
    figure.savefig(path, dpi=100)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fp8_training", description=__doc__)
    parser.add_argument("--text", type=Path, help="a UTF-8 file; by default torch's Python sources")
    for name, default in {"seeds": 8, "steps": 1000, "width": 256, "layers": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default {default}")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="a folder")
    settings = parser.parse_args()
    if settings.seeds < 2 or settings.steps < 1 or settings.steps % CHECKS:
        parser.error(f"it needs at least 2 --seeds, and a multiple of {CHECKS} --steps")
    if not torch.cuda.is_available() or not gemm_hopper.runs_on(torch.device("cuda", 0)):
        parser.error("it needs an H100 or H200, and a build for them")
    return settings


def main() -> None:
    settings = parse_arguments()
    settings.out.mkdir(parents=True, exist_ok=True)
    windows = load_windows(settings.text, settings.out / "tokens.pt").cuda()
    if len(windows) < 2 * VALIDATION_BATCHES * BATCH:
        raise SystemExit(f"--text needs {2 * VALIDATION_BATCHES * BATCH * (CONTEXT + 1)} tokens")
    pairs = []
    for seed in range(settings.seeds):
        (_, usual), (model, with_fp8) = (train(windows, seed, on, settings) for on in (False, True))
        print(f"seed {seed}: {usual[-1]:.4f} usual, {with_fp8[-1]:.4f} with FP8", flush=True)
        pairs.append([usual, with_fp8])

    curves, title = torch.tensor(pairs), f"{settings.seeds} pairs of runs: {hardware('cuda')}"
    differences = curves[:, 1, -1] - curves[:, 0, -1]
    low, high = confidence_interval(differences)
    print(f"\n{title}, on {windows.numel():,} tokens")
    print(f"The usual path ends at {curves[:, 0, -1].mean():.4f} nats")
    print(f"FP8 less usual: {differences.mean():+.4f} nats, 95% interval {low:+.4f} to {high:+.4f}")
    chart(curves, settings.steps, title, settings.out / "fp8_training.png")
    with torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
        hidden, head, labels = layer_of(model, windows[:BATCH])
    print(f"\nErrors on the last model's states, for {len(labels)} held-out tokens:\n")
    print(report.markdown(accuracy.errors_of(hidden.bfloat16(), head.bfloat16(), labels)))


if __name__ == "__main__":
    main()
