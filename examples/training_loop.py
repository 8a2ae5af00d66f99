"""Evaluation from a training loop. The module is measured where it is, and training goes on undisturbed."""

from importlib.resources import files

import pandas
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from icot_perf.profile import profile

demo = files("icot_perf") / "demo"
model, tokenizer = (kind.from_pretrained(demo / "no-cot") for kind in (AutoModelForCausalLM, AutoTokenizer))
lines = (demo / "mult_3x3_test.txt").read_text().splitlines()[:16]
examples = [{"question": line.split("||")[0], "answer": line.split("#### ")[1]} for line in lines]
eos = tokenizer.eos_token
texts = [f" {one['question']} {eos}{eos} #### {one['answer']} {eos}" for one in examples]
batch = tokenizer(texts, return_tensors="pt").input_ids  # the examples themselves, so that accuracy rises at once

optimizer, rows = torch.optim.AdamW(model.parameters(), lr=3e-4), []
model.train()
for step in range(41):
    if step % 20 == 0:
        report = profile(model=model, tokenizer=tokenizer, task=examples, method="no-cot", max_new_tokens=12)
        rows.append(pandas.DataFrame(report.rows).assign(step=step))
    optimizer.zero_grad()
    model(batch, labels=batch).loss.backward()
    optimizer.step()
print(pandas.concat(rows)[["step", "engine", "accuracy", "examples_per_s"]].to_string(index=False))
