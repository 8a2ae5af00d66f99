"""Every released flag is still accepted."""

import pytest

from tests.released.pinning import FORMAT1, FORMAT2, RELEASES, losses, only, printed, python_m, released

ADDED = [released(release, "flags") for release in RELEASES]  # a flag that takes a value has one, as --limit=2
FLAGS = {verb: [flag for added in ADDED for flag in added.get(verb, [])] for verbs in ADDED for verb in verbs}
PAIRS = {
    FORMAT1: [
        *("--model", "four-methods/codi", "--method", "codi", "--latents", 2, "--lora-alpha", 2),
        *("--prompt", r"{question}\n", "--marker", "=", "--eos-count", 3),
        *("--baseline", "four-methods/icot-si", "--baseline-method", "pause", "--pause-token", 5),
        *("--baseline-prompt", "Q: {question}", "--baseline-marker", "", "--baseline-eos-count", 1),
        *("--baseline-timing-only", "--base", "four-methods/base", "--max-new-tokens", 40, "--rule", "exact"),
        *("--task", "mult:2", "--limit", 5, "--seed", 3, "--rounds", 2),
        *("--engine", "hf", "--dtype", "bfloat16", "--device", "cpu"),
    ],
    FORMAT2: [
        *("--model", "four-methods/base", "--method", "own_code.py:Sampled"),
        *("--set", "temperature=0.5", "--set", "top_k=3"),
        *("--model-class", "own_code.py:Negated", "--trust-remote-code", "--stop", r"\n", "--stop", "Q:"),
        *("--baseline", "four-methods/base", "--baseline-model-class", "transformers:GPT2LMHeadModel"),
        *("--baseline-method", "few-shot", "--system", "Add.", "--shots", "table.jsonl", "--shot-count", 1),
        *("--task", "table.jsonl", "--question", "{sum.text}", "--answer", "{results.0}", "--max-new-tokens", 8),
        *("--interleave", "round", "--engine", "hf", "--device", "cpu"),
    ],
}


@pytest.mark.parametrize("verb", FLAGS)
def test_every_flag_is_known(verb, capsys):
    """--help ends the command once its flags are parsed, and an unknown flag ends it before that."""
    for command in ([f"icot_perf.{verb}"], ["icot_perf", verb]):
        ended = python_m(capsys, *command, "--help", *FLAGS[verb])
        assert ended.code == 0, ended.err
        refused = python_m(capsys, *command, "--help", *FLAGS[verb], "--never-released")
        assert refused.code == (128 if "--bisect" in FLAGS[verb] else 2)


@pytest.mark.parametrize("verb", FLAGS)
def test_no_switch_needs_a_value(verb, capsys):
    switches = [flag for flag in FLAGS[verb] if "=" not in flag]
    assert [flag for flag in switches if python_m(capsys, f"icot_perf.{verb}", "--help", flag).code] == []


def test_the_flags_of_a_pair_give_the_same_plan(release, models, capsys):
    found = printed(capsys, "profile", *PAIRS[release], "--dry-run", "--json")
    assert losses(released(release, "pair-plan"), found) == []


@only(FORMAT1)
@pytest.mark.parametrize(
    ("new", "code"), [("processes-regressed", 1), ("interrupted", 125), ("absent", 125)], ids=["bad", "other", "absent"]
)
def test_bisect_exits_as_git_wants(new, code, home, capsys):
    assert python_m(capsys, "icot_perf.compare", "runs/processes", f"runs/{new}", "--bisect").code == code
