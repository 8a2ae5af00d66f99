"""Methods, a model class and a rule, with all that the release of format 2 added to them."""

import torch
from transformers import GPT2LMHeadModel

from icot_perf.methods import Method, Model, Prompt


class Sampled(Method):
    """It samples its latents and halts by example. `temperature` and `top_k` are its own, so decoding is greedy."""

    adaptive = True
    max_latents = 6
    temperature: float = 1.0
    top_k: int = 2

    def think(self, model: Model, prompt: Prompt) -> None:
        decoder = model.decoder
        decoder.prefill(prompt)
        for _ in range(self.max_latents):
            logits, ids = decoder.logits()[0].topk(self.top_k)
            shares = (logits / self.temperature).softmax(0).cumsum(0)
            rank = int((shares[:-1] < torch.rand(1, generator=model.generator)).sum())
            if rank == 0:
                break
            decoder.append(decoder.embed(ids[rank]))


class OwnLoop(Method):
    def generate(self, model, prompt_ids: list[int]) -> list[int]:
        new: list[int] = []
        while len(new) < self.max_new_tokens and new.count(self.tokenizer.eos_id) < self.eos_count:
            new.append(int(model(torch.tensor([prompt_ids + new])).logits[0, -1].argmax()))
        return new


class Negated(GPT2LMHeadModel):
    """It prefers the token that the stock class likes least."""

    def forward(self, *arguments, **options):
        output = super().forward(*arguments, **options)
        output.logits = -output.logits
        return output


class OfNegated(Method):
    model_class = Negated


class Twice(Method):
    stop_strings = ("a", "e")

    def block_order(self, blocks: int) -> list[int]:
        return [*range(blocks)] * 2


def same_parity(output: str, gold: str) -> bool:
    """Untrained models are right by this rule about half of the time."""
    return sum(map(ord, output)) % 2 == sum(map(ord, gold)) % 2
