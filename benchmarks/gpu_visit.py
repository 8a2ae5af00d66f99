"""What a stage of gpu_check.py works with, and where its results go."""

import gzip
import json
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch

from icot_perf.errors import RunError
from icot_perf.profile import profile
from icot_perf.records.runs import RowRecord
from icot_perf.store import read_manifest

ROOT = Path(__file__).resolve().parents[1]
DEVICE = torch.device("cuda", 0)
Figures = Iterator[tuple[str, Any]]


class Measured(NamedTuple):
    figures: dict[str, dict[str, Any]]  # by the row's label
    records: tuple[RowRecord, ...]


class Visit(NamedTuple):
    card: str
    part: str
    results: Path  # laid out as the checkout is
    is_rehearsal: bool
    stage: str = ""
    limit_s: float = 0

    @property
    def recorded(self) -> Path:
        """The folder of what this part has finished, which can be committed."""
        return self.results / "profiles" / "recorded" / re.sub(r"\W+", "-", self.card).lower() / self.part

    @property
    def folder(self) -> Path:
        """The stage's own, which git ignores."""
        return self.results / "runs" / "gpu-check" / self.part / self.stage

    @property
    def log(self) -> Path:
        return self.folder / "log.txt"

    def pick(self, in_earnest: Any, in_rehearsal: Any) -> Any:
        return in_rehearsal if self.is_rehearsal else in_earnest

    def without_paths(self, text: str) -> str:
        """The folders of a borrowed machine mean nothing in the checkout."""
        return text.replace(f"{self.results}/", "").replace(f"{ROOT}/", "")

    def keep(self, path: Path, text: str) -> None:
        """Write a file in one step, so that the archive never holds half of it."""
        if not path.exists() or path.read_text() != self.without_paths(text):
            path.parent.mkdir(parents=True, exist_ok=True)
            (draft := self.results.with_name(f"draft-{self.stage}")).write_text(self.without_paths(text))
            draft.replace(path)

    def profile(self, name: str, examples: int, record: bool = True, **options: Any) -> Measured:
        """A run of `profile`, gate and NVML included. With `record`, its folder is kept once it is finished."""
        out = self.folder / name
        rows = profile(limit=self.pick(examples, 2), device=str(DEVICE), out=out, **options).rows
        if failures := [f"{row.label}: {row.failure}" for row in rows if row.failure]:
            raise RunError(f"{name}: {' '.join(failures)}")
        records = tuple(one for turn in read_manifest(out).turns for one in turn.rows)
        figures = {}
        for row in rows:
            one = next(one for one in records if one.label == row.label)
            step_ns = one.phases and one.phases.decode_step_ns
            figures[row.label] = {
                "engine": str(one.choice.taken),
                "tuned_tiles": len(one.choice.tuned_tiles),
                "us_per_token": step_ns and step_ns / 1e3,
                **{key: row[key] for key in ("accuracy", "examples_per_s", "speed_normalized", "speed_interval")},
            }
        if record:
            self._record(out)
        else:
            shutil.rmtree(out)
        return Measured(figures, records)

    def _record(self, run: Path) -> None:
        self.keep(run / "run.json", (run / "run.json").read_text())
        for path in run.glob("traces/*.json.gz"):  # beside its events, a trace names the host and its own path
            events = json.loads(gzip.decompress(path.read_bytes()).decode(errors="replace"), strict=False)
            path.write_bytes(gzip.compress(json.dumps({"traceEvents": events["traceEvents"]}).encode()))
        for hidden in run.glob(".*"):
            hidden.unlink()
        (self.recorded / self.stage).mkdir(parents=True, exist_ok=True)
        run.rename(self.recorded / self.stage / run.name)


def card_name() -> str:
    return torch.cuda.get_device_name(DEVICE)


def record_stage(run: Callable[[Visit], Figures], visit: Visit) -> None:
    """Each figure is kept, and printed to the log, as it comes."""
    figures = {}
    for key, value in run(visit):
        figures[key] = msgspec.to_builtins(value)
        print(f"{key}: {figures[key]}")
        visit.keep(visit.recorded / visit.stage / "figures.json", json.dumps(figures, indent=1) + "\n")
