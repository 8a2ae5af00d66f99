"""From a name that the user gave to the files and the config behind it."""

import os
from pathlib import Path
from typing import Any

from huggingface_hub.errors import (
    GatedRepoError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from transformers import CONFIG_MAPPING, PreTrainedConfig

from icot_perf.errors import InputError
from icot_perf.models import hub
from icot_perf.models.tensors import read_json

# How the model's author last ran it. Kept, they would slow the `hf` engine or ask for packages that no engine uses.
_RUN_OPTIONS = ("attn_implementation", "_attn_implementation", "output_attentions", "output_hidden_states")


def locate(name: str, *, weights: bool, remedy: str = "Check the path or the id.", code: bool = False) -> Path:
    """A local path as it is; a hub id downloaded, with one form of its weights and its code if they are wanted."""
    path = Path(name).expanduser()
    if name and os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        return path
    if (on_hub := hub.parse(name)) is None or ("/" in on_hub.id and Path(on_hub.id).parent.is_dir()):
        raise InputError(f"{name or 'An empty model name'} does not exist. {remedy}")
    return _from_hub(name, on_hub, weights=weights, remedy=remedy, code=code)


def locate_base(name: str, *, weights: bool, remedy: str) -> Path:
    """As `locate`, for a name that a checkpoint stores. The ICoT authors' checkpoint of gpt2 is itself named gpt2."""
    config = Path(name, "config.json")
    if (on_hub := hub.parse(name)) and config.is_file() and "base_model" in read_json(config):
        return _from_hub(name, on_hub, weights=weights, remedy=remedy)
    return locate(name, weights=weights, remedy=remedy)


def _from_hub(name: str, on_hub: hub.HubName, *, weights: bool, remedy: str, code: bool = False) -> Path:
    try:
        return hub.download(on_hub, weights=weights, code=code)
    except InputError:
        raise
    except GatedRepoError as error:
        raise InputError(f"{name} is gated. Accept its terms on the hub, and log in with `hf auth login`.") from error
    except Exception as error:  # the hub's and its HTTP client's errors share no base
        why = "it is not in the cache, and the hub is out of reach or refused it"
        if isinstance(error, RepositoryNotFoundError):
            why = "the hub has no such model, or it is private"
        elif isinstance(error, RevisionNotFoundError):
            why = f"{on_hub.id} has no revision {on_hub.revision}"
        elif not isinstance(error, LocalEntryNotFoundError):
            why = f"the download failed ({type(error).__name__}: {' '.join(str(error).split())[:200]})"
        raise InputError(f"{name} is not a local path, and {why}. {remedy}") from error


def build_config(fields: dict[str, Any], where: object, config_class: Any = None) -> PreTrainedConfig:
    kind = fields.get("model_type")
    if fields.get("quantization_config"):
        raise InputError(f"{where} has a quantization_config, which no engine implements. Give unquantised weights.")
    kept = {option: value for option, value in fields.items() if option not in _RUN_OPTIONS}
    try:
        config: PreTrainedConfig = (config_class or CONFIG_MAPPING[str(kind)]).from_dict(kept)
    except Exception as error:  # each config class validates in its own way
        raise InputError(f"{where} is not a valid {kind} config: {' '.join(str(error).split())}") from error
    return config


def read_fields(path: Path) -> dict[str, Any]:
    """A JSON file's, or none if it is missing or empty."""
    return dict(read_json(path)) if path.is_file() and path.read_bytes().strip() else {}
