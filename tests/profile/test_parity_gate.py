"""A wrong engine must never yield a table, and rounding must never stop a right one."""

import pytest
import torch

from icot_perf.engines import ENGINES
from icot_perf.engines.hf import HfEngine, HfRunner
from icot_perf.errors import InputError, ParityError
from icot_perf.profile import profile
from icot_perf.report import report
from icot_perf.score import score
from icot_perf.store import read_manifest
from tests import tiny


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny.save(tiny.model(), tmp_path_factory.mktemp("gpt2"))


def run(checkpoint, out, engine="compiled", **options):
    defaults = {"task": "mult:2", "limit": 4, "max_new_tokens": 3, "device": "cpu", "threads": 1}
    return profile(model=checkpoint, engines=engine, out=out, **defaults | options)


def pose_as_compiled(monkeypatch, change_weights=None, change_tokens=None):
    """transformers under a fast engine's name, with a fault. `change_tokens` spares the calls that the gate watches."""

    class Runner(HfRunner):
        def generate(self, request):
            watched = self.observer.__name__ == "keep_logits"
            tokens = super().generate(request)
            return change_tokens(tokens) if change_tokens and not watched else tokens

    class Engine(HfEngine):
        is_reference = False

        def load(self, network, dtype):
            module = super().load(network, dtype)
            if change_weights:
                change_weights(module)
            return module

        def runner(self, loaded, extras, workload):
            runner = super().runner(loaded, extras, workload)
            runner.__class__ = Runner
            return runner

    monkeypatch.setitem(ENGINES, "compiled", Engine)


def assert_no_table(folder):
    for verb in (report, score):
        with pytest.raises(InputError, match="failed the parity gate"):
            verb(folder)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs the interpreter")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_real_kernels_pass_and_a_wrong_one_stops_the_run(checkpoint, tmp_path, monkeypatch, dtype):
    pytest.importorskip("triton")
    from icot_perf.engines import triton_decoder
    from tests.kernels.planting import planted

    (row,) = run(checkpoint, tmp_path / "right", "triton", dtype=dtype, limit=1).rows
    assert (row.n, row.examples_per_s, row.latency_p50_ms) == (1, None, None)
    record = read_manifest(tmp_path / "right").turns[0].rows[0]
    assert 0 < record.parity_before.logit_error <= record.parity_before.allowed_logit_error
    assert record.parity_after.tokens == 3

    monkeypatch.setattr(
        triton_decoder, "attend", planted(tmp_path, "attend", "query = SCALE *", "query = 2 * SCALE *").attend
    )
    with pytest.raises(
        ParityError, match=r"on triton diverges .* generated token 1 of example 0: it picked id \d+ .* margin"
    ):
        run(checkpoint, tmp_path / "wrong", "triton", dtype=dtype, limit=1)
    assert (tmp_path / "wrong" / "samples.jsonl").read_bytes() == b""
    assert_no_table(tmp_path / "wrong")


def test_wrong_logits_stop_the_run_even_where_the_tokens_agree(checkpoint, tmp_path, monkeypatch):
    def scale_logits(module):
        module.transformer.ln_f.weight *= 1.001
        module.transformer.ln_f.bias *= 1.001

    pose_as_compiled(monkeypatch, change_weights=scale_logits)
    with pytest.raises(ParityError, match="margin of 0, and its logits are off"):
        run(checkpoint, tmp_path)


def test_a_fault_in_the_timed_calls_alone_is_caught_afterwards(checkpoint, tmp_path, monkeypatch):
    pose_as_compiled(monkeypatch, change_tokens=lambda tokens: [*tokens[:-1], (tokens[-1] + 1) % 200])
    with pytest.raises(ParityError, match="generated token 2"):
        run(checkpoint, tmp_path)
    assert read_manifest(tmp_path).turns[0].rounds_done == 4
    assert_no_table(tmp_path)


def test_stopping_at_the_wrong_token_is_caught(checkpoint, tmp_path, monkeypatch):
    pose_as_compiled(monkeypatch, change_tokens=lambda tokens: tokens[:2])
    with pytest.raises(ParityError, match="against its stop rule"):
        run(checkpoint, tmp_path)
    assert_no_table(tmp_path)


def test_a_tie_may_go_either_way(tmp_path, monkeypatch):
    module = tiny.model(tie_word_embeddings=False)
    module.lm_head.weight[128:256] = module.lm_head.weight[:128]
    module.lm_head.weight[256] = 0
    pose_as_compiled(monkeypatch, change_tokens=lambda tokens: [*tokens[:-1], tokens[-1] ^ 128])
    assert run(tiny.save(module, tmp_path / "twins"), tmp_path / "run").rows[0].n == 4
    assert read_manifest(tmp_path / "run").turns[0].rows[0].parity_after.near_ties == 4
