import pytest

from icot_perf.errors import InputError
from icot_perf.planning.rows import prepare
from icot_perf.records.study import Group, Row, Settings, Study
from icot_perf.studies.options import DEMO
from tests import tiny
from tests.models.saving import generate, prepared_row


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """With 128 positions and one token a byte, so a prompt is three more than its question."""
    return tiny.save(tiny.model(), tmp_path_factory.mktemp("model"))


def task(tmp_path, *questions):
    (tmp_path / "task.txt").write_text("".join(f"{question}||chain #### 1\n" for question in questions))
    return tmp_path / "task.txt"


def test_an_output_ends_where_the_context_does(model, tmp_path):
    row = prepared_row(model, task(tmp_path, "q" * 100, "q" * 124), eos_count=99)
    assert [len(tokens) for tokens in generate(row)] == [25, 1]


@pytest.mark.parametrize(
    ("length", "row"),
    [(125, {}), (120, {"timing_only": True}), (120, {"method": "pause", "latents": 5, "pause_token": 1})],
)
def test_a_prompt_that_does_not_fit_is_named(length, row, model, tmp_path):
    with pytest.raises(InputError, match=r"Row 'row'.*line 2 does not fit the model's context of 128"):
        prepared_row(model, task(tmp_path, "short", "q" * length), **row)


def test_hidden_passes_take_positions():
    prepared_row("random:tiny", "synthetic:1000:17", method="codi", latents=5)  # and CODI's begin and end: 1024
    with pytest.raises(InputError, match="does not fit"):
        prepared_row("random:tiny", "synthetic:1000:17", method="codi", latents=6)


def test_synthetic_ids_are_in_the_models_vocabulary(tmp_path):
    (request,) = prepared_row(tiny.save(tiny.model(vocab_size=50), tmp_path), "synthetic:40:7", 1).requests
    assert (len(request.prompt_ids), request.max_new_tokens, request.eos_count) == (40, 7, 0)
    assert max(request.prompt_ids) < 50
    with pytest.raises(InputError, match="outside the model's vocabulary of 50"):
        prepared_row(tmp_path)


def test_eos_in_a_question(model, tmp_path):
    with pytest.raises(InputError, match="line 1 holds the EOS token"):
        prepared_row(model, task(tmp_path, f"a {tiny.EOS} b"))


def test_an_explicit_length_needs_a_chain(model, tmp_path):
    (tmp_path / "task.csv").write_text("question,answer\n1+1,2\n")
    with pytest.raises(InputError, match="no chain of thought"):
        prepared_row(model, tmp_path / "task.csv", method="explicit-cot", timing_only=True)


def test_the_dtype_is_as_stored_unless_rows_differ(model, tmp_path):
    half = tiny.save(tiny.model().bfloat16(), tmp_path)

    def dtype(*models, dtype=None):
        rows = tuple(Row(str(index), str(each)) for index, each in enumerate(models))
        return prepare(Study(Settings(limit=1), (Group("", "task", "mult:2", rows, dtype=dtype),)))[0].dtype

    assert dtype(half, "random:tiny") == "bfloat16"
    assert dtype(half, model, dtype="float16") == "float16"
    with pytest.raises(InputError, match=r"bfloat16 and .* float32.*--dtype"):
        dtype(half, model)


def test_a_gold_that_the_rule_cannot_take_as_it_should_is_named(model, tmp_path):
    (tmp_path / "task.txt").write_text("a||c #### 1\nb||c #### 1 h 20\n")
    assert "such as '1 h 20'" in prepared_row(model, tmp_path / "task.txt", rule="numeric").notices()[0]
    with pytest.raises(InputError, match="line 1: the answer is '1'"):
        prepared_row(model, tmp_path / "task.txt", rule="choice")


def test_text_that_the_tokenizer_does_not_know(tmp_path):
    demo = DEMO.parent / "icot-si"
    assert prepared_row(demo, task(tmp_path, "1 * 2", "one * two")).notices()[0].startswith("1 of 2 prompts")
    assert prepared_row(demo).notices() == ()
    with pytest.raises(InputError, match="does not know the pause token"):
        prepared_row(demo, method="pause", latents=2, pause_token="<pause>")


def test_a_name_too_long_for_a_path():
    with pytest.raises(InputError, match="does not exist"):
        prepared_row("m" * 300)
