"""Other ways to run a model, as runners, so that the same clock times them and the same gate checks their tokens."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import CompileConfig, GenerationConfig, StaticCache

from icot_perf.engines.runner import Request, Runner
from icot_perf.models.network import Network, load_module


class _Peer(Runner):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def settle(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def logits(self) -> Tensor:
        raise NotImplementedError("a peer shows only its tokens")


class Generate(_Peer):
    """`transformers.generate` as papers run it; or, with `static`, over a static cache under torch.compile."""

    def __init__(self, network: Network, dtype: torch.dtype, device: torch.device, static: bool) -> None:
        super().__init__(device)
        self._module = load_module(network, dtype, device)
        self._module.generation_config = config = GenerationConfig(do_sample=False, pad_token_id=0)  # and no EOS
        # Caches are kept, by their length: with a new one for each call, the graphs could be recorded in the clock.
        self._caches: dict[int, StaticCache] | None = {} if static else None
        if static:
            config.compile_config = CompileConfig(dynamic=False)
            config.compile_config._compile_all_devices = True  # else only on a GPU

    @torch.inference_mode()
    def generate(self, request: Request) -> list[int]:
        ids = torch.tensor([request.prompt_ids], device=self._device)
        options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": request.max_new_tokens}
        if self._caches is not None:
            length = ids.shape[1] + request.max_new_tokens
            if length not in self._caches:
                self._caches[length] = StaticCache(self._module.config, max_cache_len=length)
            self._caches[length].reset()
            options["past_key_values"] = self._caches[length]
        output = self._module.generate(ids, **options)
        return list(output[0, ids.shape[1] :].tolist())


class CTranslate2(_Peer):
    def __init__(self, folder: Path) -> None:
        import ctranslate2

        super().__init__(torch.device("cpu"))
        threads = torch.get_num_threads()
        self._generator = ctranslate2.Generator(str(folder), compute_type="float32", intra_threads=threads)

    def generate(self, request: Request) -> list[int]:
        options = {"max_length": request.max_new_tokens, "include_prompt_in_result": False, "end_token": []}
        (result,) = self._generator.generate_batch([list(map(str, request.prompt_ids))], **options)
        return list(result.sequences_ids[0])


def convert_for_ctranslate2(network: Network, folder: Path) -> None:
    """With a vocabulary in which each id is its own name."""
    from ctranslate2.converters import TransformersConverter

    vocabulary = {str(token): token for token in range(network.vocabulary)}
    names = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "0")
    module = load_module(network, torch.float32, torch.device("cpu"))
    module.config.save_pretrained(folder / "config")
    converter: Any = TransformersConverter(str(folder / "config"))
    converter.load_model = lambda *_, **__: module
    converter.load_tokenizer = lambda *_, **__: SimpleNamespace(get_vocab=lambda: vocabulary, **names)
    converter.convert(str(folder / "model"))
