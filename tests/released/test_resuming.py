"""A run that the release left unfinished goes on."""

import json

from tests.released.pinning import WRITTEN_IN, losses, printed

COMMAND = [
    *("--model", "four-methods/icot-si", "--baseline", "four-methods/base", "--base", "four-methods/base"),
    *("--task", "four-methods/problems.txt", "--max-new-tokens", 24, "--rounds", 4),
    *("--engine", "hf", "--device", "cpu", "--threads", 1, "--json"),
]


def read_lines(path, count=None):
    return [json.loads(line) for line in path.read_bytes().splitlines()[:count]]


def move_to_this_machine(folder, fresh, home):
    """Give the stored run this machine's paths, device and libraries, and return its run.json."""
    stored = json.loads((folder / "run.json").read_text(encoding="utf-8").replace(WRITTEN_IN, str(home)))
    here = json.loads((fresh / "run.json").read_text(encoding="utf-8"))
    # The weights' hash covers the config as transformers spells it, which differs between its versions.
    if stored["environment"]["versions"]["transformers"] != here["environment"]["versions"]["transformers"]:
        for old, new in zip(stored["turns"][0]["contenders"], here["turns"][0]["contenders"], strict=True):
            old["weights_sha256"] = new["weights_sha256"]
    for key in ("device_name", "threads", "versions", "numeric_flags"):
        stored["environment"][key] = here["environment"][key]
    (folder / "run.json").write_text(json.dumps(stored), encoding="utf-8")
    return stored


def test_an_interrupted_run_keeps_its_rounds_and_counts_each_example_once(home, models, capsys):
    folder = home / "runs/interrupted"
    printed(capsys, "profile", *COMMAND, "--limit", 1, "--out", "fresh")
    stored = move_to_this_machine(folder, home / "fresh", home)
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
