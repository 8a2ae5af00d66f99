"""The layout of da03/Internalize_CoT_Step_by_Step: state_dict.bin, and a config that names the base model."""

from icot_perf.models.architectures.gpt2 import POSITION_TABLE
from icot_perf.models.checkpoint import Checkpoint
from icot_perf.models.layouts.source import Source
from icot_perf.models.locations import build_config
from icot_perf.models.network import Network, build_network
from icot_perf.models.tensors import Tensors, account, take
from icot_perf.models.tokenizer import Tokenizer

PREFIX = "base_model."


def matches(source: Source) -> bool:
    return source.has(PREFIX)


def open_checkpoint(source: Source) -> Checkpoint:
    network, rest = split_network(source)
    account(rest, {}, source.name)
    return Checkpoint((network,), tokenizer(source), source.sha256())


def split_network(source: Source) -> tuple[Network, Tensors]:
    """The transformer, and the tensors beside it."""
    base = source.fields.get("base_model")
    if isinstance(base, dict):  # ajyl/icot stores a whole GPT-2 config there
        config = build_config({"model_type": "gpt2"} | base, source.folder / "config.json")
    else:
        config = source.config(named=base)
    rest = dict(source.tensors)
    tensors = take(rest, PREFIX)
    if POSITION_TABLE in tensors and len(tensors[POSITION_TABLE].shape) == 2:
        config.n_positions = tensors[POSITION_TABLE].shape[0]  # training grows the table without saying so
    return build_network(config, tensors, source.name), rest


def tokenizer(source: Source) -> Tokenizer:
    base = source.fields.get("base_model")
    named = source.fields.get("tokenizer_name") or ("gpt2" if isinstance(base, dict) else base)
    return source.tokenizer(named)
