"""The files that the user pointed at, for a layout to recognise and read."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from icot_perf.errors import InputError
from icot_perf.models.locations import has_tokenizer, locate, locate_base, read_config, read_tokenizer
from icot_perf.models.tensors import Tensors, hash_files, open_tensors, read_json, weight_files
from icot_perf.models.tokenizer import Tokenizer


@dataclass(frozen=True)
class Source:
    path: Path
    name: str
    base: str | None = None
    lora_alpha: float | None = None
    own_prefixes: tuple[str, ...] = ()  # of the tensors that belong to a user's method, and to no layout

    @property
    def folder(self) -> Path:
        return self.path if self.path.is_dir() else self.path.parent

    @cached_property
    def _all_tensors(self) -> Tensors:
        return open_tensors(weight_files(self.path))

    @property
    def tensors(self) -> Tensors:
        return {name: stored for name, stored in self._all_tensors.items() if not name.startswith(self.own_prefixes)}

    def own_tensors(self) -> Tensors:
        for prefix in self.own_prefixes:
            if not any(name.startswith(prefix) for name in self._all_tensors):
                raise InputError(f"{self.name} has no tensor under {prefix!r}, which the method needs. Check --model.")
        names = [name for prefix in self.own_prefixes for name in self._all_tensors if name.startswith(prefix)]
        return {name: self._all_tensors[name] for name in names}

    @cached_property
    def fields(self) -> dict[str, Any]:
        """The config.json beside the weights; empty if there is none."""
        path = self.folder / "config.json"
        return dict(read_json(path)) if path.is_file() else {}

    def has(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self.tensors)

    def sha256(self) -> str:
        return hash_files(weight_files(self.path))

    def config(self, named: str | None = None) -> PreTrainedConfig:
        """Its own, else that of --base, else that of the model which it names."""
        return read_config(self.folder if self.fields.get("model_type") else self.base_folder("config", named))

    def tokenizer(self, named: str | None = None) -> Tokenizer:
        return read_tokenizer(self.folder if has_tokenizer(self.folder) else self.base_folder("tokenizer", named))

    def base_folder(self, wanted: str, named: str | None, *, weights: bool = False) -> Path:
        if self.base is not None:
            return locate(self.base, weights=weights, remedy="Check --base.")
        remedy = "Give --base the model that it was trained from."
        if not named or not isinstance(named, str):
            raise InputError(f"{self.name} has no {wanted}. {remedy}")
        return locate_base(named, weights=weights, remedy=f"{self.name} names it for its {wanted}. {remedy}")
