"""Tiny random checkpoints with awkward sizes, and transformers' own greedy tokens to hold them against."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

EOS, EOS_ID, VOCABULARY = "<|endoftext|>", 256, 257

_LLAMA = {"hidden_size": 72, "intermediate_size": 88, "num_attention_heads": 6, "num_key_value_heads": 2}
_LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 16}
ARCHITECTURES = {
    "gpt2": {"model_type": "gpt2", "n_embd": 96, "n_head": 2, "n_inner": 200},  # head size 48
    "gpt2-wide-head": {"model_type": "gpt2", "n_embd": 192, "n_head": 1, "activation_function": "gelu"},
    "llama": _LLAMA | {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
    "llama3": _LLAMA
    | {"model_type": "llama", "tie_word_embeddings": True}
    | {"rope_parameters": _LLAMA3_ROPE | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    "mistral": _LLAMA | {"model_type": "mistral", "head_dim": 20, "sliding_window": 7},
    "phi3": _LLAMA
    | {"model_type": "phi3", "hidden_size": 96, "num_attention_heads": 4, "sliding_window": 9}
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.75}},
    "qwen2": _LLAMA | {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "qwen3": _LLAMA | {"model_type": "qwen3", "head_dim": 24},
}


def tokenizer():
    """One token a byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=EOS)


def model(architecture="gpt2", seed=0, **changes):
    """Every weight, gain and bias is random and large enough that a fault anywhere changes the tokens."""
    common = {"num_hidden_layers": 2, "max_position_embeddings": 128, "vocab_size": VOCABULARY}
    ids = {"bos_token_id": EOS_ID, "eos_token_id": EOS_ID, "pad_token_id": None}
    fields = common | ids | ARCHITECTURES.get(architecture, {"model_type": architecture}) | changes
    module = AutoModelForCausalLM.from_config(AutoConfig.for_model(**fields)).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in module.named_parameters():
        is_gain = parameter.dim() == 1 and name.endswith("weight")
        parameter.copy_(0.15 * torch.randn(parameter.shape, generator=generator) + is_gain)
    return module


def save(module, folder):
    """As a transformers folder with its tokenizer."""
    module.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def greedy(module, prompt_ids, count):
    """`count` tokens from transformers.generate, past any EOS."""
    ids = torch.tensor([prompt_ids], device=module.device)
    options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": 10**6, "pad_token_id": 0}
    return module.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt_ids) :].tolist()
