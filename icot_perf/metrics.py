"""The paper's two numbers in one call, for a training or evaluation script."""

import copy
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from icot_perf.errors import InputError, RunError


def compute_metrics(
    predictions: Iterable[object],
    golds: Iterable[object],
    model: Any,
    baseline_model: Any,
    *,
    task: str | os.PathLike[str],
    **options: Any,
) -> dict[str, Any]:
    """`accuracy` of the caller's predictions, and `speed_normalized` of `model` over `baseline_model` on `task`.

    A model is a path, a hub id, or a transformers model in memory. `options` are those of `profile`; the run folder is
    kept only if `out` is among them. The result also has `speed_interval`, and `notes`: read them before you quote it.
    """
    from icot_perf.commands import notify
    from icot_perf.methods import find_method
    from icot_perf.profile import profile
    from icot_perf.tasks.predictions import score_outputs

    if baseline_model is None:
        raise InputError("baseline_model is None. Give the No-CoT model that speed is divided by.")
    if not isinstance(engines := options.get("engines") or "auto", str) and len(set(engines)) > 1:
        raise InputError("compute_metrics gives one speed. Name one engine, or use profile for several.")
    method = find_method(options.get("method") or "icot-si")
    marker = method.marker if options.get("marker") is None else options["marker"]
    rule = options.get("rule") or method.rule
    verdicts, _, notes = score_outputs(predictions, golds, rule=rule, marker=marker, last_marker=method.last_marker)
    if unparsed := sum(verdict.answer is None for verdict in verdicts):
        notes += (f"{unparsed} of {len(verdicts)} predictions hold no answer, and count as not correct.",)
    with tempfile.TemporaryDirectory(prefix="icot_perf-") as scratch:
        pair: dict[str, Any] = {
            key: _on_disk(value, Path(scratch, key), has_base=options.get("base") is not None)
            for key, value in (("model", model), ("baseline", baseline_model))
        }
        arguments: dict[str, Any] = options | pair | {"out": options.get("out") or Path(scratch, "run")}
        report = profile(task=task, **arguments)
    if failed := next((row for row in report.rows if row.failure), None):
        raise RunError(f"The {failed.label} could not be measured. {failed.failure}")
    row = next(row for row in report.rows if row.label == "model")
    notes += tuple(note.text for note in row.notes)
    for note in notes:
        notify(f"note: {note}")
    return {
        "accuracy": sum(verdict.correct for verdict in verdicts) / len(verdicts),
        "speed_normalized": row.speed_normalized,
        "speed_interval": row.speed_interval,
        "notes": list(notes),
    }


def _on_disk(model: Any, folder: Path, has_base: bool) -> str | os.PathLike[str]:
    """A model in memory is saved, so that it is checked and loaded as any other and is itself left untouched."""
    if isinstance(model, str | os.PathLike):
        return model
    if not hasattr(model, "save_pretrained"):
        raise InputError(
            f"The {folder.name} is a {type(model).__name__}. Give a path, a hub id or a transformers model."
        )
    from icot_perf.models.locations import locate
    from icot_perf.models.quiet import quietly
    from icot_perf.models.tokenizer_files import has_tokenizer, read_tokenizer

    if hasattr(model, "merge_and_unload"):  # PEFT would save the adapter alone, and its base may have changed in memory
        model = copy.deepcopy(model).merge_and_unload()
    with quietly():
        model.save_pretrained(folder)
        # The ICoT authors' wrapper has no name_or_path: the config that it saves names its tokenizer.
        if not has_base and hasattr(model, "name_or_path"):
            remedy = f"The {folder.name} is in memory without its tokenizer: give base= a folder or a hub id with it."
            if not model.name_or_path:
                raise InputError(remedy)
            commit = None if Path(model.name_or_path).exists() else getattr(model.config, "_commit_hash", None)
            home = locate("@".join(filter(None, (model.name_or_path, commit))), weights=False, remedy=remedy)
            if not has_tokenizer(home):
                raise InputError(remedy)
            read_tokenizer(home).save(folder)
    return folder
