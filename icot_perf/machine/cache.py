"""What was learnt of this machine, kept in the user's cache. Losing any of it costs only time.

Each entry is a file of its own that is replaced in one step, so jobs may share the folder without a lock.
"""

import hashlib
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub
import msgspec

from icot_perf.commands import notify


def cache_folder() -> Path:
    return huggingface_hub.cached_assets_path("icot_perf")


def usable_folder() -> Path | None:
    """None if it cannot even be made."""
    try:
        return cache_folder()
    except OSError:
        return None


def recall(key: object, kind: Any) -> Any:
    """None if there is no such entry, or none that can be read."""
    try:
        return msgspec.json.decode(_path(key).read_bytes(), type=kind)
    except (OSError, UnicodeDecodeError, msgspec.DecodeError):
        return None


def remember(key: object, value: object) -> bool:
    """Whether it could be kept."""
    try:
        path = _path(key)
        draft = path.with_suffix(f".{secrets.token_hex(8)}")
        try:
            draft.write_bytes(msgspec.json.encode(value))
            draft.replace(path)
        finally:
            with suppress(FileNotFoundError):
                draft.unlink()
    except OSError as error:
        notify(f"warning: the cache cannot be written ({error}). Set HF_ASSETS_CACHE to a folder that can be.")
        return False
    return True


def _path(key: object) -> Path:
    return cache_folder() / f"{hashlib.sha256(msgspec.json.encode(key, order='sorted')).hexdigest()[:32]}.json"
