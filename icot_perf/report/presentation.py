"""`--study`: runs shown with the labels, averages and quoted rows that a file has now."""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from icot_perf.errors import InputError
from icot_perf.records.runs import Run
from icot_perf.records.study import Group, Study
from icot_perf.studies.files import read_presentation, read_study
from icot_perf.studies.presentation import check_presentation


def presented_by(path: Path, runs: Sequence[Run]) -> list[Run]:
    """The file is a study that has every measured row, or has no more than [labels], [averages] and [[quoted]]."""
    studies = [run.manifest.study for run in runs]
    groups = [group for study in studies for group in study.groups]
    if (presentation := read_presentation(path)) is not None:
        check_presentation(presentation, groups, str(path))
        studies = [replace(study, presentation=presentation) for study in studies]
    else:
        # Asking a method for its settings would import torch, and the runs know them.
        settings = {key for group in groups for row in group.rows for key in row.settings}
        edited = read_study(path, lambda method, keys: [key for key in keys if key in settings]).study
        studies = [_as_edited(run, edited, path) for run in runs]
    return [run._replace(manifest=replace(run.manifest, study=one)) for run, one in zip(runs, studies, strict=True)]


def _as_edited(run: Run, edited: Study, path: Path) -> Study:
    """A label shows its row's swept values, so a run that did not record them can take them from the file."""
    rows = {(group.label, group.task, row.label): row for group in edited.groups for row in group.rows}

    def swept(group: Group) -> Group:
        for row in group.rows:
            if (group.label, group.task, row.label) not in rows:
                raise InputError(
                    f"{path} lacks the row {row.label!r} on {group.task}{f' in {group.label!r}' * bool(group.label)}, "
                    f"which {run.folder} measured. Keep the labels as they were measured, and rename under [labels]."
                )
        own = (replace(row, sweep=row.sweep or rows[group.label, group.task, row.label].sweep) for row in group.rows)
        return replace(group, rows=tuple(own))

    study = run.manifest.study
    return replace(study, groups=tuple(map(swept, study.groups))).presented_as(edited)
