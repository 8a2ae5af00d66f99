"""A network's tensors in the one form that the fast engines take."""

import torch

from icot_perf.models.architectures import ARCHITECTURES
from icot_perf.models.network import Network
from icot_perf.models.weights import Copier, Weights

META = torch.device("meta")


def pack(network: Network, dtype: torch.dtype, device: torch.device = META) -> Weights:
    """On the meta device nothing is read, and the result has only the shapes."""
    architecture = ARCHITECTURES[network.config.model_type]
    weights = architecture.pack(network.config, Copier(network.tensors, dtype, device))
    order = network.block_order or range(len(weights.blocks))
    return weights._replace(blocks=tuple(weights.blocks[index] for index in order))
