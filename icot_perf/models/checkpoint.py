"""An opened checkpoint: everything about it is known and checked, and no weights are in memory yet."""

import hashlib
import json
import math
from dataclasses import dataclass, field
from functools import cached_property

import torch

from icot_perf.models.network import Network
from icot_perf.models.tensors import Tensors, main_dtype
from icot_perf.models.tokenizer import Tokenizer


@dataclass(frozen=True, eq=False)
class Checkpoint:
    networks: tuple[Network, ...]  # the last one generates the tokens
    tokenizer: Tokenizer
    files_sha256: str
    extras: Tensors = field(default_factory=dict)  # the method's own weights
    options: dict[str, float] = field(default_factory=dict)  # numbers that belong to the weights
    random: bool = False

    @property
    def network(self) -> Network:
        return self.networks[-1]

    @property
    def dtype(self) -> torch.dtype:
        return main_dtype(self.network.tensors)

    @property
    def parameters(self) -> int:
        groups = [self.extras, *(network.tensors for network in self.networks)]
        return sum(math.prod(stored.shape) for tensors in groups for stored in tensors.values())

    @cached_property
    def sha256(self) -> str:
        """Of the weights and all that gives them their meaning, wherever they are kept."""
        configs = [network.config.to_diff_dict() | {"transformers_version": None} for network in self.networks]
        extras = {name: stored.shape for name, stored in self.extras.items()}  # random weights have no files
        described = json.dumps([self.files_sha256, configs, extras, self.options], sort_keys=True, default=str)
        return hashlib.sha256(described.encode()).hexdigest()
