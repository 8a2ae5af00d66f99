"""Fetching from the hub only what is read: the config, the tokenizer and one form of the weights."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
from huggingface_hub.errors import IncompleteSnapshotError, LocalEntryNotFoundError, RemoteEntryNotFoundError
from huggingface_hub.utils.tqdm import tqdm

from icot_perf.models.tensors import NUMBERED, WEIGHT_FILES, only_numbered, weight_files

PARTS = ("emulator", "student")  # the folders of an ICoT-KD checkpoint
_SMALL_FILES = ["config.json", "adapter_config.json", "tokenizer*", "vocab.*", "merges.txt", "chat_template.jinja"]
_SMALL_FILES += ["added_tokens.json", "special_tokens_map.json", "generation_config.json"]
_SMALL_FILES += [f"{part}/config.json" for part in PARTS]
_WORD = r"\w[\w.-]{0,95}"
_NAME = re.compile(rf"(?P<id>{_WORD}(/{_WORD})??)(/(?P<file>{NUMBERED.pattern}))?(@(?P<revision>\w[\w./-]*))?")
_SNAPSHOT = re.compile(r"/models--(?P<id>[^/]+)/snapshots/(?P<commit>[0-9a-f]{40})(/|$)")


class HubName(NamedTuple):
    id: str
    file: str | None  # one of several numbered checkpoints
    revision: str | None


class _NoBar(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]


def parse(name: str) -> HubName | None:
    """`ID`, `ID@REVISION`, or either with `/checkpoint_N` after the id."""
    match = _NAME.fullmatch(name)
    if match and match["file"] and "/" not in match["id"]:  # an owner's model of that name
        return HubName(f"{match['id']}/{match['file']}", None, match["revision"])
    return HubName(*match.group("id", "file", "revision")) if match else None


def commit_of(path: Path) -> dict[str, str]:
    """For a path in the hub's cache, the model's id with the commit that it is at."""
    match = _SNAPSHOT.search(path.as_posix())
    return {match["id"].replace("--", "/"): match["commit"]} if match else {}


def download(name: HubName, *, weights: bool, code: bool = False) -> Path:
    """Without a revision, that is the newest or, with the hub out of reach, the cached one."""
    try:
        patterns = _SMALL_FILES + ["*.py"] * code
        options: dict[str, Any] = {"revision": name.revision, "allow_patterns": patterns, "tqdm_class": _NoBar}
        folder = Path(huggingface_hub.snapshot_download(name.id, **options))
    except IncompleteSnapshotError as error:  # transformers caches only the files that it needs, and those are enough
        folder = Path(error.snapshot_path)
    if not weights:
        return folder
    if name.file is None:
        places = [folder / part for part in PARTS if (folder / part).is_dir()] or [folder]
        if all(_fetch_weights(name.id, folder, place) for place in places):
            return folder
    if file := name.file or only_numbered(_files(name.id, folder), name.id):
        return _fetch(name.id, folder, folder / file)
    return folder  # whoever opens it says what is missing


def _fetch_weights(model: str, folder: Path, place: Path) -> bool:
    """Whether the place has one of the usual weight files."""
    cached = any((place / file).is_file() for file in WEIGHT_FILES)
    if not cached and not any(_try_to_fetch(model, folder, place / file) for file in WEIGHT_FILES):
        return False
    for path in weight_files(place):
        _fetch(model, folder, path)
    return True


def _try_to_fetch(model: str, folder: Path, path: Path) -> bool:
    """Offline, a file that is not in the cache counts as absent if a numbered checkpoint is there."""
    with suppress(RemoteEntryNotFoundError):
        try:
            _fetch(model, folder, path)
        except LocalEntryNotFoundError:
            if not any(NUMBERED.fullmatch(child.name) for child in folder.iterdir()):
                raise
    return path.is_file()


def _fetch(model: str, folder: Path, path: Path) -> Path:
    if not path.is_file():
        huggingface_hub.hf_hub_download(model, path.relative_to(folder).as_posix(), revision=folder.name)
    return path


def _files(model: str, folder: Path) -> list[str]:
    try:
        return huggingface_hub.list_repo_files(model, revision=folder.name)
    except Exception:  # the hub is out of reach, and its HTTP client's errors share no base
        return [child.name for child in folder.iterdir()]
