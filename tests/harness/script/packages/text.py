"""A tiny language model, its tokenizer, rows of unequal length, and what a careful script adds to the Trainer."""

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, TrainerCallback

WORDS = ["<pad>", "<end>", "<unknown>", *["the", "loss", "went", "up", "down", "and", "then", "it", "stayed", "there"]]


def make_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=len(WORDS), pad_token_id=0, eos_token_id=1, **sizes))


def make_tokenizer():
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<unknown>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")


def make_texts(count):
    return [" ".join(WORDS[3 + (row * place) % 10] for place in range(3 + row * 7 % 11)) + " " for row in range(count)]


class StopOnBadGradient(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **_):
        if not all(weight.grad.isfinite().all() for weight in model.parameters() if weight.grad is not None):
            raise FloatingPointError(f"the gradient of step {state.global_step} is not finite")
