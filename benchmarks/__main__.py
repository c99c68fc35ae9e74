"""Checks and times softmax_xent beside a copy, torch, torch.compile and any installed peer."""

import argparse
import json
import sys
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks import contenders, family, linear, linear_contenders, post_training, report, top_k
from benchmarks.cases import (
    SUITES,
    DivergenceCase,
    FunctionCase,
    LinearCase,
    LogProbsCase,
    TopKCase,
)
from benchmarks.measure import measure
from softmax_xent._self_check import hardware


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    peers = [
        name
        for name in contenders.installed() | linear_contenders.installed()
        if not name.startswith(contenders.OURS)
    ]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    suites = [name for name, suite in SUITES.items() if suite.device == device]
    cases = sorted({case.name for suite in SUITES.values() for case in suite.cases})
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=suites)
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases, metavar="CASE")
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="a folder")
    arguments = parser.parse_args()
    if device == "cpu" and any(SUITES[name].device == "cuda" for name in arguments.suites):
        parser.error("--suites: only those that start with cpu can run without a GPU")
    if find_spec("matplotlib") is None:
        parser.error("the chart needs matplotlib: pip install matplotlib")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    arguments.out.mkdir(parents=True, exist_ok=True)
    text, data = "", {}
    for name in arguments.suites:
        suite = SUITES[name]
        results = []
        for case in suite.cases:
            if case.name in arguments.cases:
                print(f"{name}: {case.name}", file=sys.stderr, flush=True)
                names = [contenders.OURS, *arguments.peers]
                if isinstance(case, LinearCase):
                    results.append(linear.measure(suite, case, names))
                elif isinstance(case, TopKCase):
                    results.append(top_k.measure(suite, case, names))
                elif isinstance(case, FunctionCase):
                    results.append(family.measure(suite, case, names))
                elif isinstance(case, (LogProbsCase, DivergenceCase)):
                    results.append(post_training.measure(suite, case, names))
                else:
                    results.append(measure(suite, case, names))
        if not results:
            continue
        title = f"{suite.title}: {hardware(suite.device)}, torch {torch.__version__}"
        section = f"## {title}\n\nMilliseconds.\n\n{report.table(results)}\n"
        print(section, flush=True)
        if suite.clock == "events":
            section += f"Peak MiB beyond the inputs.\n\n{report.memory_table(results)}\n"
        text += section
        data[name] = {"title": title, "results": [asdict(result) for result in results]}
        (arguments.out / "results.md").write_text(text, encoding="utf-8")
        (arguments.out / "results.json").write_text(json.dumps(data, indent=1))
        report.chart(results, title, arguments.out / f"{name}.png")


if __name__ == "__main__":
    main()
