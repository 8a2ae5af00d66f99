"""What the host can say of its own state. At batch 1 it matters on a GPU too, since it launches the work."""

import time
from contextlib import suppress
from time import perf_counter_ns

import psutil

from icot_perf.records.conditions import HostState

__all__ = ["host_state"]

_REFUSALS = (OSError, NotImplementedError, AttributeError, ValueError)  # psutil leaves out what a platform lacks


def host_state(threads: int, with_siblings: bool = False) -> HostState:
    """`threads` is how many torch is using. `with_siblings`, the parent's other children are no other work."""
    values: dict[str, float] = {}
    unavailable: dict[str, str] = {}
    for name, query in (("load_1min", _load_1min), ("cpu_frequency_mhz", _frequency_mhz)):
        try:
            values[name] = query()
        except _REFUSALS as error:
            unavailable[name] = str(error)
    load, frequency = values.get("load_1min"), values.get("cpu_frequency_mhz")
    return HostState(load, frequency, threads, _yardstick_ns(), unavailable, *_other_work(with_siblings))


def _other_work(with_siblings: bool) -> tuple[int | None, float | None]:
    """The load average would count this process too, and lags by a minute."""
    with suppress(psutil.Error, IndexError, *_REFUSALS):
        process, times = psutil.Process(), psutil.cpu_times(percpu=True)
        cores = [times[core] for core in process.cpu_affinity() or ()]
        # A guest's time is in `user` as well. `steal` is what a virtual machine's neighbours took.
        busy_s = sum(getattr(core, kind, 0) for core in cores for kind in ("user", "nice", "system", "steal"))
        siblings = set(psutil.Process(process.ppid()).children() if with_siblings else ()) - {process}
        return len(cores), busy_s - time.process_time() - sum(sum(one.cpu_times()[:2]) for one in siblings)
    return None, None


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
