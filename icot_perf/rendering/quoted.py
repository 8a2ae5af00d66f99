"""Rows from other papers. They have an accuracy and nothing else."""

from decimal import Decimal

from icot_perf.records.presentation import Presentation, Quoted


def quoted_figures(row: Quoted, presentation: Presentation) -> dict[str, Decimal]:
    """In percent, with the digits that were given, and the averages that follow from them."""
    figures = {task: Decimal(str(value)) for task, value in row.accuracy_percent.items()}
    for label, tasks in presentation.averages.items():
        if label not in figures and figures.keys() >= set(tasks):
            total = sum((figures[task] for task in tasks), Decimal(0))
            figures[label] = (total / len(tasks)).quantize(total)
    return figures


def quoted_note(row: Quoted, task: str) -> str:
    opening = "Quoted" if task in row.accuracy_percent else "The mean of figures quoted"
    return f"{opening} from {row.citation}, and not measured here."
