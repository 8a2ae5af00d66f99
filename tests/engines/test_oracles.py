"""Whole runs against the tokens of each method's original code, and of transformers on real models."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from icot_perf.engines import ENGINES
from icot_perf.profile import profile
from icot_perf.store import read_run
from tests import tiny

pytest.importorskip("triton")

ORACLES = [
    ("four-methods", "icot-si"),
    ("four-methods", "icot-kd"),
    ("four-methods", "codi"),
    ("four-methods", "coconut"),
    ("kd-deep", "icot-kd"),
]


@pytest.mark.parametrize(
    "engine", [pytest.param(name, marks=pytest.mark.oldest if name == "triton" else ()) for name in ENGINES]
)
@pytest.mark.parametrize(("name", "method"), ORACLES)
def test_the_original_codes_ids(name, method, engine, oracles, device, tmp_path):
    folder = oracles / name
    oracle = json.loads((folder / "expected.json").read_text())[method]
    settings = oracle["settings"]
    (row,) = profile(
        model=folder / settings["checkpoint"],
        method=method,
        base=folder / "base",
        task=folder / "problems.txt",
        latents=settings.get("num_latents"),
        lora_alpha=settings.get("lora_alpha"),
        dtype="float32",
        max_new_tokens=24,
        engines=engine,
        device=str(device),
        out=tmp_path,
    ).rows
    found = [(list(sample.prompt_ids), list(sample.token_ids)) for sample in read_run(tmp_path).samples]
    assert found == [(example["prompt_ids"], example["token_ids"]) for example in oracle["examples"]]
    assert (row.examples_per_s is None) == (engine == "triton" and device.type == "cpu")


REAL = [
    ("openai-community/gpt2", "icot-si", "mult_4x4_test.txt"),
    ("openai-community/gpt2", "icot-si", "gsm8k_test.txt"),
    ("HuggingFaceTB/SmolLM2-135M-Instruct", "chat", "gsm8k_test.txt"),
]


@pytest.mark.newest
@pytest.mark.parametrize(("model", "method", "file"), REAL)
def test_real_models_give_transformers_greedy_tokens(model, method, file, reference, tmp_path):
    task = reference / "data" / "paper" / file
    options = {"dtype": "float32", "device": "cpu", "limit": 3, "max_new_tokens": 12, "out": tmp_path}
    report = profile(model=model, method=method, task=task, engines=["hf", "compiled"], **options)
    assert [row.n for row in report.rows] == [3, 3]
    module, tokenizer = (
        AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32),
        AutoTokenizer.from_pretrained(model),
    )
    questions = [line.split("||")[0] for line in task.read_text(encoding="utf-8").splitlines()]
    expected = {}
    for sample in read_run(tmp_path).samples:
        question = questions[sample.example]
        if method == "chat":
            ids = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
        else:
            ids = tokenizer(f" {question} {tokenizer.eos_token}")
        assert list(sample.prompt_ids) == ids["input_ids"]
        if sample.example not in expected:
            expected[sample.example] = tiny.greedy(module, sample.prompt_ids, 12)
        assert list(sample.token_ids) == expected[sample.example][: len(sample.token_ids)]
        assert len(sample.token_ids) == 12 or sample.stop_reason == "eos"
