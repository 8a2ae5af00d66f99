"""The ways to execute a forward pass, by name."""

from icot_perf.engines.compiled import CompiledEngine
from icot_perf.engines.hf import HfEngine
from icot_perf.engines.runner import Engine
from icot_perf.engines.triton import TritonEngine

ENGINES: dict[str, type[Engine]] = {"triton": TritonEngine, "compiled": CompiledEngine, "hf": HfEngine}  # fastest first
