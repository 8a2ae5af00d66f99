"""An opened checkpoint: everything about it is known and checked, and no weights are in memory yet."""

import hashlib
import json
import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from icot_perf.errors import InputError
from icot_perf.models.network import BUFFERS, Network
from icot_perf.models.provenance import Provenance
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
    provenance: Provenance = field(default_factory=Provenance)

    @property
    def network(self) -> Network:
        return self.networks[-1]

    @property
    def context(self) -> int:
        return min(network.context for network in self.networks)

    @property
    def dtype(self) -> torch.dtype:
        return main_dtype(self.network.tensors)

    @property
    def parameters(self) -> int:
        groups = [self.extras, *(network.tensors for network in self.networks)]
        return sum(math.prod(stored.shape) for tensors in groups for stored in tensors.values())

    def require_finite(self, dtype: torch.dtype) -> None:
        """It reads every weight. An infinite one may give no NaN, only outputs that never end."""
        for tensors in () if self.random else (self.extras, *(network.tensors for network in self.networks)):
            for name, stored in tensors.items():
                if stored.dtype.is_floating_point and 0 not in stored.shape and not BUFFERS.fullmatch(name):
                    _require_finite(f"The tensor {name} of {self.network.name}", stored.read(), dtype)

    @cached_property
    def sha256(self) -> str:
        """Of the weights and all that gives them their meaning, wherever they are kept."""
        configs = [network.config.to_diff_dict() | {"transformers_version": None} for network in self.networks]
        extras = {name: stored.shape for name, stored in self.extras.items()}  # random weights have no files
        parts = [self.files_sha256, configs, extras, self.options, *filter(None, [self.network.block_order])]
        return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()

    @property
    def identity(self) -> object:
        """Rows whose checkpoints have the same can share what is loaded."""
        return self.sha256, self.network.model_class, self.network.module

    def with_network(self, **changes: Any) -> "Checkpoint":
        return replace(self, networks=(*self.networks[:-1], replace(self.network, **changes)))


def _require_finite(subject: str, tensor: torch.Tensor, dtype: torch.dtype) -> None:
    extremes = torch.stack(torch.aminmax(tensor))
    if not extremes.isfinite().all():
        found = "a NaN" if extremes.isnan().any() else "an infinite value (Inf)"
        raise InputError(f"{subject} holds {found}. Training may have diverged: give another checkpoint.")
    if not extremes.to(dtype).isfinite().all():
        raise InputError(f"{subject} holds {extremes.abs().max():.3g}, which is Inf in {dtype}. Use another --dtype.")
