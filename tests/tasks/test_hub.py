import json
import os
import shutil
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from icot_perf.errors import InputError
from icot_perf.tasks.sources import load_task

CARD = """---
configs:
- config_name: main
  data_files: [{split: train, path: main/train-*}, {split: test, path: main/test-*}]
- config_name: socratic
  data_files: [{split: test, path: socratic/test-*}]
---
"""


@pytest.fixture
def offline(tmp_path, monkeypatch):
    """`datasets` with no hub and an empty cache, in a folder where it takes openai/gsm8k for a local data set."""
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "openai/gsm8k"


def publish(folder, rows):
    decoy = [{"question": "from another split", "answer": "#### 0"}]
    for name, content in {"main/test": rows, "main/train": decoy, "socratic/test": decoy}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.Table.from_pylist(content), folder / f"{name}-00000-of-00001.parquet")
    (folder / "README.md").write_text(CARD)


def test_the_test_split_of_the_main_config_is_loaded(offline, capsys):
    publish(offline, [{"question": "Twice 625?", "answer": "It is <<625*2=1250>>1250.\n#### 1,250"}] * 3)
    task = load_task("gsm8k", limit=2)
    found = [(example.question, example.chain, example.answer) for example in task.examples]
    assert found == [("Twice 625?", "<<625*2=1250>>", "1,250")] * 2
    assert not task.generated
    assert capsys.readouterr().out == ""


def test_the_hub_gives_the_papers_task(offline, reference):
    with (reference / "data/gsm8k/test.jsonl").open(encoding="utf-8") as file:
        publish(offline, [json.loads(line) for line in file])
    hub, paper = load_task("gsm8k"), load_task(str(reference / "data/paper/gsm8k_test.txt"))
    assert hub.sha256() == paper.sha256()
    assert [example.chain for example in hub.examples] == [example.chain for example in paper.examples]


def test_an_unreachable_hub_gives_one_message(offline):
    with pytest.raises(InputError, match=r"\Aopenai/gsm8k could not be loaded from the hub\. .*test\.jsonl.*\Z"):
        load_task("gsm8k")


def test_a_missing_library_gives_one_message(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(InputError, match="needs the `datasets` package"):
        load_task("gsm8k")


@pytest.mark.parametrize("source", ["hub:openai/gsm8k:socratic", "HUB:openai/gsm8k:main:train"])
def test_any_config_and_split_can_be_named(source, offline):
    publish(offline, [{"question": "Twice 625?", "answer": "#### 1250"}])
    assert [example.question for example in load_task(source).examples] == ["from another split"]


def test_a_revision_reaches_the_library(monkeypatch):
    asked = []
    monkeypatch.setattr("datasets.load_dataset", lambda *names, **options: asked.append((names, options)) or 1 / 0)
    for source in ("hub:ChilleD/SVAMP@refs/pr/1::train", "gsm8k@V1"):
        with pytest.raises(InputError):
            load_task(source)
    assert asked == [
        (("ChilleD/SVAMP", None), {"split": "train", "revision": "refs/pr/1"}),
        (("openai/gsm8k", "main"), {"split": "test", "revision": "V1"}),
    ]


OLD, NEW, ABSENT = "a1" * 20, "b2" * 20, "c3" * 20


@pytest.fixture
def cached(offline, tmp_path):
    """The caches as loading two commits of openai/gsm8k leaves them. Each copy's one question is its commit."""
    import datasets

    for age, commit in enumerate([NEW, OLD]):
        publish(offline, [{"question": commit, "answer": "#### 1"}])
        split = datasets.load_dataset("openai/gsm8k", "main", split="test", cache_dir=str(tmp_path / commit))
        copy = tmp_path / "cache/openai___gsm8k/main/0.0.0" / commit
        shutil.copytree(Path(split.cache_files[0]["filename"]).parent, copy)
        os.utime(copy, (1000 - age, 1000 - age))
    shutil.rmtree(offline.parent)
    (refs := tmp_path / "hub/datasets--openai--gsm8k/refs").mkdir(parents=True)
    for tag, commit in {"v1": OLD, "v2": NEW, "v3": ABSENT}.items():
        (refs / tag).write_text(commit)
    return refs


def question_of(source):
    return load_task(source).examples[0].question


@pytest.mark.parametrize(("revision", "commit"), [(OLD, OLD), (OLD[:7], OLD), ("v1", OLD), (NEW, NEW), ("v2", NEW)])
def test_offline_the_named_revision_is_the_one_that_is_read(revision, commit, cached):
    assert question_of(f"hub:openai/gsm8k@{revision}:main") == commit


@pytest.mark.parametrize("revision", [ABSENT, "v3", "no-such-tag", "main"])
def test_offline_a_revision_that_is_not_cached_is_refused(revision, cached):
    with pytest.raises(InputError, match=f"no copy of openai/gsm8k .* revision {revision}"):
        load_task(f"gsm8k@{revision}")


def test_offline_no_revision_means_main_if_that_is_cached(cached):
    assert question_of("gsm8k") == NEW
    (cached / "main").write_text(OLD)
    assert question_of("gsm8k") == OLD


def test_a_folder_of_the_same_name_does_not_pass_for_a_revision(offline):
    publish(offline, [{"question": "Twice 625?", "answer": "#### 1250"}])
    with pytest.raises(InputError, match="revision v1"):
        load_task("gsm8k@v1")
