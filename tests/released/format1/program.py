"""A program that uses all of release 0.1.0's Python API.

It runs in a folder that holds own_method.py, study.toml, runs/ and four-methods/, and writes found.json there.
"""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import icot_perf
from icot_perf import compute_metrics
from icot_perf.compare import compare
from icot_perf.profile import profile
from icot_perf.report import report
from icot_perf.score import score

BASE, TASK = "four-methods/base", "four-methods/problems.txt"
QUICK = {"device": "cpu", "threads": 1, "limit": 3, "rounds": 3}


def fields(value, names):
    return {name: getattr(value, name) for name in names.split()}


def untimed(row):
    """The figures that do not depend on the machine."""
    names = "label engine dtype baseline n correct capped unparsed wrong accuracy passes_per_example failure"
    notes = [fields(note, "kind text") for note in row.notes]
    return fields(row, names) | {"has_speed": row.speed_normalized > 0, "notes": notes}


def own_method():
    shutil.copytree(BASE, "steered")
    steering = {"steering.weight": torch.linspace(-3, 3, 128).reshape(2, 64)}
    save_file(load_file(f"{BASE}/model.safetensors") | steering, "steered/model.safetensors", {"format": "pt"})
    options = {"method": "own_method.py:Steered", "latents": 2, "lora_alpha": 4, "pause_token": 5}
    baseline = {"baseline": BASE, "baseline_timing_only": True}
    result = profile(model="steered", task=TASK, engines="hf", out="own", **baseline, **options, **QUICK)
    samples = [json.loads(line) for line in Path("own/samples.jsonl").read_text(encoding="utf-8").splitlines()]
    own = sorted((sample for sample in samples if sample["label"] == "model"), key=lambda sample: sample["example"])
    options |= {"method": "own_method:Steered", "timing_only": True}
    assumed = profile(model=Path("steered"), task=Path(TASK), engines=["hf"], **options, **QUICK)
    return {
        "model": untimed(result.rows[1]),
        "baseline_method": result.rows[0].method,
        "ids": [[sample["prompt_ids"], sample["token_ids"]] for sample in own],
        "score": fields(score("own"), "rule marker"),
        "gold_tokens": assumed.rows[0].tokens_per_example,
    }


def metrics():
    in_memory = AutoModelForCausalLM.from_pretrained(BASE)
    options = {"task": TASK, "base": BASE, "max_new_tokens": 4, "engines": "hf", "out": "metrics"}
    found = compute_metrics(["#### 18", "#### 4"], ["18", "3"], in_memory, "four-methods/icot-si", **options, **QUICK)
    low, high = found["speed_interval"]
    return {
        "accuracy": found["accuracy"],
        "within_interval": low <= found["speed_normalized"] <= high,
        "speed_is_stored": found["speed_normalized"] == report("metrics").results.rows[1].speed_normalized,
        "notes": found["notes"],
    }


def scores():
    lines = [{"prediction": text, "gold": "18"} for text in ("so = 18.0", "so = 4", "#### 18", "nothing")]
    Path("predictions.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    counts = "n correct accuracy capped unparsed wrong rule marker"
    return {
        "file": fields(score("predictions.jsonl"), counts),
        "numeric": fields(score(Path("predictions.jsonl"), rule="numeric", marker="="), counts),
        "run": [fields(row, f"label engine {counts}") for row in score("runs/finished").rows],
    }


def table():
    options = {"output": "table.tex", "columns": ["intervals"], "latex_width_pt": 500}
    joined = report("runs/finished", Path("runs/turns"), format="latex", **options)
    drawn = report("runs/processes/process-01", figures="figures")
    return {
        "rows": [fields(row, "label accuracy speed_normalized speed_interval") for row in joined.results.rows],
        "text_is_written": joined.text == Path("table.tex").read_text(encoding="utf-8"),
        "figure_types": sorted({path.suffix for path in drawn.figures if path.is_file()}),
    }


def regression():
    found = compare("runs/processes", Path("runs/processes-regressed"), margin=0.1)
    findings = [fields(finding, "kind share title evidence next_step") for finding in found.findings]
    return fields(found, "verdict margin") | {"findings": findings}


def raised(call):
    try:
        call()
    except icot_perf.InputError:
        return "InputError"
    except icot_perf.RunError:
        return "RunError"
    return None


def errors():
    broken = AutoModelForCausalLM.from_pretrained(BASE)
    broken.transformer.ln_f.weight.data.fill_(float("nan"))
    options = {"task": TASK, "base": BASE, "max_new_tokens": 2, "engines": "hf"} | QUICK
    return {
        "finished_folder": raised(lambda: profile("study.toml", out="runs/finished")),
        "missing_folder": raised(lambda: report("absent")),
        "nan_logits": raised(lambda: compute_metrics(["#### 1"], ["1"], broken, broken, **options)),
    }


if __name__ == "__main__":
    found = {part.__name__: part() for part in (own_method, metrics, scores, table, regression, errors)}
    Path("found.json").write_text(json.dumps(found, indent=2) + "\n")
