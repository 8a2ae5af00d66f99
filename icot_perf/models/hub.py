"""Fetching from the hub only what is read: the config, the tokenizer and one form of the weights."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import IncompleteSnapshotError, RemoteEntryNotFoundError
from huggingface_hub.utils.tqdm import tqdm

from icot_perf.models.tensors import WEIGHT_FILES, weight_files

_SMALL_FILES = ["config.json", "adapter_config.json", "tokenizer*", "vocab.*", "merges.txt", "chat_template.jinja"]
_SMALL_FILES += ["added_tokens.json", "special_tokens_map.json"]


class _NoBar(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]


def download(name: str, *, weights: bool) -> Path:
    """The folder of the newest revision or, with the hub out of reach, of the cached one."""
    try:
        folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=_SMALL_FILES, tqdm_class=_NoBar))
    except IncompleteSnapshotError as error:  # transformers caches only the files that it needs, and those are enough
        folder = Path(error.snapshot_path)
    if not weights:
        return folder
    for file in WEIGHT_FILES:
        if any((folder / known).is_file() for known in WEIGHT_FILES):
            break
        with suppress(RemoteEntryNotFoundError):
            huggingface_hub.hf_hub_download(name, file, revision=folder.name)
    for path in weight_files(folder):
        if not path.is_file():
            huggingface_hub.hf_hub_download(name, path.relative_to(folder).as_posix(), revision=folder.name)
    return folder
