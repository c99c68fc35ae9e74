"""Sweeps the class count and the row count on a GPU, in search of a shape where we are slow."""

import argparse
import gc
import json
import multiprocessing
import sys
from dataclasses import asdict
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from threading import Barrier, Lock

import torch

import softmax_xent
from benchmarks import contenders, report
from benchmarks.cases import Case, Suite
from benchmarks.measure import Result, measure
from softmax_xent import _C
from softmax_xent._self_check import hardware

DTYPES = ("bfloat16", "float16", "float32", "float64")
ELEMENTS = 2**26  # beyond L2 in every dtype
MOST_CLASSES = 2**20
CLASSES_OF_ROW_SWEEPS = (10, 1000, 128256)


def _plan_shape(classes: int, dtype: torch.dtype) -> list[str]:
    logits = torch.zeros(ELEMENTS // classes, classes, dtype=dtype, device="cuda")
    labels = torch.zeros(len(logits), dtype=torch.long, device="cuda")
    softmax_xent.loss_and_grad(logits, labels, out=logits)
    return [f for f in _C.last_plan().split() if f.startswith(("kernel=", "lanes=", "cluster="))]


def _edges(low: int, high: int, dtype: torch.dtype) -> list[int]:
    """The class counts on both sides of each change of plan that bisection finds."""
    if _plan_shape(low, dtype) == _plan_shape(high, dtype):
        return []
    if high == low + 1:
        return [low, high]
    middle = (low + high) // 2
    return _edges(low, middle, dtype) + _edges(middle, high, dtype)


def _class_counts(dtype: torch.dtype) -> list[int]:
    powers = [2**bit for bit in range(1, MOST_CLASSES.bit_length())]
    odd = [(low + high) // 2 | 1 for low, high in pairwise(powers)]
    edges = [edge for low, high in pairwise(powers) for edge in _edges(low, high, dtype)]
    return sorted({*powers, *odd, *edges})


def sweeps(dtype: torch.dtype) -> dict[str, dict[int, Case]]:
    """Each sweep's axis label → the value on that axis → its case."""
    shapes = {"classes": {count: (ELEMENTS // count, count) for count in _class_counts(dtype)}}
    for classes in CLASSES_OF_ROW_SWEEPS:
        rows = [4**power for power in range(16) if 4**power * classes <= 4 * ELEMENTS]
        shapes[f"rows of {classes} classes"] = {count: (count, classes) for count in rows}
    return {
        axis: {value: Case(str(value), shape, dtype) for value, shape in points.items()}
        for axis, points in shapes.items()
    }


def _free_memory() -> None:
    """The compiler leaves tensors in cycles, and each graph and stream keeps memory of its own."""
    gc.collect()
    torch.cuda.empty_cache()


def _measure_share(cases: list[Case], names: list[str], warm: Barrier, turn: Lock) -> list[Result]:
    """Compiles beside the other processes, and then has the GPU to itself."""
    try:
        for case in cases if "torch.compile" in names else []:
            inputs = case.make_inputs("cuda")
            (compiled,) = contenders.installed()["torch.compile"](case, inputs)
            contenders.training_step(compiled, case, inputs)()
            del inputs
            torch.cuda.empty_cache()
        _free_memory()
    finally:
        warm.wait()
    gc.freeze()  # or each collection would go through all that the compiler has made
    results = []
    with turn:
        for case in cases:
            results.append(measure(Suite("", "cuda", "graph", []), case, names))
            _free_memory()
    print(f"{len(results)} more shapes are timed", file=sys.stderr, flush=True)
    return results


def _measure_all(cases: list[Case], names: list[str], jobs: int) -> dict[Case, Result]:
    spawn = multiprocessing.get_context("spawn")
    shares = [cases[job::jobs] for job in range(jobs)]
    with spawn.Manager() as manager, spawn.Pool(jobs, maxtasksperchild=1) as pool:
        work = partial(_measure_share, names=names, warm=manager.Barrier(jobs), turn=manager.Lock())
        return dict(zip(chain(*shares), chain(*pool.map(work, shares, 1)), strict=True))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    peers = ["torch", "torch.compile"]
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    parser.add_argument("--jobs", type=int, default=4, help="processes that compile at once")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="a folder")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the sweep needs a GPU")
    if arguments.jobs < 1:
        parser.error(f"--jobs must be at least 1, not {arguments.jobs}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    arguments.out.mkdir(parents=True, exist_ok=True)
    cases = {name: sweeps(getattr(torch, name)) for name in arguments.dtypes}
    every = [case for axes in cases.values() for row in axes.values() for case in row.values()]
    measured = _measure_all(every, [contenders.OURS, *arguments.peers], arguments.jobs)
    results = {
        name: {
            axis: {value: measured[case] for value, case in row.items()}
            for axis, row in axes.items()
        }
        for name, axes in cases.items()
    }
    (arguments.out / "sweep.json").write_text(json.dumps(results, default=asdict))
    title = f"CUDA graph replays: {hardware('cuda')}, torch {torch.__version__}"
    report.sweep_chart(results, title, arguments.out / "sweep.png")
    lost = [r for r in measured.values() if min(r.ms.values()) < r.ms[contenders.OURS]]
    print(f"A peer was faster on {len(lost)} of {len(measured)} shapes.")
    if lost:
        print(report.table(lost))


if __name__ == "__main__":
    main()
