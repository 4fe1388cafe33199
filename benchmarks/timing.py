"""Timing and profiling helpers that several benchmarks use."""

import statistics
import time
from collections.abc import Callable
from operator import attrgetter

import torch

PROFILED_STEPS = 3


def measure_median_ms(function: Callable[[], object], min_seconds: float = 0.2) -> float:
    """Returns the median wall time of `function` in milliseconds, synchronizing after each call.

    The first call is a warmup, and the others repeat for `min_seconds`. A CPU call that takes over a second
    runs only once.
    """
    durations: list[float] = []
    while len(durations) < 2 or sum(durations[1:]) < min_seconds:
        start = time.perf_counter()
        function()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        durations.append(time.perf_counter() - start)
        if durations[0] > 1 and not torch.cuda.is_initialized():
            return 1e3 * durations[0]
    return 1e3 * statistics.median(durations[1:])


def print_profile(profiler: torch.profiler.profile, row_count: int = 45) -> None:
    """Prints kernels by device time, then operators by host time, averaged over `PROFILED_STEPS` steps."""
    events = profiler.key_averages()
    kernels = [event for event in events if event.device_type.name == "CUDA" and not event.is_user_annotation]
    operators = [event for event in events if event.device_type.name == "CPU"]
    for title, section_events, get_microseconds in (
        ("device", kernels, attrgetter("self_device_time_total")),
        ("host", operators, attrgetter("self_cpu_time_total")),
    ):
        total_ms = sum(map(get_microseconds, section_events)) / 1e3
        call_count = sum(event.count for event in section_events)
        print(f"{title}: {total_ms / PROFILED_STEPS:.1f} ms in {call_count // PROFILED_STEPS} calls")
        for event in sorted(section_events, key=get_microseconds, reverse=True)[:row_count]:
            name = event.key.replace("at::native::", "").replace("(anonymous namespace)::", "")
            step_ms = get_microseconds(event) / 1e3 / PROFILED_STEPS
            print(f"{step_ms:8.2f} {event.count // PROFILED_STEPS:5d}  {name[:130]}")
