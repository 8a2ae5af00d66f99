"""A file's text, however it was saved."""

import gzip
import math
import re
import zlib
from pathlib import Path

import charset_normalizer

from icot_perf.errors import InputError

MAX_BYTES = 256 * 2**20
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def format_suffix(path: Path) -> str:
    """The suffix that names the format, under any .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_bytes(path: Path) -> bytes:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}. Check it.") from error
    check_size(path, len(content))
    return content


def check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_BYTES // 2**20} MiB. Give a part of it.")


def read_text(path: Path) -> str:
    """With every kind of line end as "\\n"."""
    # The library's own ranking can take valid UTF-8 for cp1252, so it only says which readings are possible.
    possible = charset_normalizer.from_bytes(read_bytes(path), cp_isolation=_ENCODINGS, threshold=math.inf)
    found = min(possible, key=lambda reading: _ENCODINGS.index(reading.encoding), default=None)
    if found is None or "\0" in (text := str(found)):
        raise InputError(f"{path} is not text in UTF-8, UTF-16 or cp1252. Save the file as UTF-8.")
    return re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
