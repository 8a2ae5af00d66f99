"""A kernel launch as a value, so that a step is a fixed list that can be run, captured, compiled or inspected."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


def by_role(kernel: str) -> Callable[[Any], str]:
    """Triton's `repr` hook for a kernel with a ROLE argument, so that a trace tells a block's products apart."""
    return lambda specialization: f"{kernel}_{specialization.constants['ROLE']}"


@dataclass(frozen=True, eq=False)
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    arguments: dict[str, Any]
    warps: int
    pdl: bool
    stages: int = 1
    fuses: bool = True  # a product and a sum may become one instruction

    def run(self) -> None:
        self.kernel[self.grid](**self._keywords())

    def compile(self) -> Any:
        """The binary for the active target, specialised as `run` would have it. Meta tensors will do."""
        return self.kernel.warmup(grid=self.grid, **self._keywords())

    def _keywords(self) -> dict[str, Any]:
        # Triton's default for enable_fp_fusion differs between releases.
        options = {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": self.fuses}
        return {**self.arguments, "PDL": self.pdl, "launch_pdl": self.pdl, **options}
