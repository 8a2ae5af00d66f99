"""The tuned tiles that are known for a card: the user's own, over those that ship with the kernels."""

import hashlib
from collections.abc import Sequence
from functools import cache
from importlib import metadata
from pathlib import Path

import torch

import icot_kernels
from icot_perf import engines
from icot_perf.machine.cache import recall, remember
from icot_perf.models.network import Network
from icot_perf.records.engines import Candidate, Tiles


def known_tiles(candidate: Candidate, networks: Sequence[Network], dtype: torch.dtype, device: torch.device) -> Tiles:
    if not (keys := engines.ENGINES[candidate.engine](device).tile_keys(networks, dtype)):
        return {}
    from icot_kernels.tuned import shipped_entries  # imports Triton

    card = torch.cuda.get_device_name(device)
    shipped = shipped_entries(card, candidate.pdl)
    own = {key: recall(_key(card, candidate.pdl, key), dict[str, bool | int | str]) for key in keys}
    return {key: tile for key in keys if (tile := own[key] or shipped.get(key))}


def keep_tiles(card: str, pdl: bool, tiles: Tiles) -> bool:
    """Whether the cache took them."""
    return all(remember(_key(card, pdl, key), tile) for key, tile in tiles.items())


def _key(card: str, pdl: bool, shape: str) -> object:
    return ["tile", card, pdl, shape, metadata.version("triton"), source_sha256()]


@cache
def source_sha256() -> str:
    """Of the kernels and the engines: what was found of other code does not hold for this."""
    files = [path for package in (icot_kernels, engines) for path in sorted(Path(package.__path__[0]).glob("*.[pch]*"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
