"""What a run takes from an engine: passes as they were counted, and no more than the engine declares."""

import pytest

from icot_perf import RunError, store
from icot_perf.engines import ENGINES
from icot_perf.engines.runner import Engine, Runner
from icot_perf.models.network import load_module
from icot_perf.profile import profile
from tests import tiny

LOOPING = """
from icot_perf.methods import Method

class Looping(Method):
    def think(self, model, prompt):
        model.decoder.prefill(prompt)
        for _ in range(len(prompt.ids) // 4):
            model.decoder.append(model.decoder.last_hidden())
"""


@pytest.fixture
def looping(tmp_path):
    (tmp_path / "looping.py").write_text(LOOPING)
    return f"{tmp_path / 'looping.py'}:Looping"


def test_passes_are_counted_in_the_call(looping, tmp_path):
    options = {"model": "random:tiny", "task": "synthetic:80:3", "limit": 2, "engines": "hf"}
    (row,) = profile(method=looping, out=tmp_path / "run", **options).rows
    assert row.passes_per_example == 23
    assert [sample.passes for sample in store.read_run(tmp_path / "run").samples] == [23, 23]


@pytest.mark.parametrize("engine", ["compiled", "triton"])
def test_padding_does_not_change_the_passes_of_a_method_that_counts_its_ids(engine, looping, device, tmp_path):
    pytest.importorskip("triton")
    (tmp_path / "task.txt").write_text("2*3||6 #### 6\n123*456||56088 #### 56088\n")
    options = {"task": tmp_path / "task.txt", "max_new_tokens": 2, "device": str(device), "out": tmp_path / "run"}
    profile(
        model=tiny.save(tiny.model(), tmp_path / "gpt2"), method=looping, engines=["hf", engine], pdl=False, **options
    )
    samples = store.read_run(tmp_path / "run").samples
    assert sorted((len(one.prompt_ids), one.passes) for one in samples) == [(6, 3), (6, 3), (10, 4), (10, 4)]
    assert len({(one.example, one.token_ids) for one in samples}) == 2


def plain_engine(change=lambda tokens: tokens):
    class Generating(Runner):
        def generate(self, request):
            return change(tiny.greedy(self.module, request.prompt_ids, request.max_new_tokens))

    class Plain(Engine):
        def load(self, network, dtype):
            return load_module(network, dtype, self.device)

        def runner(self, loaded, extras, workload):
            runner = Generating()
            runner.module = loaded[0]
            return runner

    return Plain


PAIR = {"model": "random:tiny", "baseline": "random:tiny", "task": "synthetic:5:3", "limit": 3, "device": "cpu"}


def test_an_engine_that_offers_only_ids_runs_a_row(tmp_path, monkeypatch):
    monkeypatch.setitem(ENGINES, "plain", plain_engine())
    monkeypatch.setattr("icot_perf.measuring.trace._traced", [])
    _, row = profile(engines="plain", trace=True, out=tmp_path, **PAIR).rows
    assert (row.n, row.failure, row.passes_per_example) == (3, None, 3)
    assert row.speed_normalized > 0
    run = store.read_run(tmp_path)
    record = run.manifest.turns[0].rows[1]
    assert (record.phases, record.trace, record.parity_before.logit_error) == (None, None, None)
    assert (record.parity_before.tokens, {sample.passes for sample in run.samples}) == (9, {None})


@pytest.mark.parametrize("wrong", [lambda token: (token + 1) % 512, lambda token: 512])
def test_its_tokens_still_meet_the_gate(wrong, tmp_path, monkeypatch):
    monkeypatch.setitem(ENGINES, "plain", plain_engine(lambda tokens: [*tokens[:-1], wrong(tokens[-1])]))
    with pytest.raises(RunError, match=r"diverges from transformers|outside the vocabulary"):
        profile(engines="plain", out=tmp_path, **PAIR)
