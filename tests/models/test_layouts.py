import json
import shutil

import pytest
import torch
from safetensors.torch import save_file as save_safetensors

from icot_perf.errors import InputError
from icot_perf.models.layouts import open_checkpoint
from tests import tiny
from tests.models.saving import assert_same_model, coconut_state, edit_json, prefixed, save_file, save_icot

GROWN = tiny.VOCABULARY + 3


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_sharded_folder_and_icot_layout(architecture, tmp_path, chatter):
    module, other = tiny.model(architecture), tiny.model(architecture, seed=1)
    other.save_pretrained(tmp_path / "base", max_shard_size="100KB")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    folder = save_icot(prefixed("base_model.", module.state_dict()), tmp_path / "icot", str(tmp_path / "base"))
    assert len(list(tmp_path.glob("base/model-*"))) > 1
    chatter()
    assert_same_model(open_checkpoint(str(tmp_path / "base")), other)
    assert_same_model(checkpoint := open_checkpoint(folder), module)
    assert checkpoint.parameters == module.num_parameters()
    assert not chatter()


def test_sharded_pickles_and_a_lost_shard(base, tmp_path):
    module = tiny.model()
    state = module.state_dict()
    shards = {name: f"part{index % 2}.bin" for index, name in enumerate(state)}
    for shard in set(shards.values()):
        torch.save({name: state[name] for name in state if shards[name] == shard}, tmp_path / shard)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
    assert_same_model(open_checkpoint(str(tmp_path), base=base), module)
    (tmp_path / "part1.bin").unlink()
    with pytest.raises(InputError, match=r"part1\.bin is missing"):
        open_checkpoint(str(tmp_path), base=base)


@pytest.mark.parametrize("wrapper", ["", "module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module."])
def test_a_bare_state_dict(wrapper, base, tmp_path):
    module = tiny.model()
    path = save_file(prefixed(wrapper, module.state_dict()), tmp_path / "checkpoint_3")
    assert_same_model(open_checkpoint(path, base=base), module)


def test_a_headless_state_dict(base, tmp_path):
    module = tiny.model()
    torch.save(module.transformer.state_dict(), tmp_path / "old.bin")
    assert_same_model(open_checkpoint(str(tmp_path / "old.bin"), base=base), module)


def test_icot_with_grown_positions_old_buffers_and_its_own_head(base, tmp_path):
    module = tiny.model(max_position_embeddings=150, tie_word_embeddings=False)
    buffers = {
        "transformer.h.0.attn.bias": torch.ones(1, 1, 9, 9).bool(),
        "transformer.h.0.attn.masked_bias": -torch.ones(()),
    }
    checkpoint = open_checkpoint(
        save_icot(prefixed("base_model.", module.state_dict() | buffers), tmp_path / "m", base)
    )
    assert checkpoint.network.context == 150
    assert_same_model(checkpoint, module)


def test_icot_with_a_whole_config(base, tmp_path):
    module = tiny.model("gpt2-wide-head")
    state = prefixed("base_model.", module.state_dict())
    folder = save_icot(state, tmp_path / "m", module.config.to_dict(), tokenizer_name=base)
    assert_same_model(open_checkpoint(folder), module)


def test_a_base_out_of_reach_is_replaced_by_the_flag(base, tmp_path):
    module = tiny.model()
    folder = save_icot(prefixed("base_model.", module.state_dict()), tmp_path / "m", "/their/disk/gpt2")
    with pytest.raises(InputError, match=r"/their/disk/gpt2 does not exist.*--base"):
        open_checkpoint(folder)
    assert_same_model(open_checkpoint(folder, base=base), module)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"transformer.h.1.attn.c_attn.bias": None}, r"missing: transformer\.h\.1\.attn\.c_attn\.bias\)"),
        ({"transformer.h.2.ln_1.weight": torch.ones(96)}, r"unknown: transformer\.h\.2\.ln_1\.weight\)"),
        ({"transformer.ln_f.bias": torch.ones(95)}, r"misshapen: transformer\.ln_f\.bias is \[95\], not \[96\]"),
        ({"transformer.ln_f.bias": torch.ones(96).char()}, r"not floating-point: transformer\.ln_f\.bias"),
    ],
)
@pytest.mark.parametrize(
    ("kind", "prefix"), [("plain", ""), ("plain", "base_model."), ("coconut", "base_causallm."), ("codi", "codi.")]
)
def test_every_key_is_accounted_for(change, message, kind, prefix, base, tmp_path):
    state = tiny.model(vocab_size=tiny.VOCABULARY if kind == "plain" else GROWN).state_dict() | change
    path = save_file({prefix + name: value for name, value in state.items() if value is not None}, tmp_path / "m")
    with pytest.raises(InputError, match=message):
        open_checkpoint(path, base=base, kind=kind)


def test_coconut_and_sim_cot(base, tmp_path):
    module = tiny.model(vocab_size=GROWN)
    state = coconut_state(module) | {"expainable_llm.lm_head.weight": torch.ones(2)}
    assert_same_model(open_checkpoint(save_file(state, tmp_path / "a"), base=base, kind="coconut"), module)
    with pytest.raises(InputError, match=r"unknown: stray\.weight"):
        open_checkpoint(save_file(state | {"stray.weight": torch.ones(1)}, tmp_path / "b"), base=base, kind="coconut")


def test_sim_cot_on_codi(oracles, tmp_path):
    folder = oracles / "four-methods"
    state = torch.load(folder / "codi/pytorch_model.bin")
    state |= {f"{prefix}.weight": torch.ones(2) for prefix in ("decoder.lm_head", "pj_in", "pj_out")}
    save_safetensors({name: tensor.clone() for name, tensor in state.items()}, tmp_path / "model.safetensors")
    own, plain = (
        open_checkpoint(str(path), kind="codi", base=str(folder / "base"), lora_alpha=2)
        for path in (tmp_path, folder / "codi")
    )
    assert own.extras.keys() == plain.extras.keys() and own.parameters == plain.parameters
    with pytest.raises(InputError, match="--lora-alpha"):
        open_checkpoint(str(tmp_path), kind="codi", base=str(folder / "base"))


@pytest.mark.parametrize(
    ("path", "actual", "named"),
    [
        ("icot-si", "plain", "icot-si"),
        ("icot-kd", "icot-kd", "icot-kd"),
        ("icot-kd/student", None, "icot-kd, on the folder"),
        ("coconut/checkpoint_1", "coconut", "coconut"),
        ("codi", "codi", "codi"),
    ],
)
def test_the_wrong_method_names_the_right_one(path, actual, named, oracles):
    for kind in {"plain", "icot-kd", "coconut", "codi"} - {actual}:
        with pytest.raises(InputError, match=f"Use the method {named}"):
            open_checkpoint(str(oracles / "four-methods" / path), kind=kind)


def test_half_of_icot_kd(oracles, tmp_path):
    shutil.copytree(oracles / "kd-deep/icot-kd/student", tmp_path / "student")
    with pytest.raises(InputError, match="has no emulator/"):
        open_checkpoint(str(tmp_path), kind="icot-kd")


def test_what_is_not_stored_is_asked_for(tmp_path):
    with pytest.raises(InputError, match="--base"):
        open_checkpoint(save_file(coconut_state(tiny.model(vocab_size=GROWN)), tmp_path / "m"), kind="coconut")
    tiny.model().save_pretrained(tmp_path / "bare")
    with pytest.raises(InputError, match=r"has no tokenizer.*--base"):
        open_checkpoint(str(tmp_path / "bare"))


def test_code_in_a_pickle_never_runs(base, tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with pytest.raises(InputError, match="never run"):
        open_checkpoint(save_file({"weight": Touch()}, tmp_path / "m"), base=base)
    assert not (tmp_path / "ran").exists()


def test_remote_code_never_runs_unasked(tmp_path):
    module = tiny.model("llama")
    tiny.save(module, tmp_path)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_json(tmp_path / "config.json", auto_map=dict.fromkeys(["AutoConfig", "AutoModelForCausalLM"], "own.Own"))
    edit_json(tmp_path / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Own", "own.Own"]})
    assert_same_model(open_checkpoint(str(tmp_path)), module)
    edit_json(tmp_path / "config.json", model_type="own")
    with pytest.raises(InputError, match="--trust-remote-code runs"):
        open_checkpoint(str(tmp_path))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a checkpoint"),
        (b"1 2 * 3 4||#### 5", "not a checkpoint"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_files_that_are_not_checkpoints(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        open_checkpoint(str(tmp_path))


def test_other_things_that_are_not_checkpoints(base, tmp_path):
    with pytest.raises(InputError, match="it holds nothing"):
        open_checkpoint(str(tmp_path))
    with pytest.raises(InputError, match="does not exist"):
        open_checkpoint(str(tmp_path / "typo"))
    with pytest.raises(InputError, match="entry 'model' is not a named tensor"):
        open_checkpoint(save_file({"model": {"a": torch.ones(1)}, "epoch": 3}, tmp_path / "m"), base=base)
    save_file(tiny.model().state_dict(), tmp_path / "cut")
    (tmp_path / "cut").write_bytes((tmp_path / "cut").read_bytes()[:50_000])
    with pytest.raises(InputError, match="is damaged"):
        open_checkpoint(str(tmp_path / "cut"), base=base)
