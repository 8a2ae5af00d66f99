"""What the host can say of its own state. At batch 1 it matters on a GPU too, since it launches the work."""

from time import perf_counter_ns

import psutil

from icot_perf.records.conditions import HostState

__all__ = ["host_state"]

_REFUSALS = (OSError, NotImplementedError, AttributeError, ValueError)  # psutil leaves out what a platform lacks


def host_state(threads: int) -> HostState:
    """`threads` is how many torch is using."""
    values: dict[str, float] = {}
    unavailable: dict[str, str] = {}
    for name, query in (("load_1min", _load_1min), ("cpu_frequency_mhz", _frequency_mhz)):
        try:
            values[name] = query()
        except _REFUSALS as error:
            unavailable[name] = str(error)
    return HostState(values.get("load_1min"), values.get("cpu_frequency_mhz"), threads, _yardstick_ns(), unavailable)


def _yardstick_ns() -> int:
    """A virtual machine's neighbours can halve its speed, and show in neither its load nor its frequency."""
    start = perf_counter_ns()
    for number in range(5000):  # runs are compared by this, so it must never change
        sorted({"a": number, "b": str(number)})
    return perf_counter_ns() - start


def _load_1min() -> float:
    return psutil.getloadavg()[0]


def _frequency_mhz() -> float:
    """The mean over all cores."""
    frequency = psutil.cpu_freq()
    if not frequency or not frequency.current:
        raise NotImplementedError("the host reports no CPU frequency")
    return frequency.current
