"""Where the time of one training step goes, by torch's profiler."""

from collections.abc import Callable

import torch
from torch.autograd import DeviceType
from torch.profiler import profile

#: The number of operations that are listed.
LISTED = 16


def top_costs(step: Callable[[], object]) -> list[list[str]]:
    """Run a step, and list the operations that take the device longest, each with its milliseconds and its share."""
    with profile() as profiler:
        step()

    own_time = "self_device_time_total" if torch.cuda.is_available() else "self_cpu_time_total"
    # A kernel's time is listed twice: under its own name, and under the operation on the CPU that launched it.
    operations = [event for event in profiler.key_averages() if event.device_type == DeviceType.CPU]
    milliseconds = {event.key: getattr(event, own_time) / 1000 for event in operations}
    total = sum(milliseconds.values())
    longest = sorted(milliseconds.items(), key=lambda item: item[1], reverse=True)[:LISTED]
    return [[name, f"{time:,.1f}", f"{time / total:.1%}"] for name, time in [*longest, ("all", total)]]
