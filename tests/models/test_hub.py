"""On a cache that the test fills, with the hub switched off."""

import shutil

import huggingface_hub
import pytest
from huggingface_hub.errors import IncompleteSnapshotError, RemoteEntryNotFoundError

from icot_perf.errors import InputError
from icot_perf.models.layouts import open_checkpoint
from tests import tiny
from tests.models.saving import assert_same_model, prefixed, save_icot

COMMIT = "a" * 40


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Gives the snapshot folder of a model id."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def snapshot(name):
        home = tmp_path / "cache" / f"models--{name.replace('/', '--')}"
        (home / "refs").mkdir(parents=True)
        (home / "refs/main").write_text(COMMIT)
        return home / "snapshots" / COMMIT

    return snapshot


def test_a_cached_model_needs_no_hub(cache, chatter):
    tiny.save(module := tiny.model(), cache("lab/model"))
    chatter()
    assert_same_model(open_checkpoint("lab/model"), module)
    assert not chatter()
    with pytest.raises(InputError, match="lab/other is not a local path, and it is not in the cache"):
        open_checkpoint("lab/other")


def test_a_cache_that_transformers_filled_lacks_only_files_that_are_not_needed(cache, monkeypatch):
    folder = tiny.save(module := tiny.model(), cache("lab/model"))

    def incomplete(*_, **__):
        raise IncompleteSnapshotError("vocab.json is missing", snapshot_path=str(folder))

    monkeypatch.setattr(huggingface_hub, "snapshot_download", incomplete)
    assert_same_model(open_checkpoint("lab/model"), module)


def test_a_checkpoint_named_like_its_base(cache, tmp_path, monkeypatch):
    tiny.save(tiny.model(seed=1), cache("gpt2"))
    module = tiny.model()
    save_icot(prefixed("base_model.", module.state_dict()), tmp_path / "gpt2", "gpt2")
    monkeypatch.chdir(tmp_path)
    assert_same_model(open_checkpoint("gpt2"), module)


def test_one_form_of_the_weights_is_fetched(cache, tmp_path, monkeypatch):
    remote, folder, module = tmp_path / "remote", cache("lab/model"), tiny.model()
    module.save_pretrained(remote, max_shard_size="300KB")
    (remote / "pytorch_model.bin").write_text("the same weights again")
    module.config.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)

    def fetch(name, file, revision):
        assert (name, revision) == ("lab/model", COMMIT)
        if not (remote / file).exists():
            raise RemoteEntryNotFoundError.__new__(RemoteEntryNotFoundError)
        shutil.copy(remote / file, folder)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fetch)
    assert_same_model(open_checkpoint("lab/model"), module)
    assert not (folder / "pytorch_model.bin").exists()
