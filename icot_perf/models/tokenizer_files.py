"""Reading a folder's tokenizer, so that the same tokenizer files give the same ids in any folder."""

from pathlib import Path
from typing import Any

import tokenizers
from transformers import AutoTokenizer, LlamaTokenizer, PreTrainedConfig, PreTrainedTokenizerFast

from icot_perf.errors import InputError
from icot_perf.models.locations import read_fields
from icot_perf.models.tokenizer import Tokenizer

_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model")


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _FILES)


def read_tokenizer(folder: Path, trusted: bool = False) -> Tokenizer:
    if not has_tokenizer(folder):  # transformers would build an empty one
        raise InputError(f"{folder} has no tokenizer. Give --base the model that the checkpoint was trained from.")
    try:
        backend = _by_transformers(folder, trusted)
        if (folder / "tokenizer.json").is_file():
            backend = _as_written(folder / "tokenizer.json", backend)
    except Exception as error:  # tokenizers raises bare Exceptions
        raise InputError(f"The tokenizer in {folder} cannot be loaded: {' '.join(str(error).split())[:300]}") from error
    if backend.eos_token_id is None:
        raise InputError(f"The tokenizer in {folder} has no EOS token. Set eos_token in its tokenizer_config.json.")
    return Tokenizer(backend)


def _by_transformers(folder: Path, trusted: bool) -> Any:
    """A SentencePiece model with no settings beside it is Llama's kind, which starts a text with its BOS."""
    if not any((folder / name).is_file() for name in (*_FILES[:2], "tokenizer_config.json")):
        return LlamaTokenizer.from_pretrained(folder, add_bos_token=True)
    is_empty = (folder / "config.json").is_file() and not read_fields(folder / "config.json")
    options = {"config": PreTrainedConfig()} if is_empty else {}
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted, **options)


def _as_written(path: Path, loaded: Any) -> Any:
    """transformers 5 rebuilds the normaliser by a class that it picks from the files beside tokenizer.json.

    So only what that file cannot say is taken from transformers: the special tokens' roles, the chat template, and
    tokens that the other files add.
    """
    own = tokenizers.Tokenizer.from_file(str(path))
    own.no_truncation()
    own.no_padding()
    known = own.get_vocab_size()
    own.add_tokens([token for index, token in sorted(loaded.added_tokens_decoder.items()) if index >= known])
    roles = {role: getattr(loaded, role) for role in ("bos_token", "eos_token", "unk_token", "pad_token")}
    roles = {role: token for role, token in roles.items() if token and own.token_to_id(token) is not None}
    return PreTrainedTokenizerFast(tokenizer_object=own, chat_template=loaded.chat_template, **roles)
