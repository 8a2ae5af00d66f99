"""These tests need the pretend card. tests/test_pretend_card.py runs them in processes that have it."""

import pytest
import torch

from tests.pretend_card import NAME

if not (torch.cuda.is_available() and torch.cuda.get_device_name() == NAME):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setattr("icot_perf.machine.cache.cache_folder", lambda: tmp_path)
    monkeypatch.setattr("icot_perf.checking.checks._this_process", {})


@pytest.fixture
def graphs(monkeypatch):
    """All that are captured from now on."""
    made, kind = [], torch.cuda.CUDAGraph
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: made.append(kind()) or made[-1])
    return made
