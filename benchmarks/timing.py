"""Clocks. Each warms a step up, and returns its median time in milliseconds."""

import gc
import statistics
import time
from collections.abc import Callable

import torch

from benchmarks.contenders import Step

WARM_UP_STEPS = 4
CYCLES_PER_SECOND = 2e9  # no fewer than a GPU has
SECONDS_OF_EVENTS = 0.15  # slow steps are repeated less often


def by_events(step: Step, repeats: int = 20) -> float:
    for _ in range(WARM_UP_STEPS - 1):
        step()
    torch.cuda.synchronize()
    start = time.perf_counter()
    step()
    host_seconds = time.perf_counter() - start
    torch.cuda.synchronize()
    repeats = min(repeats, max(5, int(SECONDS_OF_EVENTS / (time.perf_counter() - start))))
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    # The host gets ahead of the GPU, as it does in training, so that no launch is waited for.
    torch.cuda._sleep(int((0.002 + repeats * host_seconds) * CYCLES_PER_SECOND))
    events[0].record()
    for event in events[1:]:
        step()
        event.record()
    torch.cuda.synchronize()
    return float(statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])))


def by_events_under_load(step: Step, seconds: float = 0.5) -> float:
    """GEMMs reach a GPU's power limit. Its clock then follows the last half second's work, so a
    step would seem quicker after a frugal one, or after a pause."""
    deadline, steps = time.perf_counter() + seconds, 0
    while time.perf_counter() < deadline:
        step()
        step()
        torch.cuda.synchronize()
        steps += 2
    repeats = max(3, int(steps * SECONDS_OF_EVENTS / seconds))
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for event in events:
        step()
        event.record()
    torch.cuda.synchronize()
    return float(statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])))


def by_wall_clock(step: Step, seconds: float = 0.1) -> float:
    """The mean time of steps run back to back, which is the host's or the GPU's, if longer."""
    for _ in range(WARM_UP_STEPS):
        step()
    torch.cuda.synchronize()
    start, steps = time.perf_counter(), 0
    while time.perf_counter() < start + seconds:
        for _ in range(10):
            step()
        torch.cuda.synchronize()
        steps += 10
    return 1e3 * (time.perf_counter() - start) / steps


def by_graph(step: Step, repeats: int = 50) -> float:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(WARM_UP_STEPS):
            step()
        # torch.cuda.graph would also collect garbage and empty the allocator's cache.
        graph.capture_begin()
        try:
            step()
        finally:
            graph.capture_end()
        return by_events(graph.replay, repeats)


def by_host(step: Step) -> float:
    return by_host_in_turns([step], turns=3)[0]


def by_host_in_turns(steps: list[Step], turns: int = 10, seconds: float = 0.1) -> list[float]:
    """A host's speed drifts, so steps that are to be compared take turns."""
    times: list[list[float]] = [[] for _ in steps]
    for step in steps * WARM_UP_STEPS:
        step()
    for step, own in list(zip(steps, times, strict=True)) * turns:
        step()  # takes the caches back
        now = time.perf_counter()
        deadline = now + seconds
        while now < deadline:
            step()
            start, now = now, time.perf_counter()
            own.append(now - start)
    return [1e3 * statistics.median(own) for own in times]


def extra_memory(step: Step) -> int:
    """The most bytes that a step holds on the GPU beyond its inputs."""
    gc.disable()  # earlier cases' tensors, if freed meanwhile, would hide some of the step's
    try:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        step()
    finally:
        gc.enable()
    return int(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before)


CLOCKS: dict[str, Callable[[Step], float]] = {
    "events": by_events,
    "graph": by_graph,
    "host": by_host,
}
