"""Run folders of every format give the figures that their release gave."""

import pytest

from tests.released.pinning import FORMAT1, FORMAT2, cases, contents, losses, only, printed, python_m, released

FOLDERS = {
    FORMAT1: [
        "finished",
        "traced-compiled",
        "traced-hf",
        "interrupted",
        "turns",
        "baseline-fails-once",
        "nvml",
        "processes",
        "processes-regressed",
        "slurm",
    ],
    FORMAT2: ["seeds", "adaptive", "adaptive-hot", "own-loop", "in-memory", "interrupted", "live/new"],
}
# The release's `score` gives the baseline of this one no accuracy, though its second turn is sound.
SCORED = {release: [name for name in FOLDERS[release] if name != "baseline-fails-once"] for release in FOLDERS}
COMPARISONS = {  # the old side, the new side and the exit status
    FORMAT1: {
        "regressed": ("processes", "processes-regressed", 1),
        "improved": ("processes-regressed", "processes", 0),
        "repeated": ("processes/process-01", "processes/process-02", 0),
        "card": ("processes", "nvml", 0),
        "unchanged": ("finished", "finished", 0),
        "kernels": ("traced-compiled", "traced-hf", 1),
        "turns": ("turns", "slurm", 3),
        "unrelated": ("interrupted", "processes", 3),
    },
    FORMAT2: {
        "live": ("live/old", "live/new", 1),
        "live-reversed": ("live/new", "live/old", 0),
        "setting": ("adaptive", "adaptive-hot", 0),
        "loop": ("adaptive", "own-loop", 1),
        "seeds": ("seeds", "seeds", 0),
    },
}


@pytest.fixture(autouse=True)
def reading_alters_nothing(release, home):
    yield
    assert contents(home / "runs") == contents(release / "runs")


def test_every_folder_is_pinned(release):
    assert {name.split("/")[0] for name in FOLDERS[release]} == {path.name for path in (release / "runs").iterdir()}


@cases(FOLDERS)
def test_report(release, name, capsys):
    found = printed(capsys, "report", f"runs/{name}", "--format", "json")
    assert losses(released(release, f"report/{name}"), found) == []


@cases(SCORED)
def test_score(release, name, capsys):
    expected = released(release, f"score/{name}")
    for row in (row for row in expected["rows"] if any(note.startswith("Failed") for note in row["notes"])):
        row["n"] = 0  # the release's `score` counted the examples of a failed row, which its `report` did not
    assert losses(expected, printed(capsys, "score", f"runs/{name}", "--json")) == []


@cases(FOLDERS)
def test_score_and_report_count_the_same_turn_of_each_row(release, name, capsys):
    scored, reported = (printed(capsys, verb, f"runs/{name}", "--json")["rows"] for verb in ("score", "report"))
    keys = ("run", "task", "label", "engine", "n", "correct")
    assert {tuple(map(row.get, keys)) for row in scored} == {tuple(map(row.get, keys)) for row in reported}


@only(FORMAT1)
def test_score_by_another_rule(release, capsys):
    found = printed(capsys, "score", "runs/finished", "--json", "--rule", "numeric", "--marker", "")
    assert losses(released(release, "score/finished-numeric"), found) == []


@cases(COMPARISONS)
def test_compare(release, name, capsys):
    old, new, code = COMPARISONS[release][name]
    found = printed(capsys, "compare", f"runs/{old}", f"runs/{new}", "--json", code=code)
    # The release let a comparison pass in which the new side lacked rows of the old.
    corrected = {"verdict": "not comparable"} if name == "turns" else {}
    assert losses(released(release, f"compare/{name}") | corrected, found) == []


@pytest.mark.parametrize("format_name", ["terminal", "markdown", "latex", "csv", "html"])
@cases(FOLDERS | {FORMAT2: ["seeds"]})  # an HTML page takes a second, and only this one is a new kind of table
def test_every_format_shows_every_row(release, name, format_name, capsys):
    ended = python_m(capsys, "icot_perf.report", f"runs/{name}", "--format", format_name)
    assert ended.code == 0, ended.err
    text = ended.out.replace("\\_", "_")
    report = released(release, f"report/{name}")
    labels = {row["label"] for row in report["rows"]}
    for line in report.get("pooled", []):  # a line of seeds stands in place of its members
        labels = labels - set(line["members"]) | {line["label"]}
    renamed = report.get("presentation", {}).get("labels", {})
    for label in labels:
        assert any(form in text for form in (label, *renamed.get(label, {}).values()) if form), label
