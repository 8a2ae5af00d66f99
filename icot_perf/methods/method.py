"""What a method is: a prompt, the hidden passes before the first token, when to stop, and where the answer is."""

import re
from collections.abc import Callable, Mapping
from typing import ClassVar, NamedTuple, Protocol

from torch import Tensor

from icot_perf.errors import InputError
from icot_perf.models.checkpoint import Checkpoint
from icot_perf.records.study import Row, Rule
from icot_perf.tasks.examples import Example

Edit = Callable[[int, Tensor], Tensor]  # (block index, residual stream at one position as [1, width]) -> its new value


class Prompt(NamedTuple):
    """The prompt on the device. `ids` may be padded, and neither tensor's values may be read on the host."""

    ids: Tensor
    length: Tensor
    dropped: int = 0

    def without_last(self, count: int) -> "Prompt":
        return Prompt(self.ids, self.length - count, self.dropped + count)


class Decoder(Protocol):
    """One transformer with its KV cache, on any engine. Tensors are [rows, width], in the model's dtype."""

    def prefill(self, prompt: Prompt, edit: Edit | None = None) -> None:
        """Start afresh with a pass over the prompt. `edit` sets the stream at its last position before each block."""

    def append(self, embeddings: Tensor) -> None:
        """One pass over the next positions, with these in place of their token embeddings."""

    def embed(self, ids: Tensor | int) -> Tensor:
        """The token embeddings of one id, or of a tensor of them."""

    def last_hidden(self) -> Tensor:
        """The last position's state after the final norm."""

    def logits(self) -> Tensor:
        """The last position's logits, as [1, vocabulary] in float32."""


class Model(NamedTuple):
    """A checkpoint on the device."""

    decoders: tuple[Decoder, ...]
    extras: Mapping[str, Tensor]

    @property
    def decoder(self) -> Decoder:
        """The one that generates the tokens."""
        return self.decoders[-1]


class Method:
    """The base of every method. A subclass sets the attributes that differ and overrides what it needs.

    A row's `prompt`, `marker`, `eos_count`, `max_new_tokens` and `rule` replace the attributes of those names.
    """

    layout: ClassVar[str] = "plain"  # the kind of checkpoint that it takes
    baseline: ClassVar[str] = "no-cot"  # the No-CoT method in its format
    takes: ClassVar[tuple[str, ...]] = ()  # which of `latents`, `lora_alpha` and `pause_token` it uses
    extras: ClassVar[tuple[str, ...]] = ()  # prefixes of the checkpoint's tensors that go into `Model.extras`
    prompt = " {question} {eos}"
    marker = "####"
    last_marker = False  # the answer follows the last marker, not the first
    eos_count = 2
    max_new_tokens = 800
    rule: Rule = "exact"
    banned_id: int | None = None  # never picked
    other_eos_ids: tuple[int, ...] = ()  # they count as an EOS too

    def __init__(self, row: Row, checkpoint: Checkpoint) -> None:
        self.row = row
        self.tokenizer = checkpoint.tokenizer
        self.eos_id = self.tokenizer.eos_id
        for setting in ("prompt", "marker", "eos_count", "max_new_tokens", "rule"):
            if getattr(row, setting) is not None:
                setattr(self, setting, getattr(row, setting))
        if "{question}" not in self.prompt:
            raise InputError(f"The prompt {self.prompt!r} has no {{question}}. Put that where the question goes.")

    @property
    def latents(self) -> int:
        """The row's latent count, which checkpoints do not store."""
        if self.row.latents is None:
            raise InputError(f"The method {self.row.method} needs --latents: its checkpoints do not store the count.")
        return self.row.latents

    def prompt_ids(self, example: Example) -> list[int]:
        return self.tokenizer.encode(self.prompt_text(example.question))

    def think(self, model: Model, prompt: Prompt) -> None:
        """All passes before the first token, which is then picked from `model.decoder`'s last position.

        On a GPU this is captured once and replayed: it must do the same operations for every prompt, and read no
        tensor's value on the host.
        """
        model.decoder.prefill(prompt)

    def gold_output(self, example: Example) -> str:
        """What a model that is always right would generate. A timing-only row generates as many tokens."""
        return self.tokenizer.eos * (self.eos_count - 1) + self.final_answer(example) + f" {self.tokenizer.eos}"

    def prompt_text(self, question: str) -> str:
        values = {"{question}": question, "{eos}": self.tokenizer.eos}
        return re.sub(r"\{question\}|\{eos\}", lambda match: values[match[0]], self.prompt)

    def final_answer(self, example: Example) -> str:
        return f" {self.marker} {example.answer}" if self.marker else f" {example.answer}"


def chain_of(example: Example) -> str:
    if example.chain is None:
        raise InputError(
            f"{example.place} has no chain of thought, so the length of an explicit output is unknown. "
            "Give a task with chains, or a trained checkpoint without --timing-only."
        )
    return example.chain
