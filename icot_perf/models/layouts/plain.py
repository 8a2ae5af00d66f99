"""A transformers folder, or a bare state dict with --base."""

from icot_perf.models.checkpoint import Checkpoint
from icot_perf.models.layouts.source import Source
from icot_perf.models.network import build_network


def open_checkpoint(source: Source) -> Checkpoint:
    tensors = source.tensors
    return Checkpoint((build_network(source.config(), tensors, source.name),), source.tokenizer(), source.sha256())
