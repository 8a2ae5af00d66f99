"""Other ways to run a model, as engines that offer only prompt ids to generated ids."""

import tempfile
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import CompileConfig, GenerationConfig, StaticCache

from icot_perf.engines.runner import Engine, Request, Runner, Workload
from icot_perf.launching.worker import Worker
from icot_perf.models.layouts import open_checkpoint
from icot_perf.models.network import Network, load_module


class Generate(Engine):
    """`transformers.generate` as papers run it."""

    def load(self, network: Network, dtype: torch.dtype) -> Any:
        module = load_module(network, dtype, self.device)
        module.generation_config = GenerationConfig(do_sample=False, pad_token_id=0)  # and no EOS
        return module

    def runner(self, loaded: Sequence[Any], extras: Mapping[str, Tensor], workload: Workload) -> Runner:
        return _GenerateRunner(loaded[0], None)


class GenerateStatic(Generate):
    """The same over a static cache, under torch.compile."""

    def runner(self, loaded: Sequence[Any], extras: Mapping[str, Tensor], workload: Workload) -> Runner:
        config: Any = CompileConfig(dynamic=False)
        loaded[0].generation_config.compile_config = config
        config._compile_all_devices = True  # else only on a GPU
        # One cache serves every call: with a new one, the graphs could be recorded in the clock.
        runner = _GenerateRunner(loaded[0], StaticCache(loaded[0].config, max_cache_len=workload.positions))
        for _ in range(3):  # they are recorded on the third
            runner.generate(Request((0,) * max(workload.prompt_lengths), min(4, workload.max_new_tokens), 0, 0))
        return runner


class _GenerateRunner(Runner):
    def __init__(self, module: Any, cache: StaticCache | None) -> None:
        super().__init__()
        self._module, self._cache = module, cache

    @torch.inference_mode()
    def generate(self, request: Request) -> list[int]:
        ids = torch.tensor([request.prompt_ids], device=self._module.device)
        options: dict[str, Any] = {"attention_mask": torch.ones_like(ids), "max_new_tokens": request.max_new_tokens}
        if self._cache is not None:
            self._cache.reset()
            options["past_key_values"] = self._cache
        return list(self._module.generate(ids, **options)[0, ids.shape[1] :].tolist())


class CTranslate2(Engine):
    def obstacle(self, networks: Sequence[Network], dtype: torch.dtype) -> str | None:
        if find_spec("ctranslate2") is None:
            return "it is missing (pip install ctranslate2)"
        return None if self.device.type == "cpu" and dtype == torch.float32 else "it is compared on a CPU in float32"

    def load(self, network: Network, dtype: torch.dtype) -> Any:
        import ctranslate2

        with tempfile.TemporaryDirectory() as folder, Worker() as worker:  # converting must not count as its memory
            worker.call(_convert, network.name, Path(folder))
            threads = torch.get_num_threads()
            return ctranslate2.Generator(f"{folder}/model", compute_type="float32", intra_threads=threads)

    def runner(self, loaded: Sequence[Any], extras: Mapping[str, Tensor], workload: Workload) -> Runner:
        return _CTranslate2Runner(loaded[0])


class _CTranslate2Runner(Runner):
    def __init__(self, generator: Any) -> None:
        super().__init__()
        self._generator = generator

    def generate(self, request: Request) -> list[int]:
        options = {"max_length": request.max_new_tokens, "include_prompt_in_result": False, "end_token": []}
        (result,) = self._generator.generate_batch([list(map(str, request.prompt_ids))], **options)
        return list(result.sequences_ids[0])


def _convert(model: str, folder: Path) -> None:
    """With a vocabulary in which each id is its own name."""
    from ctranslate2.converters import TransformersConverter

    network = open_checkpoint(model).network
    vocabulary = {str(token): token for token in range(network.vocabulary)}
    names = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "0")
    module = load_module(network, torch.float32, torch.device("cpu"))
    module.config.save_pretrained(folder / "config")
    converter: Any = TransformersConverter(str(folder / "config"))
    converter.load_model = lambda *_, **__: module
    converter.load_tokenizer = lambda *_, **__: SimpleNamespace(get_vocab=lambda: vocabulary, **names)
    converter.convert(str(folder / "model"))


PEERS: dict[str, type[Engine]] = {"generate": Generate, "generate-static": GenerateStatic, "ctranslate2": CTranslate2}
