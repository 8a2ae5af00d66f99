"""A run that a release left unfinished goes on."""

import json

import transformers

from tests.released.pinning import FORMAT1, FORMAT2, WRITTEN_IN, losses, only, printed, python_m, released

COMMAND = [
    *("--model", "four-methods/icot-si", "--baseline", "four-methods/base", "--base", "four-methods/base"),
    *("--task", "four-methods/problems.txt", "--max-new-tokens", 24, "--rounds", 4),
    *("--engine", "hf", "--device", "cpu", "--threads", 1, "--json"),
]
SHORTEST = ["--model", "random:tiny", "--task", "synthetic:1:1", "--engine=hf", "--device=cpu", "--threads=1", "--json"]


def read_lines(path, count=None):
    return [json.loads(line) for line in path.read_bytes().splitlines()[:count]]


def move_to_this_machine(folder, command, home, capsys):
    """Give the run that this command began the paths, device and libraries of this machine, and return its run.json."""
    stored = json.loads((folder / "run.json").read_text(encoding="utf-8").replace(WRITTEN_IN, str(home)))
    # The weights' hash covers the config as transformers spells it, which differs between its versions.
    other_hashes = stored["environment"]["versions"]["transformers"] != transformers.__version__
    printed(capsys, "profile", *(command if other_hashes else SHORTEST), "--limit", 1, "--out", "fresh")
    here = json.loads((home / "fresh/run.json").read_text(encoding="utf-8"))
    if other_hashes:
        for old_turn, new_turn in zip(stored["turns"], here["turns"], strict=True):
            for old, new in zip(old_turn["contenders"], new_turn["contenders"], strict=True):
                old["weights_sha256"] = new["weights_sha256"]
    for key in ("device_name", "threads", "versions", "numeric_flags"):
        stored["environment"][key] = here["environment"][key]
    (folder / "run.json").write_text(json.dumps(stored), encoding="utf-8")
    return stored


@only(FORMAT1)
def test_an_interrupted_run_keeps_its_rounds_and_counts_each_example_once(home, models, capsys):
    folder = home / "runs/interrupted"
    stored = move_to_this_machine(folder, COMMAND, home, capsys)
    old_samples = read_lines(folder / "samples.jsonl", stored["sample_lines"])
    old_readings = read_lines(folder / "gpu.jsonl", stored["reading_lines"])
    assert old_samples and not (folder / "samples.jsonl").read_bytes().endswith(b"\n")

    resumed = printed(capsys, "profile", *COMMAND, "--out", folder)

    samples = read_lines(folder / "samples.jsonl")
    assert losses(old_samples, samples[: len(old_samples)]) == []
    assert losses(old_readings, read_lines(folder / "gpu.jsonl", len(old_readings))) == []
    oracle = json.loads((models / "expected.json").read_text())["icot-si"]["examples"]
    assert sorted((sample["label"], sample["example"]) for sample in samples) == [
        (label, example) for label in ("baseline", "model") for example in range(len(oracle))
    ]
    tokens = {sample["example"]: sample["token_ids"] for sample in samples if sample["label"] == "model"}
    assert tokens == {index: example["token_ids"] for index, example in enumerate(oracle)}
    assert resumed["finished"]
    assert [(row["n"], row["rounds"]) for row in resumed["rows"]] == [(len(oracle), 4)] * 2
    assert losses(resumed, printed(capsys, "report", folder, "--json")) == []


@only(FORMAT2)
def test_an_interrupted_study_ends_as_the_uninterrupted_one_did(release, home, models, capsys):
    folder, command = home / "runs/interrupted", ["study.toml", "--json"]
    stored = move_to_this_machine(folder, command, home, capsys)
    old_samples = read_lines(folder / "samples.jsonl", stored["sample_lines"])
    assert 0 < len(old_samples) < len(read_lines(folder / "samples.jsonl"))
    refused = python_m(capsys, "icot_perf.profile", *command, "--set", "top_k=3", "--out", folder)
    assert refused.code == 2 and "top_k" in refused.err

    resumed = printed(capsys, "profile", *command, "--out", folder)

    samples = read_lines(folder / "samples.jsonl")
    assert losses(old_samples, samples[: len(old_samples)]) == []
    samples.sort(key=lambda sample: (sample["turn"], sample["label"], sample["example"]))
    assert losses(released(release, "study-calls"), samples) == []
    assert losses(released(release, "study-untimed"), resumed) == []
    assert losses(resumed, printed(capsys, "report", folder, "--json")) == []
