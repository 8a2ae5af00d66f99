"""Our own fused kernels in CUDA graphs. Triton itself is imported only once the engine is asked about."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from icot_perf.engines.graphs import Capturer, GraphRunner
from icot_perf.engines.packed import PackedEngine
from icot_perf.engines.runner import Job, Runner
from icot_perf.models.network import Network

if TYPE_CHECKING:
    from icot_kernels.tiles import GpuTiles
    from icot_kernels.tuned import TunedTiles

# Remove this once profiles/recorded/ holds a GPU check that passed.
UNPROVEN = (
    "The triton engine is unproven: no GPU check of it has been recorded. Its outputs here passed the parity gate; "
    "benchmarks/gpu_check.py tests it in full on your card."
)


class TritonEngine(PackedEngine):
    @property
    def interpreted(self) -> bool:
        import triton

        return bool(triton.knobs.runtime.interpret)

    def obstacle(self, networks: Sequence[Network], dtype: torch.dtype) -> str | None:
        if reason := super().obstacle(networks, dtype) or self.triton_obstacle():
            return reason
        if self.device.type == "cpu" and not self.interpreted:
            return "it needs a CUDA device (or, to check a small model on the CPU, TRITON_INTERPRET=1)"
        if self.device.type == "cuda" and self.interpreted:
            return "TRITON_INTERPRET is set (unset it, or use --device cpu)"
        if self.pdl and (self.interpreted or torch.cuda.get_device_capability(self.device) < (9, 0)):
            return "--pdl needs a card of compute capability 9.0 or later"
        return None

    def notices(self) -> tuple[str, ...]:
        return (UNPROVEN,)

    def settings(self, networks: Sequence[Network], dtype: torch.dtype) -> dict[str, str]:
        settings = {"cuda_graphs": str(self.device.type == "cuda"), "pdl": str(self.pdl), "float32_products": "ieee"}
        if self.interpreted:
            return settings
        from icot_perf.engines.launches import list_launches

        tiles = self._tuned_tiles()
        for network in networks:
            list_launches(network, dtype, tiles, self.pdl)
        return settings | {key: str(tile) for key, tile in tiles.used.items()}

    def runner(self, loaded: Sequence[Any], extras: Mapping[str, Tensor], job: Job) -> Runner:
        from icot_perf.engines.triton_decoder import TritonDecoder

        decoders = [TritonDecoder(weights, job, self.tiles(), self.pdl) for weights in loaded]
        return GraphRunner(decoders, extras, job, Capturer(self.device))

    def tiles(self) -> "GpuTiles":
        from icot_kernels.tiles import InterpreterTiles

        return InterpreterTiles() if self.interpreted else self._tuned_tiles()

    def _tuned_tiles(self) -> "TunedTiles":
        from icot_kernels.tuned import TunedTiles, shipped_entries

        return TunedTiles(shipped_entries(torch.cuda.get_device_name(self.device), self.pdl))
