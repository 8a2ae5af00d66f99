"""Run folders of format 1 give the figures that their release gave."""

import pytest

from tests.released.pinning import FORMAT1, contents, losses, printed, python_m, released

FOLDERS = [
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
]
# The release's `score` gives the baseline of this one no accuracy, though its second turn is sound.
SCORED = [name for name in FOLDERS if name != "baseline-fails-once"]
COMPARISONS = {  # the old side, the new side and the exit status
    "regressed": ("processes", "processes-regressed", 1),
    "improved": ("processes-regressed", "processes", 0),
    "repeated": ("processes/process-01", "processes/process-02", 0),
    "card": ("processes", "nvml", 0),
    "unchanged": ("finished", "finished", 0),
    "kernels": ("traced-compiled", "traced-hf", 1),
    "turns": ("turns", "slurm", 3),
    "unrelated": ("interrupted", "processes", 3),
}


@pytest.fixture(autouse=True)
def reading_alters_nothing(home):
    yield
    assert contents(home / "runs") == contents(FORMAT1 / "runs")


def test_every_folder_is_pinned():
    assert sorted(FOLDERS) == sorted(path.name for path in (FORMAT1 / "runs").iterdir())


@pytest.mark.parametrize("name", FOLDERS)
def test_report(name, capsys):
    assert losses(released(f"report/{name}"), printed(capsys, "report", f"runs/{name}", "--format", "json")) == []


@pytest.mark.parametrize("name", SCORED)
def test_score(name, capsys):
    expected = released(f"score/{name}")
    for row in (row for row in expected["rows"] if any(note.startswith("Failed") for note in row["notes"])):
        row["n"] = 0  # the release's `score` counted the examples of a failed row, which its `report` did not
    assert losses(expected, printed(capsys, "score", f"runs/{name}", "--json")) == []


@pytest.mark.parametrize("name", FOLDERS)
def test_score_and_report_count_the_same_turn_of_each_row(name, capsys):
    scored, reported = (printed(capsys, verb, f"runs/{name}", "--json")["rows"] for verb in ("score", "report"))
    keys = ("run", "task", "label", "engine", "n", "correct")
    assert {tuple(map(row.get, keys)) for row in scored} == {tuple(map(row.get, keys)) for row in reported}


def test_score_by_another_rule(capsys):
    found = printed(capsys, "score", "runs/finished", "--json", "--rule", "numeric", "--marker", "")
    assert losses(released("score/finished-numeric"), found) == []


@pytest.mark.parametrize("name", COMPARISONS)
def test_compare(name, capsys):
    old, new, code = COMPARISONS[name]
    found = printed(capsys, "compare", f"runs/{old}", f"runs/{new}", "--json", code=code)
    # The release let a comparison pass in which the new side lacked rows of the old.
    corrected = {"verdict": "not comparable"} if name == "turns" else {}
    assert losses(released(f"compare/{name}") | corrected, found) == []


@pytest.mark.parametrize("format_name", ["terminal", "markdown", "latex", "csv", "html"])
@pytest.mark.parametrize("name", FOLDERS)
def test_every_format_shows_every_row(name, format_name, capsys):
    ended = python_m(capsys, "icot_perf.report", f"runs/{name}", "--format", format_name)
    assert ended.code == 0, ended.err
    text = ended.out.replace("\\_", "_")
    assert [row["label"] for row in released(f"report/{name}")["rows"] if row["label"] not in text] == []
