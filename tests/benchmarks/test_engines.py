import json
from pathlib import Path

import pytest

from benchmarks import engines
from icot_perf.measuring.clock import Call
from tests import tiny
from tests.kernels.test_machine_code import python


def test_peers_give_the_engines_tokens_and_one_left_out_is_named(tmp_path):
    pytest.importorskip("ctranslate2")
    model, path = tiny.save(tiny.model(), tmp_path / "gpt2"), tmp_path / "figures.json"
    options = "--device cpu --dtype float32 --workload 5:6 --examples 2 --contender generate ctranslate2 triton"
    result = python("benchmarks/engines.py", "--model", model, "--json", path, *options.split())
    assert result.returncode == 0, result.stdout + result.stderr
    figures = json.loads(path.read_text())
    assert [(row["contender"], row["tokens"]) for row in figures["rows"]] == [
        ("generate", "same"),
        ("ctranslate2", "same"),
    ]
    assert "triton: it needs a CUDA device" in result.stdout


def test_figures_follow_from_the_calls():
    calls = [[Call([0] * 5, whole), Call([0], 2_000_000)] for whole in (9_000_000, 10_000_000, 90_000_000)]
    generate = [[Call([0] * 5, 30_000_000)]]
    expected = {"examples_per_s": 100, "us_per_token": 2000, "prefill_ms": 2, "share_of_limit": 0.5, "over_generate": 3}
    assert engines._figures(calls, generate, token_floor_ns=1_000_000) == expected


def test_a_contender_with_other_tokens_is_wrong(tmp_path):
    module = tiny.model()
    options = engines.model_parser(None).parse_args(
        ["--model", str(tiny.save(module, tmp_path)), "--device", "cpu", "--dtype", "float32"]
    )
    entrant = engines.ready_workloads(options.model, "float32", [(5, 3)], 1)[0].entrants[0]
    right = tiny.greedy(module, entrant.requests[0].prompt_ids, 3)
    outputs = {"generate": right, "same": right, "other": [*right[:2], right[2] ^ 1], "short": right[:2]}
    calls = {name: [[Call(tokens, 1), None]] for name, tokens in outputs.items()}
    assert [engines._token_verdict(entrant, calls, name, options) for name in calls] == [
        "same",
        "same",
        "WRONG",
        "WRONG: length",
    ]


def test_no_script_lets_kernels_py_shadow_the_package_that_transformers_imports():
    for script in Path(engines.__file__).parent.glob("*.py"):
        source = script.read_text(encoding="utf-8")
        if f"python benchmarks/{script.name}" in source:
            assert "sys.path[0] = " in source, script.name
