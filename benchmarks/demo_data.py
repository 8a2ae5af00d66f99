"""The demo's problems and vocabulary: which pairs are held out, and how the rest become batches."""

from collections.abc import Sequence
from functools import cache
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from icot_perf.tasks.multiplication import multiplication_example, operand_pairs

DIGITS = 3
PROMPT_TOKENS = 8  # two operands, "*" and EOS
CHAIN_TOKENS = 24
HELD_OUT = 500  # test problems, and as many again for validation
SMOOTHING = 4.0  # the paper's lambda: k more tokens are removed with a probability proportional to exp(-lambda * k)
IGNORED = -100  # the target that cross_entropy skips

EOS, UNKNOWN = "<|endoftext|>", "<|unknown|>"
VOCABULARY = {symbol: index for index, symbol in enumerate([*"0123456789*+()", "####", EOS, UNKNOWN])}

Pair = tuple[int, int]
Batch = tuple[torch.Tensor, torch.Tensor]  # input ids; the targets from the prompt's last position on


def build_tokenizer() -> PreTrainedTokenizerFast:
    """One token per symbol. With no decoder, `tokenizers` joins tokens with single spaces."""
    tokenizer = Tokenizer(models.WordLevel(VOCABULARY, unk_token=UNKNOWN))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=EOS, unk_token=UNKNOWN)


def held_out_pairs() -> tuple[list[Pair], list[Pair]]:
    """The test pairs and the validation pairs. No training seed changes them."""
    stream = operand_pairs(DIGITS, seed=0)
    test = list(islice(stream, HELD_OUT))
    validation = list(islice(((a, b) for a, b in stream if (b, a) not in test), HELD_OUT))
    return test, validation


def format_test_set() -> str:
    """The test problems in the paper's text format."""
    examples = [multiplication_example(a, b, DIGITS) for a, b in held_out_pairs()[0]]
    return "".join(f"{example.question}||{example.chain} #### {example.answer}\n" for example in examples)


@cache
def training_pairs() -> NDArray[np.intp]:
    """Every pair that is held out in neither order, one a row."""
    low, high = 10 ** (DIGITS - 1), 10**DIGITS
    allowed = np.zeros((high, high), dtype=bool)
    allowed[low:, low:] = True
    test, validation = held_out_pairs()
    for a, b in test + validation:
        allowed[a, b] = allowed[b, a] = False
    return np.argwhere(allowed)


def training_batch(seed: int, step: int, size: int, removed: int) -> Batch:
    """A function of its arguments alone, so a resumed run needs no generator state."""
    generator = np.random.default_rng([seed, step])
    pairs = generator.choice(training_pairs(), size)
    extra = generator.geometric(1 - np.exp(-SMOOTHING), size) - 1
    return encode(pairs.tolist(), (removed + extra).tolist())


def encode(pairs: Sequence[Pair], removed: Sequence[int]) -> Batch:
    """Each problem without the first `removed[i]` tokens of its chain, padded on the right."""
    rows = [_token_ids(a, b, count) for (a, b), count in zip(pairs, removed, strict=True)]
    width = max(map(len, rows))
    ids = torch.tensor([row + [IGNORED] * (width - len(row)) for row in rows])
    # Attention is causal and the padding has no target, so any valid id can stand in for it.
    return ids[:, :-1].clamp(min=0), ids[:, PROMPT_TOKENS:].contiguous()


def _token_ids(a: int, b: int, removed: int) -> list[int]:
    example = multiplication_example(a, b, DIGITS)
    assert example.chain is not None
    symbols = [*example.question.split(), EOS, *example.chain.split()[removed:], EOS, "####", *example.answer.split()]
    return [VOCABULARY[symbol] for symbol in [*symbols, EOS]]
