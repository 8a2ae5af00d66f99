"""The flags of `profile`."""

import gc
from pathlib import Path
from typing import Annotated, Any, cast

import msgspec
import typer
from typer import Option

from icot_perf.errors import RunError
from icot_perf.profile import profile
from icot_perf.records.study import Study
from icot_perf.studies.options import Options, resolve_study, slurm_options
from icot_perf.text import printable


def command(
    study: Annotated[Path | None, typer.Argument(help="A study file. With no arguments, the bundled demo.")] = None,
    model: Annotated[str | None, Option(help="A folder, a weight file, a hub id or random:SHAPE.")] = None,
    baseline: Annotated[str | None, Option(help="The No-CoT checkpoint that Speed is divided by.")] = None,
    task: Annotated[str | None, Option(help="mult:K, gsm8k, synthetic:P:G or a file.")] = None,
    method: Annotated[
        str | None, Option(help="icot-si (default), no-cot, explicit-cot, icot-kd, coconut, codi, pause, chat, ...")
    ] = None,
    prompt: Annotated[str | None, Option(help=r"The model's template, with {question}, {eos} and \n.")] = None,
    marker: Annotated[str | None, Option(help="What precedes the model's answer; '' for nothing.")] = None,
    eos_count: Annotated[int | None, Option(help="Stop the model at this many generated EOS.")] = None,
    baseline_method: Annotated[str | None, Option(help="Default: No-CoT in the format of --method.")] = None,
    baseline_prompt: Annotated[str | None, Option(help="As --prompt, for the baseline.")] = None,
    baseline_marker: Annotated[str | None, Option(help="As --marker, for the baseline.")] = None,
    baseline_eos_count: Annotated[int | None, Option(help="As --eos-count, for the baseline.")] = None,
    baseline_timing_only: Annotated[bool, Option("--baseline-timing-only", help="For the baseline alone.")] = False,
    timing_only: Annotated[bool, Option("--timing-only", help="Generate the gold's length; no accuracy.")] = False,
    base: Annotated[str | None, Option(help="Config and tokenizer, where a checkpoint lacks them.")] = None,
    max_new_tokens: Annotated[int | None, Option(help="The cap on generated tokens. Default: the method's.")] = None,
    rule: Annotated[str | None, Option(help="exact or numeric. Default: the method's.")] = None,
    latents: Annotated[int | None, Option(help="How many latent or pause tokens.")] = None,
    lora_alpha: Annotated[float | None, Option(help="CODI's LoRA alpha.")] = None,
    pause_token: Annotated[str | None, Option(help="The pause token, as text or as an id.")] = None,
    engines: Annotated[list[str] | None, Option("--engine", help="auto, hf, compiled or triton. Repeatable.")] = None,
    dtype: Annotated[str | None, Option(help="float32, bfloat16 or float16. Default: as stored.")] = None,
    device: Annotated[str | None, Option(help="auto, cpu, cuda or cuda:N.")] = None,
    pdl: Annotated[bool | None, Option(help="Programmatic dependent launch in triton. Default: as checked.")] = None,
    threads: Annotated[int | None, Option(help="CPU threads. Default: torch's.")] = None,
    memory_gb: Annotated[float | None, Option(help="The memory that rows may take together.")] = None,
    limit: Annotated[int | None, Option(help="Take the first N examples.")] = None,
    seed: Annotated[int | None, Option(help="Of a generated task. Default: 0.")] = None,
    rounds: Annotated[int | None, Option(help="How many parts the examples are cut into. Default: 10.")] = None,
    retries: Annotated[int | None, Option(help="How often an invalid round is repeated. Default: 2.")] = None,
    clock_tolerance: Annotated[float | None, Option(help="Of a round's SM clocks. Default: 0.02.")] = None,
    trace: Annotated[bool | None, Option(help="Add an uncounted trace of each row. Default: off.")] = None,
    processes: Annotated[int | None, Option(help="Make N runs under --out, each in a fresh process.")] = None,
    launcher: Annotated[str, Option(help="local, or slurm for one job a group.")] = "local",
    slurm: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="An option of sbatch. Repeatable.")] = None,
    out: Annotated[Path | None, Option(help="The run folder; an unfinished run is resumed.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Check everything, show the plan, measure nothing.")] = False,
    json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Measure accuracy and normalised batch-1 speed, from the same calls."""
    options = _as_typed(locals())
    gc.set_threshold(100_000)  # importing torch and tracing make millions of objects, nearly all of which stay
    sbatch = dict(map(_sbatch_option, slurm or ()))
    if dry_run:
        resolved = resolve_study(study, cast(Options, options))
        _print_plan(resolved.study, slurm_options(resolved, launcher, sbatch, processes), json)
        return
    report = profile(study, out=out, processes=processes, launcher=launcher, slurm=sbatch, **options)

    from icot_perf.rendering.data import to_json
    from icot_perf.rendering.terminal import print_report
    from icot_perf.rendering.traces import trace_lines

    if json:
        print(to_json(report))
    else:
        print_report(report)
        for run in report.runs[:1] if processes else report.runs:
            for line in trace_lines(Path(run)):
                print(line)
    if failed := [row for row in report.rows if row.failure]:
        raise RunError(
            "\n".join(f"{row.label!r} failed on {row.task} with {row.engine}. {row.failure}" for row in failed)
        )
    if not report.finished:
        raise RunError("Not every job finished. The same command with the same --out submits the rest again.")


def _as_typed(flags: dict[str, Any]) -> dict[str, Any]:
    """From what a shell can type to what `profile` takes."""
    options = {key: value for key, value in flags.items() if key in Options.__annotations__}
    options["timing_only"] = options["timing_only"] or None  # an absent flag must not undo a study's setting
    options["engines"] = options["engines"] or None
    for key in ("prompt", "baseline_prompt"):
        options[key] = options[key] and options[key].replace("\\n", "\n")
    if (options["pause_token"] or "").isdecimal():
        options["pause_token"] = int(options["pause_token"])
    return options


def _sbatch_option(text: str) -> tuple[str, str | bool]:
    """A bare KEY is a flag, and KEY=false takes one away."""
    key, equals, value = text.partition("=")
    return key, {"true": True, "false": False}.get(value, value) if equals else True


def _print_plan(study: Study, sbatch: dict[str, Any] | None, json: bool) -> None:
    from icot_perf.launching.jobs import preview_launch
    from icot_perf.planning.dry_run import preview_lines, preview_study

    plan = preview_study(study) if sbatch is None else preview_launch(study, sbatch)
    print(msgspec.json.encode(plan).decode() if json else "\n".join(map(printable, preview_lines(plan))))
