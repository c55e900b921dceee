"""Loads models, and says which one a store came from."""

import hashlib
import itertools
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from actfeed._core.arrays import to_numpy
from actfeed._hub import loading
from actfeed_proto.errors import InvalidArgumentError
from actfeed_proto.spelling import option
from actfeed_storage.base.dtypes import DTYPES, float_name
from actfeed_storage.base.extras import import_extra

if TYPE_CHECKING:
    import torch

_SAMPLED_WEIGHTS = 4096


def load_model(
    name: str, revision: str | None, dtype: str | None, trust_remote_code: bool
) -> "torch.nn.Module":
    """The model in the class that it was saved from, so that modules have their usual names."""
    import torch

    transformers = import_extra("transformers", "harvest")
    options = {"revision": revision, "trust_remote_code": trust_remote_code}
    precision = "auto" if dtype is None else getattr(torch, float_name(dtype))
    version = tuple(map(int, transformers.__version__.split(".")[:2]))
    typed = {"dtype" if version >= (4, 56) else "torch_dtype": precision}
    with loading("model", name), torch.device("cpu"):  # Not torch's default device.
        config = transformers.AutoConfig.from_pretrained(name, **options)
        saved_as = (config.architectures or ["AutoModel"])[0]
        if trust_remote_code and (remote := getattr(config, "auto_map", None)):
            autos = (auto for auto, code in remote.items() if str(code).endswith(f".{saved_as}"))
            saved_as = next(autos, saved_as)
        loader = getattr(transformers, saved_as, transformers.AutoModel)
        model: torch.nn.Module = loader.from_pretrained(name, **options, **typed)
    return model


def chosen_device(device: Any) -> Any:
    """This rank's GPU for "cuda", and for "auto" if there is one."""
    import torch

    from actfeed._torch.ranks import local_rank

    if str(device) not in ("auto", "cuda"):
        return device
    if not (gpus := torch.cuda.device_count()):
        return "cpu" if device == "auto" else device
    if str(device) == "cuda" and torch.cuda.is_initialized() and torch.cuda.current_device():
        return f"cuda:{torch.cuda.current_device()}"  # The program has chosen with set_device.
    return f"cuda:{local_rank() % gpus}"


def place(model: "torch.nn.Module", device: Any) -> None:
    import torch

    device = chosen_device(device)
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InvalidArgumentError(
            f"cannot use {option('device')} {str(device)!r} ({error}); "
            "choose another, such as 'cpu'"
        ) from error
    model.to(device)


def input_device(model: "torch.nn.Module") -> "torch.device":
    import torch

    tensors = itertools.chain(model.parameters(), model.buffers())
    return next((t.device for t in tensors if not t.is_meta), torch.device("cpu"))


def cached_commit(name: str, revision: str | None) -> str | None:
    """The commit that `revision` stood for when `name` was last loaded from the hub."""
    if os.path.exists(name):
        return None
    hub = import_extra("huggingface_hub", "harvest")
    for file in ("config.json", "tokenizer_config.json"):
        if isinstance(cached := hub.try_to_load_from_cache(name, file, revision=revision), str):
            return Path(cached).parent.name
    return revision


def fingerprint(model: "torch.nn.Module") -> str:
    """A digest of the configuration and of values spread through every weight.

    It tells checkpoints apart wherever they were loaded from, without reading them whole.
    """
    import torch

    config: dict[str, Any] = getattr(getattr(model, "config", None), "to_dict", dict)()
    kept = {k: v for k, v in config.items() if k[0] != "_" and k != "transformers_version"}
    digest = hashlib.sha256(json.dumps(kept, default=lambda value: type(value).__name__).encode())
    for name, weight in model.state_dict().items():
        if not hasattr(weight, "is_meta"):
            continue
        digest.update(f"{name} {weight.dtype} {list(weight.shape)}".encode())
        dense = weight.layout == torch.strided and not (weight.is_meta or weight.is_quantized)
        if dense and not weight.is_complex():
            # An odd step does not fall on one column of a matrix whose width is a power of two.
            digest.update(raw_bytes(weight, name, weight.numel() // _SAMPLED_WEIGHTS | 1))
    return digest.hexdigest()[:32]


def raw_bytes(tensor: "torch.Tensor", what: str, step: int = 1) -> bytes:
    """The bytes of every `step`th value, even of a type that neither NumPy nor a store holds."""
    import torch

    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if str(tensor.dtype).removeprefix("torch.") not in DTYPES:
        tensor = tensor.detach().view(getattr(torch, f"int{8 * tensor.element_size()}"))
    return to_numpy(tensor.reshape(-1)[::step], what).tobytes()
