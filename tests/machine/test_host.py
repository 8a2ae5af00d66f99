import os
import sys
from pathlib import Path

import psutil
import pytest

from icot_perf.machine.host import host_state

on_procfs = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def test_load_and_threads():
    before, state, after = os.getloadavg()[0], host_state(3), os.getloadavg()[0]
    assert state.load_1min in (before, after)
    assert state.threads == 3
    assert state.yardstick_ns > 0


@on_procfs
@pytest.mark.skipif(Path("/sys/devices/system/cpu/cpu0/cpufreq").exists(), reason="psutil would read /sys instead")
@pytest.mark.parametrize(
    ("cpuinfo", "mhz"),
    [("cpu MHz\t: 2000.0\ncpu MHz\t: 3000.0\n", 2500.0), ("cpu MHz\t: 0.0\n", None), ("BogoMIPS\t: 50\n", None)],
)
def test_frequency_is_the_mean_of_the_cores_or_null_with_a_reason(tmp_path, monkeypatch, cpuinfo, mhz):
    (tmp_path / "cpuinfo").write_text(cpuinfo)
    monkeypatch.setattr(psutil, "PROCFS_PATH", str(tmp_path))
    state = host_state(1)
    assert state.cpu_frequency_mhz == mhz
    assert state.unavailable == ({} if mhz else {"cpu_frequency_mhz": "the host reports no CPU frequency"})


@on_procfs
def test_a_host_that_hides_its_processors_still_gives_its_load(tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "PROCFS_PATH", str(tmp_path))
    state = host_state(1)
    assert state.cpu_frequency_mhz is None
    assert "No such file" in state.unavailable["cpu_frequency_mhz"]
    assert state.load_1min is not None
