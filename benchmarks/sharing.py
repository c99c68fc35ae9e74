"""Times a step while another kernel holds some SMs, as a collective does in training."""

import statistics
import time
from functools import cache
from typing import Any

import torch

from benchmarks import timing
from benchmarks.contenders import Step

# Beside a block with this much shared memory, an SM has no room for a block of a large GEMM.
_SOURCE = """
extern "C" __global__ void hold(int microseconds) {
  __shared__ volatile char memory[48 << 10];
  memory[threadIdx.x] = 0;
  unsigned long long start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  do {
    __nanosleep(10000);
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  } while (now - start < 1000ull * microseconds + memory[threadIdx.x]);
}
"""
_THREADS = 1024
# The kernel lasts this many times as long as the step takes alone.
_MARGIN = 4


@cache
def _kernel() -> Any:
    return torch.cuda._compile_kernel(_SOURCE, "hold")


def by_events_beside_a_kernel(step: Step, held_sms: int, repeats: int = 10) -> float:
    """The GPU rests as long after each step whether or not SMs are held, so that its clock is
    comparable."""
    hold_ms, other, times = _MARGIN * timing.by_events(step), torch.cuda.Stream(), []
    for _ in range(repeats):
        start, end, released = (torch.cuda.Event(enable_timing=True) for _ in range(3))
        resume = time.perf_counter() + hold_ms / 1e3
        with torch.cuda.stream(other):
            if held_sms:
                _kernel()((held_sms, 1, 1), (_THREADS, 1, 1), [int(1e3 * hold_ms)])
            released.record()
        # The other kernel starts first, and the host gets ahead of the GPU.
        torch.cuda._sleep(int(0.001 * timing.CYCLES_PER_SECOND))
        start.record()
        step()
        end.record()
        torch.cuda.synchronize()
        time.sleep(max(resume - time.perf_counter(), 0))
        if held_sms and end.elapsed_time(released) < 0:
            raise RuntimeError("the step outlasted the kernel that was to hold its SMs")
        times.append(start.elapsed_time(end))
    return float(statistics.median(times))
