"""Times the training steps of whole models and TRL's trainers, with our loss and without."""

import argparse
import gc
import statistics
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from benchmarks import report, timing
from benchmarks.hf_cases import CASES, Way
from softmax_xent._self_check import hardware

TURNS = 3
NEED_TRL = "sft", "dpo"


def measure(model: Any, ways: dict[str, Way]) -> list[list[str]]:
    """Returns each way's name, loss, time and peak memory."""
    # The weights stay as they are, so that every way works on the same numbers.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=True)

    def step(way: Way) -> Any:
        loss = way.loss()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    times: dict[str, list[float]] = {name: [] for name in ways}
    rows = {}
    for name, way in list(ways.items()) * TURNS:
        way.prepare()
        torch.cuda.reset_peak_memory_stats()
        times[name].append(timing.by_events_under_load(partial(step, way)))
        figures = statistics.median(times[name]), torch.cuda.max_memory_allocated() / 2**20
        torch.manual_seed(0)  # for the dropout
        rows[name] = [name, f"{step(way):.4f}", f"{figures[0]:.1f}", f"{figures[1]:.0f}"]
    return list(rows.values())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hf", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--batch", type=int, help="sequences; by default each case has its own")
    parser.add_argument("--length", type=int)
    settings = parser.parse_args()
    if not torch.cuda.is_available() or find_spec("transformers") is None:
        parser.error("it needs a GPU and transformers")
    print(f"{hardware('cuda')}, torch {torch.__version__}")
    for name in settings.cases:
        if name in NEED_TRL and find_spec("trl") is None:
            print(f"\n{name} needs TRL, which is not installed")
            continue
        build, (batch, length) = CASES[name]
        shape = settings.batch or batch, settings.length or length
        torch.manual_seed(0)
        rows = measure(*build(shape, "cuda"))
        gc.collect()  # a trainer lies in reference cycles, and would count in the next case's peak
        print(f"\n{name}, {shape[0]}×{shape[1]} tokens\n")
        print(report.markdown([["way", "loss", "ms a step", "peak MiB"], *rows]), flush=True)


if __name__ == "__main__":
    main()
