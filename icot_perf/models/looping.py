"""Looped depth on a transformers model: its blocks in another order, each visit with a cache of its own."""

import copy
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch


def blocks_of(module: Any) -> Any:
    return next(part for part in module.modules() if isinstance(part, torch.nn.ModuleList))


def in_order(module: Any, order: Sequence[int] | None) -> Any:
    """A second module over the same weights."""
    if order is None:
        return module
    shared = {id(tensor): tensor for tensor in chain(module.parameters(), module.buffers())}
    looped = copy.deepcopy(module, dict(shared))
    config, blocks = looped.config, blocks_of(looped)
    visits = [copy.deepcopy(blocks[index], shared | {id(config): config}) for index in order]
    for index, block in enumerate(visits):
        for part in (part for part in block.modules() if hasattr(part, "layer_idx")):
            part.layer_idx = index  # where its keys and values go
    del blocks[:]
    blocks.extend(visits)
    config.num_hidden_layers = len(order)
    if getattr(config, "layer_types", None):
        config.layer_types = [config.layer_types[index] for index in order]
    return looped
