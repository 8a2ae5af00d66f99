"""The files that the user pointed at, for a layout to recognise and read."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from icot_perf.errors import InputError
from icot_perf.models.hub import commit_of
from icot_perf.models.locations import locate, locate_base, read_config, read_fields
from icot_perf.models.provenance import Provenance
from icot_perf.models.tensors import Tensors, hash_files, open_tensors, under, weight_files
from icot_perf.models.tokenizer import Tokenizer, end_ids
from icot_perf.models.tokenizer_files import has_tokenizer, read_tokenizer


@dataclass(frozen=True)
class Source:
    path: Path
    name: str
    base: str | None = None
    lora_alpha: float | None = None
    own_prefixes: tuple[str, ...] = ()  # of the tensors that belong to a user's method, and to no layout
    trusted: bool = False  # the user lets the code that it comes with run
    provenance: Provenance = field(default_factory=Provenance)

    @property
    def folder(self) -> Path:
        return self.path if self.path.is_dir() else self.path.parent

    @cached_property
    def _all_tensors(self) -> Tensors:
        return self.open(weight_files(self.path))

    def open(self, files: list[Path]) -> Tensors:
        self.provenance.watch(files)
        self.provenance.commits.update(commit_of(files[0]))
        return open_tensors(files)

    @property
    def tensors(self) -> Tensors:
        return {name: stored for name, stored in self._all_tensors.items() if not name.startswith(self.own_prefixes)}

    def own_tensors(self) -> Tensors:
        return under(self._all_tensors, self.own_prefixes, self.name) if self.own_prefixes else {}

    @cached_property
    def fields(self) -> dict[str, Any]:
        """The config.json beside the weights; empty if there is none."""
        return read_fields(self.folder / "config.json")

    def has(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self.tensors)

    def sha256(self) -> str:
        return hash_files(weight_files(self.path))

    def config(self, named: str | None = None) -> PreTrainedConfig:
        """Its own, else that of --base, else that of the model which it names."""
        return read_config(self.folder if self.fields.get("model_type") else self.base_folder("config", named))

    def tokenizer_folder(self, named: str | None = None) -> Path:
        return self.folder if has_tokenizer(self.folder) else self.base_folder("tokenizer", named)

    def tokenizer(self, named: str | None = None) -> Tokenizer:
        """With the ids at which the model's own generation stops."""
        folder = self.tokenizer_folder(named)
        files = [home / name for name in ("generation_config.json", "config.json") for home in (self.folder, folder)]
        ends = next((ids for file in files if (ids := read_fields(file).get("eos_token_id")) is not None), None)
        tokenizer = read_tokenizer(folder, self.trusted)
        tokenizer.end_ids = end_ids(ends)
        return tokenizer

    def base_folder(self, wanted: str, named: str | None, *, weights: bool = False) -> Path:
        remedy = "Give --base the model that it was trained from."
        if self.base is not None:
            folder = locate(self.base, weights=weights, remedy="Check --base.")
        elif named and isinstance(named, str):
            folder = locate_base(named, weights=weights, remedy=f"{self.name} names it for its {wanted}. {remedy}")
        else:
            raise InputError(f"{self.name} has no {wanted}. {remedy}")
        self.provenance.commits.update(commit_of(folder))
        return folder
