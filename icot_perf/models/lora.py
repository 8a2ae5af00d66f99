"""Merging LoRA updates into the weights that they change, so that nothing of them is left to time."""

import re
from collections.abc import Callable
from functools import partial

from torch import Tensor
from torch.nn import Embedding, Module
from transformers.pytorch_utils import Conv1D

from icot_perf.errors import InputError
from icot_perf.models.tensors import Stored, Tensors

_FACTOR = re.compile(r"(?P<module>.+)\.lora_(embedding_)?(?P<side>[AB])(\.default)?(\.weight)?")


def has_lora(tensors: Tensors) -> bool:
    return any(_FACTOR.fullmatch(name) for name in tensors)


def merge_lora(tensors: Tensors, scale: Callable[[str, int], float], model: Module, where: str) -> Tensors:
    """weight + scale(module, rank) × B · A, computed in float32 when the weight is read."""
    as_in_out = {name for name, layer in model.named_modules() if isinstance(layer, Conv1D | Embedding)}
    merged = {name.replace(".base_layer.", "."): kept for name, kept in tensors.items() if not _FACTOR.fullmatch(name)}
    factors = {(match["module"], match["side"]): match for name in tensors if (match := _FACTOR.fullmatch(name))}
    for module in dict.fromkeys(module for module, _ in factors):
        name = f"{module}.weight"
        if missing := [f"{module}.lora_{side}" for side in "AB" if (module, side) not in factors]:
            raise InputError(f"{where} is missing {missing[0]}. Save the adapter again.")
        if name not in merged:
            raise InputError(f"{where} has a LoRA update for {name}, which its base model lacks. Check --base.")
        base, a, b = merged[name], tensors[factors[module, "A"].string], tensors[factors[module, "B"].string]
        transposed = module in as_in_out  # as GPT-2's blocks and all embedding tables are stored
        rank = a.shape[0] if a.shape else 0
        rows, columns = base.shape[:: -1 if transposed else 1] if len(base.shape) == 2 else (0, 0)
        if a.shape != (rank, columns) or b.shape != (rows, rank):
            found = f"A is {list(a.shape)} and B {list(b.shape)}, for a weight of {list(base.shape)}"
            raise InputError(f"The LoRA update of {name} in {where} is misshapen: {found}. Check --base.")
        merged[name] = base._replace(read=partial(_merge, base, a, b, scale(module, rank), transposed))
    return merged


def _merge(base: Stored, a: Stored, b: Stored, scale: float, transposed: bool) -> Tensor:
    update = b.read().float() @ a.read().float()
    return base.read().float().add(update.T if transposed else update, alpha=scale)
