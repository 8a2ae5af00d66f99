"""Scoring a file of predictions and golds."""

from collections.abc import Sequence
from pathlib import Path

from icot_perf.errors import InputError
from icot_perf.records.study import Rule
from icot_perf.score.counts import Score
from icot_perf.tasks.answers import Verdict, judge_predictions
from icot_perf.tasks.columns import gold_column, output_column
from icot_perf.tasks.tables import Row, read_table


def score_file(path: Path, rule: Rule, marker: str) -> Score:
    rows = read_table(path, ("prediction", "gold"))
    outputs = output_column(rows, "prediction", by_value=rule == "numeric")
    targets = gold_column(rows, "gold", by_value=rule == "numeric")
    places = [f"{row.place}: the gold" for row in rows]
    verdicts, used, notes = judge_predictions(outputs, targets, places, rule=rule, marker=marker)
    _refuse_lost_decimals(rows, verdicts)
    correct = sum(verdict.correct for verdict in verdicts)
    unparsed = sum(verdict.answer is None for verdict in verdicts)
    return Score(
        n=len(rows),
        correct=correct,
        accuracy=correct / len(rows),
        unparsed=unparsed,
        wrong=len(rows) - correct - unparsed,
        rule=rule,
        marker=used,
        notes=notes,
    )


def _refuse_lost_decimals(rows: Sequence[Row], verdicts: Sequence[Verdict]) -> None:
    """A CSV column of "18.0" is read as integers. A model that writes "18.0" too puts that reading in doubt."""
    for row, verdict in zip(rows, verdicts, strict=True):
        if row.delimiter and not verdict.correct and verdict.answer == str(row.cells["gold"]).strip():
            raise InputError(
                f"{row.place}: the gold {verdict.answer!r} may be an integer that pandas gave decimals, but the "
                f"prediction has them too. Use --rule numeric, or write golds as '#### {verdict.answer}'."
            )
