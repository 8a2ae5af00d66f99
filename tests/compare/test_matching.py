from tests.compare.sides import compared, kinds, run
from tests.runs import make_run, row, turn


def asking(question, label="model", template=(), **fields):
    """A row whose example `i` is question number `question(i)`, which takes that many milliseconds."""
    made = {
        "prompt_ids": lambda example: (*template, question(example)),
        "gold": lambda example: str(question(example)),
        "latency_ms": lambda example: 1 + question(example),
    }
    return row(label, **made | fields)


def test_shuffled_data_is_compared_on_the_shared_examples():
    found = compared(run(asking(lambda i: i)), run(asking(lambda i: 29 - i), data_sha256="b" * 64))
    assert (found.verdict, found.rows[0].latency.examples, kinds(found)) == ("unchanged", 10, ["data"])


def test_another_limit_and_template_still_share_examples():
    new = run(asking(lambda i: i, template=(5, 6), prompt="Q: {question}"), examples=40, data_sha256="b" * 64)
    found = compared(run(asking(lambda i: i)), new)
    assert found.rows[0].latency.examples == 20
    assert set(kinds(found)) == {"data", "settings", "prompts"}


def test_no_shared_example_is_not_comparable_even_where_answers_coincide():
    old = run(asking(lambda i: i, gold="yes"))
    found = compared(old, run(asking(lambda i: 100 + i, gold="yes"), data_sha256="b" * 64))
    assert (found.verdict, kinds(found)[0]) == ("not comparable", "no-shared-examples")
    assert compared(old, run(asking(lambda i: 100 + i), task="5x5")).verdict == "not comparable"


def test_a_renamed_task_or_label_is_a_finding():
    old = run(asking(lambda i: i))
    for new in (run(asking(lambda i: i), task="copy"), run(asking(lambda i: i, "ICoT"))):
        found = compared(old, new)
        assert (found.verdict, len(found.rows)) == ("unchanged", 1)
        assert "name" in kinds(found)


def test_other_rows_on_the_same_examples_are_not_paired():
    found = compared(run(row("a")), run(row("b", weights_sha256="b" * 64, latency_ms=50)))
    assert (found.verdict, kinds(found)) == ("not comparable", ["unmatched", "unmatched"])


def test_engines_tell_rows_apart_only_where_a_run_has_several():
    assert kinds(compared(run(row("model")), run(row("model", engine="triton")))) == ["engine"]
    old = run(row("model"), row("model", engine="compiled", latency_ms=2))
    new = run(row("model", engine="triton", latency_ms=5), row("model"))
    assert {one.name: one.verdict for one in compared(old, new).rows} == {
        "model (hf)": "unchanged",
        "model (compiled)": "not comparable",
        "model (triton)": "not comparable",
    }


def test_groups_may_lie_in_separate_runs_and_share_labels():
    def group(name, ms):
        return turn(row("model", latency_ms=ms), group=name)

    old = make_run(group("small", 10), group("large", 30))
    found = compared(old, [make_run(group("large", 45), folder="a"), make_run(group("small", 10), folder="b")])
    assert {one.group: one.verdict for one in found.rows} == {"small": "unchanged", "large": "regressed"}


def test_an_unfinished_run_is_compared_as_far_as_it_got():
    found = compared(run(), run(rounds_done=3))
    assert found.rows[0].latency.examples == 12
    assert any("unfinished" in note for note in found.notes)


def test_a_smaller_pair_keeps_its_examples_under_another_template():
    def side(**fields):
        runs = (run(asking(lambda i: i, gold="yes", **fields), examples=n, data_sha256=str(n)) for n in (40, 20))
        return [one._replace(pair=str(number)) for number, one in enumerate(runs)]

    latency = compared(side(), side(template=(5, 6))).rows[0].latency
    assert (latency.examples, latency.old_processes) == (20, 2)
