"""Where the hook points that TransformerLens names lie in the models of `transformers`."""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Point(NamedTuple):
    """A value that is the input or the output of a module, or follows from that alone."""

    module: str
    side: str
    convert: Callable[[torch.Tensor], torch.Tensor] | None = None


class _Block(NamedTuple):
    """The modules of one layer. The defaults are Llama's."""

    architecture: str
    mlp_norm: str = "post_attention_layernorm"
    attention_projection: str = "self_attn.o_proj"
    mlp_projection: str = "mlp.down_proj"
    attention_out: str = "self_attn"
    """This and `mlp_out` give what is added to the residual stream."""
    mlp_out: str = "mlp"


# From Gemma 2 on, a norm follows each sublayer too, and Llama's name for the MLP's norm is taken.
_SANDWICH = {
    "mlp_norm": "pre_feedforward_layernorm",
    "attention_out": "post_attention_layernorm",
    "mlp_out": "post_feedforward_layernorm",
}
_BLOCKS = {
    "GPT2Block": _Block("GPT-2", "ln_2", "attn.c_proj", "mlp.c_proj", "attn"),
    "GPTNeoXLayer": _Block(
        "GPT-NeoX",
        attention_projection="attention.dense",
        mlp_projection="mlp.dense_4h_to_h",
        attention_out="attention",
    ),
    "LlamaDecoderLayer": _Block("Llama"),
    "MistralDecoderLayer": _Block("Mistral"),
    "Qwen2DecoderLayer": _Block("Qwen2"),
    "Qwen3DecoderLayer": _Block("Qwen3"),
    "GemmaDecoderLayer": _Block("Gemma"),
    "Gemma2DecoderLayer": _Block("Gemma 2", **_SANDWICH),
    "Gemma3DecoderLayer": _Block("Gemma 3", **_SANDWICH),
}


def hook_points(model: torch.nn.Module) -> dict[str, Point]:
    """Each name that the model has. It has none unless it holds one stack of known layers."""
    stacks = [
        (name, module)
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.ModuleList) and len(module) and all(map(_block_of, module))
    ]
    if len(stacks) != 1:
        return {}
    [(path, layers)] = stacks
    return {
        f"blocks.{number}.{name}": point._replace(
            module=f"{path}.{number}.{point.module}".strip(".")
        )
        for number, layer in enumerate(layers)
        for name, point in _layer_points(layer).items()
    }


def why_absent(model: torch.nn.Module, name: str) -> str | None:
    """Why the model lacks a name that looks like one of TransformerLens's."""
    if not re.search(r"(^|\.)hook_", name):
        return None
    if not (points := hook_points(model)):
        known = ", ".join(block.architecture for block in _BLOCKS.values())
        return (
            f"TransformerLens's names are known for {known}, and not for {type(model).__name__}; "
            "name a module instead, such as one that `actfeed hooks` lists"
        )
    if name.endswith(".hook_resid_mid") and "blocks.0.hook_resid_mid" not in points:
        return "its attention and its MLP both read hook_resid_pre, so use that"
    layers = len({point.split(".")[1] for point in points})
    names = ", ".join(point.split(".", 2)[2] for point in points if point.startswith("blocks.0."))
    return f"under blocks.0 to blocks.{layers - 1} it has {names}"


def _block_of(layer: torch.nn.Module) -> _Block | None:
    """A subclass, or a repository's own class of the same name, may compute something else."""
    kind = type(layer)
    return _BLOCKS.get(kind.__name__) if kind.__module__.startswith("transformers.") else None


def _layer_points(layer: torch.nn.Module) -> dict[str, Point]:
    block = _block_of(layer)
    assert block
    attention: Any = layer.get_submodule(block.attention_projection.partition(".")[0])
    head_size = getattr(attention, "head_dim", None) or attention.head_size
    points = {
        "hook_resid_pre": Point("", "input"),
        "attn.hook_z": Point(
            block.attention_projection, "input", lambda z: z.unflatten(-1, (-1, head_size))
        ),
        "hook_attn_out": Point(block.attention_out, "output"),
        "hook_resid_mid": Point(block.mlp_norm, "input"),
        "hook_mlp_in": Point(block.mlp_norm, "input"),
        "ln2.hook_normalized": Point(
            block.mlp_norm,
            "input",
            functools.partial(_normalized, layer.get_submodule(block.mlp_norm)),
        ),
        "mlp.hook_post": Point(block.mlp_projection, "input"),
        "hook_mlp_out": Point(block.mlp_out, "output"),
        "hook_resid_post": Point("", "output"),
    }
    if getattr(layer, "use_parallel_residual", False):
        del points["hook_resid_mid"]
    return points


def _normalized(norm: Any, value: torch.Tensor) -> torch.Tensor:
    """What the norm gives before its weight and its bias, which no module returns."""
    epsilon = norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps
    centred = isinstance(norm, torch.nn.LayerNorm)
    normalize = torch.nn.functional.layer_norm if centred else torch.nn.functional.rms_norm
    wide = value.to(torch.promote_types(value.dtype, torch.float32))
    return normalize(wide, value.shape[-1:], eps=epsilon).to(value.dtype)
