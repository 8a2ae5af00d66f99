"""Every released flag is still accepted."""

import pytest

from tests.released.pinning import losses, printed, python_m, released

FLAGS = released("flags")  # of each verb; one that takes a value has an example of it, as --limit=2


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


def test_the_flags_of_a_pair_give_the_same_plan(models, capsys):
    flags = [
        *("--model", "four-methods/codi", "--method", "codi", "--latents", 2, "--lora-alpha", 2),
        *("--prompt", r"{question}\n", "--marker", "=", "--eos-count", 3),
        *("--baseline", "four-methods/icot-si", "--baseline-method", "pause", "--pause-token", 5),
        *("--baseline-prompt", "Q: {question}", "--baseline-marker", "", "--baseline-eos-count", 1),
        *("--baseline-timing-only", "--base", "four-methods/base", "--max-new-tokens", 40, "--rule", "exact"),
        *("--task", "mult:2", "--limit", 5, "--seed", 3, "--rounds", 2),
        *("--engine", "hf", "--dtype", "bfloat16", "--device", "cpu"),
    ]
    assert losses(released("pair-plan"), printed(capsys, "profile", *flags, "--dry-run", "--json")) == []


@pytest.mark.parametrize(
    ("new", "code"), [("processes-regressed", 1), ("interrupted", 125), ("absent", 125)], ids=["bad", "other", "absent"]
)
def test_bisect_exits_as_git_wants(new, code, home, capsys):
    assert python_m(capsys, "icot_perf.compare", "runs/processes", f"runs/{new}", "--bisect").code == code
