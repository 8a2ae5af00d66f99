import pytest

from tests.released.pinning import losses

NOTE = {"kind": "turns", "text": "In turns."}
OLD = {"n": 1, "speed": 0.5, "joules": None, "rows": [1, 2], "notes": [NOTE, "Unfinished."]}


def test_a_release_may_add_and_reword():
    notes = [{"kind": "new", "text": "New."}, "Not finished.", {"kind": "turns", "text": "Reworded.", "level": 1}]
    assert losses(OLD, OLD | {"added": 1, "speed": 0.5 + 1e-12, "notes": notes}) == []


@pytest.mark.parametrize(
    "change",
    [
        {"n": 2},
        {"n": True},
        {"speed": 0.5001},
        {"speed": None},
        {"joules": 0.0},
        {"rows": [2, 1]},
        {"rows": [1, 2, 3]},
        {"notes": [NOTE]},
        {"notes": [NOTE | {"kind": "renamed"}, "Unfinished."]},
    ],
    ids=str,
)
def test_a_changed_figure_or_a_lost_note_is_found(change):
    assert losses(OLD, OLD | change)


def test_advice_and_the_methods_paragraph_may_be_reworded_but_not_go():
    old = {"methods": "We measured.", "notes": [NOTE | {"advice": "Wait."}]}
    assert losses(old, {"methods": "We timed.", "notes": [NOTE | {"advice": "Try again."}]}) == []
    assert len(losses(old, {"methods": None, "notes": [NOTE]})) == 2


def test_a_key_that_was_null_may_not_go():
    assert losses({"joules": None}, {}) == [".joules is gone"]
