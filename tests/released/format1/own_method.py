"""A method with every attribute and every primitive that release 0.1.0 documents."""

from icot_perf.methods import Decoder, Example, Method, Model, Prompt


class Steered(Method):
    prompt = "Q: {question} {eos}"
    marker = "="
    eos_count = 1
    max_new_tokens = 8
    rule = "numeric"
    last_marker = True
    banned_id = 168  # which these weights would often pick
    baseline = "no-cot-one-eos"
    takes = ("latents", "lora_alpha", "pause_token")
    layout = "plain"
    extras = ("steering.",)

    def prompt_ids(self, example: Example) -> list[int]:
        return [*self.tokenizer.encode(example.question), *super().prompt_ids(example), self.tokenizer.eos_id]

    def think(self, model: Model, prompt: Prompt) -> None:
        decoder: Decoder = model.decoder
        steering = model.extras["steering.weight"]
        decoder.prefill(prompt)
        first = decoder.last_hidden().clone()
        decoder.prefill(prompt.without_last(1), lambda block, stream: stream + steering[block])
        decoder.append(decoder.embed(self.row.pause_token) + first)
        for _ in range(self.latents):
            logits, ids = decoder.logits()[0].topk(3)
            embeddings = decoder.embed(ids)
            soft = logits.softmax(0)[None].to(embeddings.dtype) @ embeddings
            decoder.append(soft + decoder.last_hidden() / self.row.lora_alpha)

    def gold_output(self, example: Example) -> str:
        return f" {example.chain} {self.marker} {example.answer} {self.tokenizer.eos}"
