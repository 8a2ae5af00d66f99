"""Whether the three files of a run folder belong together."""

import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from icot_perf.records.runs import Checksums, Manifest, Reading, Run, Sample


def lines_crc(lines: Iterable[bytes], before: int = 0) -> int:
    """Line ends are left out, since git may convert them."""
    for line in lines:
        before = zlib.crc32(line.rstrip(b"\r\n"), before)
    return before


def names_crc(manifest: Manifest) -> int:
    """Of all that ties a line to its row."""
    names = [(t.group, t.task, t.baseline, [(row.label, row.engine) for row in t.rows]) for t in manifest.turns]
    return zlib.crc32(msgspec.json.encode(names))


def mismatches(run: Run, found: Checksums) -> Iterator[str]:
    """The most telling first. Format 1 has no checksums, so what the lines say is checked too."""
    manifest = run.manifest
    rows = {(index, t.group, t.task, row.label, row.engine) for index, t in enumerate(manifest.turns) for row in t.rows}
    files: dict[str, Sequence[Sample | Reading]] = {"samples.jsonl": run.samples, "gpu.jsonl": run.readings}
    for file, lines in files.items():
        for number, line in enumerate(lines, 1):
            if (line.turn, line.group, line.task, line.label, line.engine) not in rows:
                yield f"line {number} of {file} is of {line.label!r} on {line.task}, a row that run.json does not have"
            elif line.round >= manifest.turns[line.turn].rounds_done:
                yield f"line {number} of {file} is of a round that run.json does not count"
    calls = Counter((sample.turn, sample.label, sample.engine, sample.example) for sample in run.samples)
    for (_, label, _, example), count in calls.items():
        if count > 1:
            yield f"samples.jsonl has example {example} of {label!r} {count} times"
    counts = Counter(key[:3] for key in calls)
    for index, turn in enumerate(manifest.turns):
        for row in (row for row in turn.rows if turn.finished and row.failure is None):
            if (count := counts[index, row.label, row.engine]) != turn.examples:
                yield f"samples.jsonl has {count} examples of {row.label!r}, and run.json says {turn.examples}"
    if (written := manifest.checksums) is not None:
        parts = {
            "samples": "the lines of samples.jsonl",
            "readings": "the lines of gpu.jsonl",
            "names": "run.json's names",
        }
        for part, subject in parts.items():
            if getattr(written, part) != getattr(found, part):
                yield f"{subject} are not as this run wrote them"
