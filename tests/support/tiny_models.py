"""Tiny random models of real architectures, saved as `save_pretrained` would."""

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

WORDS = [
    "<end>",
    "<unknown>",
    *["the", "a", "rank", "stage", "plan", "op", "stream", "waits", "sends", "for", "and", "on"],
]
TEXT = "\n".join(" ".join(WORDS[2 + (line * word + line) % 12] for word in range(3 + line % 9)) for line in range(40))
CONVERSATIONS = [
    [
        {"role": role, "content": " ".join(line.split()[turn : turn + 1 + (number + turn) % 3])}
        for turn, role in enumerate(["user", "assistant"] * (1 + (len(line.split()) > 5)))
    ]
    for number, line in enumerate(TEXT.splitlines())
]
FAMILIES = ["gpt2", "llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3", "gpt_neox", "granite"]
MIXTURES = ["mixtral", "qwen3_moe", "gpt_oss"]
_SIZES = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 4, "max_position_embeddings": 64}
_GROUPED = {"num_key_value_heads": 2, "intermediate_size": 24}
_GEMMA = _GROUPED | {
    "head_dim": 4,
    "sliding_window": 3,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
_EXPERTS = _GROUPED | {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
_EXTRAS = {
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "mistral": _GROUPED | {"sliding_window": 3},
    "qwen3": _GROUPED | {"head_dim": 4, "tie_word_embeddings": True},
    "gemma2": _GEMMA | {"final_logit_softcapping": 1.0},
    "gemma3_text": _GEMMA,
    "gpt_neox": {"intermediate_size": 24, "rotary_pct": 0.5},
    "granite": _GROUPED | {"embedding_multiplier": 12.0, "logits_scaling": 4.0, "residual_multiplier": 0.5},
    "bloom": {},
    "mixtral": _EXPERTS | {"num_local_experts": 4},
    "qwen3_moe": _EXPERTS | {"num_experts": 4, "moe_intermediate_size": 8, "head_dim": 4, "mlp_only_layers": [1]},
    "gpt_oss": _GEMMA | _EXPERTS | {"num_local_experts": 4},
}


def tiny_config(family, **changes):
    tokens = {"vocab_size": 32, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None, "initializer_range": 0.1}
    return AutoConfig.for_model(family, **_SIZES | tokens | _EXTRAS.get(family, _GROUPED) | changes)


def save_tiny_model(family, folder, dtype=torch.float32, config=(), **options):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(tiny_config(family, **dict(config)), dtype=dtype)
    model.save_pretrained(folder, **options)
    return model.train()


def save_tokenizer(folder):
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "<unknown>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", unk_token="<unknown>")
    tokenizer.add_special_tokens({"extra_special_tokens": ["<user>", "<assistant>", "<system>"]})
    tokenizer.chat_template = "{% for turn in messages %}<{{ turn.role }}> {{ turn.content }} <end> {% endfor %}"
    tokenizer.save_pretrained(folder)
    return tokenizer
