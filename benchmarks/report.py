"""Results as a Markdown table and as a chart."""

from pathlib import Path

from benchmarks.contenders import OURS
from benchmarks.measure import Result


def _names(results: list[Result]) -> list[str]:
    return list(dict.fromkeys(name for r in results for name in (*r.ms, *r.failures)))


def _milliseconds(value: float) -> str:
    return f"{value:.{4 if value < 0.1 else 3 if value < 10 else 1}f}"


def table(results: list[Result]) -> str:
    names, floor = _names(results), results[0].floor
    rows = [["case", "shape", floor, *names, f"× {floor}", "× faster than the best peer"]]
    for result in results:
        cells = [
            _milliseconds(result.ms[name]) if name in result.ms
            else "failed" if name in result.failures else "–"
            for name in names
        ]  # fmt: skip
        ours = result.ms[OURS]
        peers = [ms for name, ms in result.ms.items() if not name.startswith(OURS)]
        ratios = [f"{ours / result.floor_ms:.2f}", f"{min(peers) / ours:.2f}" if peers else "–"]
        rows.append([result.case, result.shape, _milliseconds(result.floor_ms), *cells, *ratios])
    return markdown(rows)


def memory_table(results: list[Result]) -> str:
    names = _names(results)
    rows = [["case", *names]]
    for result in results:
        used = result.extra_bytes
        rows.append([result.case, *(f"{used[n] / 2**20:.1f}" if n in used else "–" for n in names)])
    return markdown(rows)


def markdown(rows: list[list[str]]) -> str:
    lines = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def chart(results: list[Result], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    names = _names(results)
    figure = Figure(figsize=(10, 4), layout="constrained")
    axes = figure.subplots()
    width = 0.85 / len(names)
    for offset, name in enumerate(names):
        timed = [(index, r) for index, r in enumerate(results) if name in r.ms]
        positions = [index + (offset - (len(names) - 1) / 2) * width for index, _ in timed]
        bars = axes.bar(positions, [r.ms[name] / r.floor_ms for _, r in timed], width, label=name)
        axes.bar_label(bars, fmt="%.2f" if name == OURS else "%.1f", fontsize=6.5)
    axes.axhline(1, color="black", linewidth=0.6, linestyle="--")
    axes.set_xticks(range(len(results)), [r.case for r in results], rotation=15)
    axes.set(title=title, ylabel=f"time ÷ {results[0].floor}")
    figure.legend(loc="outside lower center", ncols=len(names), frameon=False)
    figure.savefig(path, dpi=110)


def sweep_chart(results: dict[str, dict[str, dict[int, Result]]], title: str, path: Path) -> None:
    """A line of panels for each dtype, and a panel for each sweep."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 0.8 + 2.4 * len(results)), layout="constrained")
    panels = max(map(len, results.values()))
    grid = figure.subplots(
        len(results), panels, squeeze=False, width_ratios=[2] + [1] * (panels - 1)
    )
    for line, (dtype, sweeps) in zip(grid, results.items(), strict=True):
        line[0].set_ylabel(f"{dtype}, ms")
        for axes, (axis, points) in zip(line, sweeps.items(), strict=True):
            for name in _names(list(points.values())):
                timed = {value: r.ms[name] for value, r in points.items() if name in r.ms}
                axes.loglog(list(timed), list(timed.values()), ".-", ms=3, lw=1, label=name)
            copies = [r.floor_ms for r in points.values()]
            axes.loglog(list(points), copies, "k--", lw=0.6, label="copy")
            axes.set_xlabel(axis)
    handles, labels = grid[0][0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False)
    figure.suptitle(title)
    figure.savefig(path, dpi=90)
