"""Prompts and assumed lengths, against the published formats and real tokenizers."""

import json
from statistics import fmean

import pytest
from transformers import AutoTokenizer, LlamaTokenizer

from icot_perf.errors import InputError
from tests import tiny
from tests.models.saving import prepared_row

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


def hub_tokenizer(name, tmp_path_factory):
    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip(f"the hub is out of reach, and {name} is not cached")
    tokenizer.save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    return tokenizer, str(folder)


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return hub_tokenizer(GPT2, tmp_path_factory)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save(tiny.model(), tmp_path_factory.mktemp("model"))


def task(tmp_path, question, answer="18"):
    (tmp_path / "task.jsonl").write_text(json.dumps({"question": question, "cot": "9+9", "answer": answer}))
    return tmp_path / "task.jsonl"


def lengths(row):
    return {(len(request.prompt_ids), request.max_new_tokens) for request in row.requests}


LENGTHS = [(4, 11, 13, 60), (5, 13, 15, 90), (7, 17, 19, 168), (9, 21, 23, 270), (11, 25, 27, 396)]


@pytest.mark.parametrize(("digits", "prompt", "implicit", "explicit"), LENGTHS)
@pytest.mark.parametrize("real", [False, True])
def test_lengths_on_multiplication(real, digits, prompt, implicit, explicit, request):
    base = request.getfixturevalue("gpt2")[1] if real else None
    for method, generated in (("icot-si", implicit), ("explicit-cot", explicit)):
        assert lengths(prepared_row("random:gpt2", f"mult:{digits}", 5, method=method, base=base)) == {
            (prompt, generated)
        }


@pytest.mark.parametrize("method", ["icot-kd", "icot-hub-mult", "coconut-no-cot", "coconut-cot", "codi-no-cot"])
def test_synthetic_ids_are_as_many_as_gpt2s_in_other_formats(method, gpt2):
    real, synthetic = (prepared_row("random:gpt2", "mult:4", method=method, base=base) for base in (gpt2[1], None))
    assert lengths(real) == lengths(synthetic)


@pytest.mark.parametrize(("method", "mean", "most"), [("icot-si", 6.1, 8), ("explicit-cot", 31.8, 88)])
def test_lengths_on_gsm8k(method, mean, most, gpt2, reference):
    requests = prepared_row(
        "random:gpt2", reference / "data/paper/gsm8k_test.txt", None, method=method, base=gpt2[1]
    ).requests
    prompts, outputs = [len(each.prompt_ids) for each in requests], [each.max_new_tokens for each in requests]
    assert (round(fmean(prompts), 1), max(prompts), round(fmean(outputs), 1), max(outputs)) == (58.5, 184, mean, most)


def test_the_papers_prompt(gpt2, tmp_path):
    row = prepared_row("random:gpt2", task(tmp_path, "7 6 9 2 * 1 6 3 6"), base=gpt2[1])
    assert row.requests[0].prompt_ids == (767, 718, 860, 362, 1635, 352, 718, 513, 718, 220, 50256)


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("add_eos_token", [False, True])
@pytest.mark.parametrize(("method", "chain"), [("icot-si", ""), ("explicit-cot", " 9+9 ")])
def test_a_mistral_style_tokenizer_cuts_the_training_text(method, chain, add_eos_token, legacy, tmp_path):
    pieces = ["<unk>", "<s>", "</s>", *"▁0123456789*+#", "▁▁", "▁#", "##"]
    vocabulary, merges = {piece: index for index, piece in enumerate(pieces)}, [("▁", "▁"), ("▁", "#"), ("#", "#")]
    LlamaTokenizer(vocabulary, merges, add_bos_token=True, add_eos_token=add_eos_token, legacy=legacy).save_pretrained(
        tmp_path
    )
    ids = AutoTokenizer.from_pretrained(tmp_path).encode(f" 3 * 6 </s>{chain}</s> #### 18 </s>")
    ids, cut = ids[: len(ids) - add_eos_token], ids.index(2) + 1
    (request,) = prepared_row("random:tiny", task(tmp_path, "3 * 6"), method=method, base=str(tmp_path)).requests
    assert ids[0] == 1 and list(request.prompt_ids) == ids[:cut] and request.max_new_tokens == len(ids) - cut


@pytest.mark.parametrize(
    ("row", "prompt", "eos_count"),
    [
        ({}, f" a   {{eos}} {tiny.EOS}", 2),
        ({"method": "icot-hub-mult"}, "a   {eos} =", 1),
        ({"method": "icot-hub-math"}, f"a {{eos}} {tiny.EOS}", 1),
        ({"method": "coconut-cot"}, "a   {eos}\n", 1),
        ({"method": "codi-no-cot"}, "a  {eos}", 1),
        ({"method": "pause", "latents": 3, "pause_token": "."}, f" a   {{eos}} {tiny.EOS}...", 2),
        ({"method": "pause", "latents": 1, "pause_token": 0}, f" a   {{eos}} {tiny.EOS}!", 2),
        ({"prompt": r"\boxed{} {question}{eos}", "eos_count": 3}, rf"\boxed{{}} a   {{eos}}{tiny.EOS}", 3),
    ],
)
def test_formats(row, prompt, eos_count, model, tmp_path):
    (request,) = prepared_row(model, task(tmp_path, "a   {eos}"), **row).requests
    assert (list(request.prompt_ids), request.eos_count) == (tiny.tokenizer().encode(prompt), eos_count)


@pytest.mark.parametrize(
    ("token", "message"), [(None, "needs --pause-token"), ("<p>", "is 3 tokens"), (257, "outside"), (-1, "outside")]
)
def test_a_bad_pause_token(token, message, model):
    with pytest.raises(InputError, match=message):
        prepared_row(model, method="pause", latents=2, pause_token=token)


def test_chat_is_the_tokenizers_own_template(tmp_path, tmp_path_factory):
    tokenizer, folder = hub_tokenizer(SMOL, tmp_path_factory)
    (request,) = prepared_row("random:gpt2", task(tmp_path, "What is 9+9?"), method="chat", base=folder).requests
    expected = tokenizer.apply_chat_template([{"role": "user", "content": "What is 9+9?"}], add_generation_prompt=True)
    assert list(request.prompt_ids) == expected["input_ids"] and tokenizer.decode(request.eos_id) == "<|im_end|>"


def test_chat_stops_at_the_end_of_the_turn(tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<|end|>"], special_tokens=True)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}{{ eos_token }}"
    tokenizer.save_pretrained(tmp_path)
    assert prepared_row("random:tiny", method="chat", base=str(tmp_path)).requests[0].eos_id == 257
    tokenizer.chat_template = "{{ raise_exception('a system turn must come first') }}"
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="a system turn must come first"):
        prepared_row("random:tiny", method="chat", base=str(tmp_path))
