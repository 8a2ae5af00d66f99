"""The ways to execute a forward pass, by name."""

from collections.abc import Sequence

import torch

from icot_perf.engines.compiled import CompiledEngine
from icot_perf.engines.hf import HfEngine
from icot_perf.engines.runner import Engine
from icot_perf.engines.triton import TritonEngine
from icot_perf.errors import InputError
from icot_perf.models.network import Network
from icot_perf.text import suggestion

REFERENCE = "hf"
ENGINES: dict[str, type[Engine]] = {"triton": TritonEngine, "compiled": CompiledEngine, "hf": HfEngine}  # fastest first


def choose_engine(
    name: str, networks: Sequence[Network], dtype: torch.dtype, device: torch.device, pdl: bool
) -> tuple[str, list[str]]:
    """The named engine, or for `auto` the fastest that can run, with the reasons why faster ones cannot."""
    if name != "auto" and name not in ENGINES:
        raise InputError(f"There is no engine {name!r}. {suggestion(name, ['auto', *ENGINES])}")
    reasons: list[str] = []
    for candidate in ENGINES if name == "auto" else [name]:
        engine = ENGINES[candidate](device, pdl)
        reason = engine.obstacle(networks, dtype)
        if name == "auto" and reason is None and engine.interpreted:
            reason = "it would only be interpreted"
        if reason is None:
            return candidate, reasons
        reasons.append(f"{candidate} cannot run: {reason}")
    raise InputError(f"The engine {'; '.join(reasons)}." + " Use --engine auto or hf." * (name not in ("auto", "hf")))
