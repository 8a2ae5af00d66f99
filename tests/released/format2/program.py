"""A program that uses all that the release of format 2 added to the Python API.

It runs in a folder that holds own_code.py, table.jsonl, labels.toml, runs/ and four-methods/, and writes found.json.
"""

import csv
import json
from pathlib import Path

import own_code
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import icot_perf
from icot_perf import compute_metrics
from icot_perf.check import check
from icot_perf.compare import compare
from icot_perf.profile import profile
from icot_perf.report import report
from icot_perf.score import score
from icot_perf.tune import tune

BASE = "four-methods/base"
TASK = [{"question": "What is 3 + 4?", "answer": "7"}, {"question": "What is 12 + 30?", "answer": "42"}]
QUICK = {"engines": "hf", "device": "cpu", "threads": 1, "rounds": 2, "max_new_tokens": 4}


def fields(value, names):
    return {name: getattr(value, name) for name in names.split()}


def measured(out, **options):
    """The figures that do not depend on the machine, and every call's ids."""
    rows = profile(out=out, **QUICK | options).rows
    names = "task label method engine n correct capped passes_per_example hidden_passes_per_example failure"
    samples = map(json.loads, Path(out, "samples.jsonl").read_text(encoding="utf-8").splitlines())
    calls = "label example prompt_ids token_ids stop_reason passes"
    return {
        "rows": [{name: row[name] for name in names.split()} for row in rows],
        "calls": sorted([sample[name] for name in calls.split()] for sample in samples),
    }


def module_in_memory():
    module, tokenizer = own_code.Negated.from_pretrained(BASE).train(), AutoTokenizer.from_pretrained(BASE)
    methods = {"method": own_code.Sampled, "settings": {"temperature": 4.0, "top_k": 8}, "seed": 3}
    baseline = {"baseline": AutoModelForCausalLM.from_pretrained(BASE), "baseline_method": own_code.OwnLoop}
    state = torch.get_rng_state()
    found = measured("in-memory", model=module, tokenizer=tokenizer, task=TASK, **methods, **baseline)
    return found | {"training": module.training, "same_random_state": torch.equal(state, torch.get_rng_state())}


def classes():
    model = {"model": BASE, "method": own_code.OfNegated}
    baseline = {"baseline": BASE, "baseline_method": "own_code:Twice"}
    baseline["baseline_model_class"] = "transformers:GPT2LMHeadModel"
    task = {"task": "table.jsonl", "question": "{sum.text}", "answer": "{results.0}", "limit": 2}
    return measured("classes", interleave="example", trust_remote_code=True, **model, **baseline, **task)


def shots():
    solved = [{"question": "What is 1 + 1?", "answer": "One and one are two. #### 2"}, *TASK]
    options = {"system": "Add.", "shots": solved, "shot_count": 1, "stop": ["a", "e"], "model_class": own_code.Negated}
    return measured("shots", model=BASE, method="few-shot", task=TASK, rule="own_code.py:same_parity", **options)


def metrics():
    module = AutoModelForCausalLM.from_pretrained(BASE)
    options = {"task": TASK, "tokenizer": AutoTokenizer.from_pretrained(BASE)} | QUICK
    found = compute_metrics(["#### 7", "#### 4"], ["7", "42"], module, module, **options)
    return {"accuracy": found["accuracy"], "has_speed": found["speed_normalized"] > 0}


def scores():
    Path("outputs.csv").write_text("output,truth\nThe answer is B.,B\n#### C,A\nnothing,D\n")
    columns = {"prediction": "{output}", "gold": "{truth}"}
    counts = "n correct accuracy capped unparsed wrong"
    own = score("runs/seeds", rule="own_code.py:same_parity")
    return {
        "choice": fields(score("outputs.csv", rule="choice", **columns), counts),
        "own_rule": [fields(row, f"task label changed {counts}") for row in own.rows],
    }


def table():
    options = {"percent": True, "gain_over": "No CoT", "study": "labels.toml", "methods": "methods.tex"}
    found = report("runs/seeds", output="table.md", columns="phases,hidden-passes,n", **options)
    names = "task label accuracy accuracy_sd speed_normalized speed_sd accuracy_gain speed_gain"
    shown = ("Three digits", "Ours, k=0", "Mean", "Another method", "12.5")
    lines = list(csv.DictReader(report("runs/seeds", format="csv").text.splitlines()))
    return {
        "pandas_columns": dict.fromkeys(found.results.rows[0], True),
        "csv_columns": dict.fromkeys(lines[0], True),
        "csv": [" | ".join(line[name] for name in ("source", "task", "label", "accuracy")) for line in lines],
        "pooled": [fields(line, names) for line in found.results.pooled],
        "shown": {text: text in found.text for text in shown},
        "methods_are_written": Path("methods.tex").stat().st_size > 0,
        "shows_in_a_notebook": "<table" in found.results._repr_html_(),
    }


def raised(call):
    try:
        call()
    except icot_perf.InputError:
        return "InputError"
    return None


def refusals():
    """These functions start processes or need a card, so they get every option and one value that they refuse."""
    subject = {"base": BASE, "dtype": "float32", "device": "cpu"}
    live = {"old_python": "python", "new_python": "python", "budget": 5, "limit": 2, "trace": True, "out": "live"}
    return {
        "check": raised(lambda: check(model="random:tiny", time_limit=0, **subject)),
        "tune": raised(lambda: tune("random:tiny", pdl=True, budget=1, **subject)),
        "compare": raised(lambda: compare(".", ".", measure="absent.toml", **live)),
    }


if __name__ == "__main__":
    parts = (module_in_memory, classes, shots, metrics, scores, table, refusals)
    Path("found.json").write_text(json.dumps({part.__name__: part() for part in parts}, indent=2) + "\n")
