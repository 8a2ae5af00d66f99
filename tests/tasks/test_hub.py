import json
import sys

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
