"""A file's text, however it was saved."""

import gzip
import math
import re
import zlib
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from pathlib import Path
from typing import Any

import charset_normalizer

from icot_perf.errors import InputError

MAX_BYTES = 256 * 2**20
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_LINE_END = re.compile(r"\r\n?|\n")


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
    content = read_bytes(path)
    # The library's own ranking can take valid UTF-8 for cp1252, so it only says which readings are possible.
    options: dict[str, Any] = {"cp_isolation": _ENCODINGS, "threshold": math.inf, "preemptive_behaviour": False}
    possible = charset_normalizer.from_bytes(content, **options)
    found = min(possible, key=lambda reading: _ENCODINGS.index(reading.encoding), default=None)
    is_clean = found is not None and (found.encoding != "cp1252" or _is_clean_cp1252(content))
    if not is_clean or "\0" in (text := str(found)):
        raise InputError(
            f"{path}, line {_first_faulty_line(content)}: the file is not text in UTF-8, UTF-16 or cp1252 throughout, "
            "and this line is the first that is not Unicode. Retype its special characters, or save the file as UTF-8."
        )
    return _LINE_END.sub("\n", text.removeprefix("\ufeff"))


def _is_clean_cp1252(content: bytes) -> bool:
    """Nearly any bytes can be read as cp1252, but its text holds no character of UTF-8 and no word in another script.

    The library's own check reads only samples, and takes a table of sums such as 6×7 for garbled.
    """
    as_utf8 = content.replace(b"\xd7", b"x").decode(errors="ignore")  # in "3×£4", two signs spell a Hebrew letter
    return as_utf8.isascii() and not re.search(rb"[\xc0-\xff][\x80-\xff]{3}", content)


def _first_faulty_line(content: bytes) -> int:
    text = content.decode("utf-16" if content.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) else "utf-8", errors="replace")
    return len(_LINE_END.findall(re.split("[\0\ufffd]", text, maxsplit=1)[0])) + 1
