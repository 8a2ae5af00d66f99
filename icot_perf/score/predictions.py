"""Scoring a file of predictions and golds."""

from collections.abc import Collection, Sequence
from pathlib import Path

from icot_perf.errors import InputError
from icot_perf.score.counts import Score
from icot_perf.tasks.answers import Scoring
from icot_perf.tasks.columns import gold_column, output_column
from icot_perf.tasks.doubts import cut_short, lone_wordy_row, refuse_summaries
from icot_perf.tasks.predictions import judge_predictions
from icot_perf.tasks.rules import Verdict
from icot_perf.tasks.tables import Row, read_table
from icot_perf.tasks.templates import Template, list_columns

_HARNESS = frozenset({"doc_id", "resps", "target"})  # the columns of lm-evaluation-harness's sample files


def score_file(path: Path, scoring: Scoring, prediction: str | None, gold: str | None) -> Score:
    def templates(columns: Collection[str]) -> tuple[Template, Template]:
        usual = ("{resps.0}", "{target}") if set(columns) >= _HARNESS else ("{prediction}", "{gold}")
        return Template(prediction or usual[0], "--prediction"), Template(gold or usual[1], "--gold")

    rows = read_table(path, lambda columns: all(template.fits(columns) for template in templates(columns)))
    of_output, of_gold = templates(columns := rows[0].cells)
    if missing := (of_output.columns(columns) | of_gold.columns(columns)) - set(columns):
        raise InputError(
            f"{rows[0].place}: there is no {min(missing)!r} among {list_columns(columns)}. Say where the output and "
            "the answer are, as in --prediction '{output}' --gold '{doc.answer}'"
        )
    notes: tuple[str, ...] = ()
    if set(columns) >= _HARNESS:
        rows = _one_line_a_document(rows, of_output)
        notes = ("Each document of this lm-evaluation-harness file counts once, by our rule and not by its filters.",)
    by_value, golds = scoring.rule != "exact", list(map(of_gold.value, rows))
    outputs = output_column(rows, list(map(of_output.value, rows)), "prediction", by_value=by_value)
    targets = gold_column(rows, golds, "gold", by_value=by_value)
    if rows[0].delimiter:  # a spreadsheet, in which someone may have added rows of their own
        refuse_summaries((row.place, str(next(iter(row.cells.values())))) for row in rows[-1:])
        notes += tuple(lone_wordy_row([(row.place, target) for row, target in zip(rows, targets, strict=True)]))
        notes += (cut_short(targets[-1]),) * rows[-1].may_be_cut
    verdicts, used, more = judge_predictions(outputs, targets, [f"{row.place}: the gold" for row in rows], scoring)
    _refuse_lost_decimals(rows, golds, verdicts)
    correct = sum(verdict.correct for verdict in verdicts)
    unparsed = sum(verdict.answer is None for verdict in verdicts)
    return Score(
        n=len(rows),
        correct=correct,
        accuracy=correct / len(rows),
        unparsed=unparsed,
        wrong=len(rows) - correct - unparsed,
        rule=scoring.rule,
        marker=used,
        notes=notes + more,
    )


def _one_line_a_document(rows: Sequence[Row], of_output: Template) -> list[Row]:
    """The harness writes a line for each of its filters."""
    first: dict[str, Row] = {}
    for row in rows:
        earlier = first.setdefault(repr((row.cells.get("doc_id"), row.cells.get("doc_hash"))), row)
        if of_output.value(earlier) != of_output.value(row):
            raise InputError(f"{row.place}: this document has another prediction on an earlier line. Keep one filter.")
    return list(first.values())


def _refuse_lost_decimals(rows: Sequence[Row], golds: Sequence[object], verdicts: Sequence[Verdict]) -> None:
    """A CSV column of "18.0" is read as integers. A model that writes "18.0" too puts that reading in doubt."""
    for row, gold, verdict in zip(rows, golds, verdicts, strict=True):
        if row.delimiter and not verdict.correct and verdict.answer == str(gold).strip():
            raise InputError(
                f"{row.place}: the gold {verdict.answer!r} may be an integer that pandas gave decimals, but the "
                f"prediction has them too. Use --rule numeric, or write golds as '#### {verdict.answer}'."
            )
