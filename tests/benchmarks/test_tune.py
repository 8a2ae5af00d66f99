"""The search on scripted timings, and its real trials as far as they run without a card."""

import itertools
import math

import pytest
import torch

pytest.importorskip("triton")

from benchmarks.tile_search import search
from benchmarks.tune import CardTrials
from benchmarks.workloads import ready_workloads
from icot_kernels.attend import AttendTile
from icot_kernels.matvec import MatvecTile
from icot_kernels.tuned import Table, TunedTiles, read_table
from icot_perf.engines import triton_decoder
from icot_perf.engines.launches import list_launches
from icot_perf.models.layouts import open_checkpoint
from tests.kernels.planting import planted
from tests.kernels.test_machine_code import python

START = {"up": MatvecTile(4, 1, 256, 4), "attend": AttendTile(256, 16, 8)}
BEST = {"up": MatvecTile(8, 4, 256, 8, True, "evict_last"), "attend": AttendTile(64, 16, 4)}


class Scripted:
    """A step takes 100 µs, and 5 more for each doubling or switch between a tile and the best."""

    def __init__(self, pruned=lambda tile: False, wrong=lambda tile: False, lucky=lambda tile: False):
        self.pruned, self.wrong, self.lucky, self.timed = pruned, wrong, lucky, []

    def tiles(self, entries):
        return {key: tile._replace(**entries.get(key, {})) for key, tile in START.items()}

    def objection(self, entries):
        return "spills" if self.pruned(self.tiles(entries)["up"]) else None

    def step_us(self, entries):
        tiles = self.tiles(entries)
        first_time = tiles["up"] not in self.timed
        self.timed.append(tiles["up"])
        if first_time and self.lucky(tiles["up"]):
            return 1.0
        pairs = [pair for key in tiles for pair in zip(tiles[key], BEST[key], strict=True)]
        return 100 + 5 * sum(abs(math.log2(a / b)) if type(a) is int else a != b for a, b in pairs)

    def passes_parity(self, entries):
        return not self.wrong(self.tiles(entries)["up"])


def tune(trials, pdl=True, in_time=lambda: True):
    outcome = search(trials, {}, pdl, in_time, lambda line: None)
    return outcome, trials.tiles(outcome.entries)


def test_it_finds_the_best_tiles():
    outcome, tiles = tune(Scripted())
    assert (tiles, outcome.best_us, outcome.converged) == (BEST, 100, True)


def test_the_trigger_is_left_alone_without_pdl():
    assert tune(Scripted(), pdl=False)[1]["up"] == BEST["up"]._replace(late_trigger=False)


def test_a_pruned_candidate_is_never_timed():
    trials = Scripted(pruned=lambda tile: tile.stack > 2)
    assert tune(trials)[1]["up"] == BEST["up"]._replace(stack=2)
    assert max(tile.stack for tile in trials.timed) == 2


def test_a_faster_candidate_that_fails_parity_is_refused():
    assert tune(Scripted(wrong=lambda tile: tile.warps == 8))[1]["up"] == BEST["up"]._replace(warps=4)


def test_one_lucky_timing_does_not_win():
    assert tune(Scripted(lucky=lambda tile: tile.chunk == 512))[1] == BEST


def test_a_short_budget_visits_every_shape_and_keeps_what_it_found():
    ticks = itertools.count()
    outcome, tiles = tune(Scripted(), in_time=lambda: next(ticks) < 12)
    assert not outcome.converged
    assert all(tiles[key] != START[key] for key in START)
    assert outcome.best_us < outcome.first_us


def test_a_written_table_reaches_the_launches_and_the_record(tmp_path):
    key, path = "matvec 768>2304 16-bit layernorm", tmp_path / "tuned.json"
    Table({}).updated("H100", True, {key: MatvecTile(8, 1, 256, 8)._asdict()}).write(path)
    assert read_table(path).entries("H100", False) == read_table(path).entries("A100", True) == {}
    tiles = TunedTiles(read_table(path).entries("H100", True))
    qkv = list_launches(open_checkpoint("random:gpt2").network, torch.bfloat16, tiles, pdl=True).step[0]
    assert (qkv.grid, qkv.warps) == ((288,), 8)
    assert qkv.arguments["LATE_TRIGGER"]  # whatever the table says: attention depends on it
    assert [name for name, text in tiles.describe().items() if text.startswith("tuned")] == [key]


def test_real_trials_time_whole_steps_and_check_parity(device, tmp_path, monkeypatch):
    entrant = ready_workloads("random:tiny", "float32", [(2, 2)], 1)[0].rows[0]
    trials = CardTrials(entrant, torch.float32, device, pdl=False)
    entries = {key: {"rows": 128, "chunk": 64} for key in trials.tiles({}) if key.startswith("matvec")}
    monkeypatch.setattr("benchmarks.tune._CALLS", 1)
    assert math.isfinite(trials.step_us(entries))
    assert trials.passes_parity(entries)
    monkeypatch.setattr(triton_decoder, "matvec", planted(tmp_path, "matvec", "y += biases", "y -= biases").matvec)
    assert not trials.passes_parity(entries)


def test_compiling_prunes_what_would_spill():
    program = """
import torch
from benchmarks.tune import CardTrials
from benchmarks.workloads import ready_workloads
entrant = ready_workloads("random:gpt2", "bfloat16", [(2, 2)], 1)[0].rows[0]
trials = CardTrials(entrant, torch.bfloat16, torch.device("cpu"), pdl=True)
for tile in ({}, {"rows": 32, "warps": 1}, {"rows": 16, "warps": 16, "stack": 4}):
    print(trials.objection({"matvec 768>2304 16-bit layernorm": tile}))
"""
    result = python("-c", program)
    default, huge, crowding = result.stdout.splitlines()
    assert default == "None"
    assert "qkv spills" in huge
    assert "do not fit in an SM together" in crowding
