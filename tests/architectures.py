"""A tiny random model of each architecture that has TransformerLens's hook names."""

import torch
import transformers

_SIZES = {
    "vocab_size": 50,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 32,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_GATED = {"intermediate_size": 24, "num_key_value_heads": 2, "rms_norm_eps": 0.01}
_NEOX = {"intermediate_size": 24, "rotary_pct": 0.5}
_GEMMA = {**_GATED, "head_dim": 8}
ARCHITECTURES = {
    "gpt2": ("gpt2", {"layer_norm_epsilon": 0.01, "n_ctx": 32}),
    "neox": ("gpt_neox", _NEOX),
    "neox-serial": ("gpt_neox", {**_NEOX, "use_parallel_residual": False}),
    "llama": ("llama", _GATED),
    "mistral": ("mistral", _GATED),
    "qwen2": ("qwen2", _GATED),
    "qwen3": ("qwen3", {**_GATED, "head_dim": 8}),
    "gemma": ("gemma", _GEMMA),
    "gemma2": ("gemma2", {**_GEMMA, "query_pre_attn_scalar": 8}),
    "gemma3": ("gemma3_text", {**_GEMMA, "query_pre_attn_scalar": 8}),
}
POINTS = [
    "hook_resid_pre",
    "attn.hook_z",
    "hook_attn_out",
    "hook_resid_mid",
    "hook_mlp_in",
    "ln2.hook_normalized",
    "mlp.hook_post",
    "hook_mlp_out",
    "hook_resid_post",
]
EVERY_POINT = ["blocks.*.hook_*", "blocks.*.*.hook_*"]


def tiny_model(architecture):
    """Norms and biases are random too, since as they are made they would hide a wrong hook."""
    kind, sizes = ARCHITECTURES[architecture]
    config = transformers.AutoConfig.for_model(kind, **_SIZES, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    torch.manual_seed(0)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    return model.eval()
