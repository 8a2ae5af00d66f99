from icot_perf.methods import Method, Model, Prompt


class SoftThinking(Method):
    takes = ("latents",)

    def think(self, model: Model, prompt: Prompt) -> None:
        decoder = model.decoder
        decoder.prefill(prompt)
        for _ in range(self.latents):
            logits, ids = decoder.logits()[0].topk(5)
            embeddings = decoder.embed(ids)
            decoder.append(logits.softmax(0)[None].to(embeddings.dtype) @ embeddings)
