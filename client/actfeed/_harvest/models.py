"""Loads models, and says which one a store came from."""

import hashlib
import itertools
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from actfeed._core.arguments import warn
from actfeed._core.arrays import to_numpy
from actfeed._harvest.failures import brief
from actfeed._hub import loading
from actfeed_proto.errors import InvalidArgumentError
from actfeed_proto.spelling import option
from actfeed_storage.base.dtypes import DTYPES, float_name
from actfeed_storage.base.extras import import_extra

if TYPE_CHECKING:
    import torch

_SAMPLED_WEIGHTS = 4096


def load_model(
    name: str,
    revision: str | None,
    dtype: str | None,
    trust_remote_code: bool,
    device_map: Any = None,
) -> "torch.nn.Module":
    """The model in the class that it was saved from, so that modules have their usual names."""
    import torch

    transformers = import_extra("transformers", "harvest")
    options = {"revision": revision, "trust_remote_code": trust_remote_code}
    precision = "auto" if dtype is None else getattr(torch, float_name(dtype))
    version = tuple(map(int, transformers.__version__.split(".")[:2]))
    weights = {"dtype" if version >= (4, 56) else "torch_dtype": precision}
    if device_map is not None:
        import_extra("accelerate", "harvest")
        weights |= {"device_map": device_map, "max_memory": _own_memory()}
    with loading("model", name), torch.device("cpu"):  # Not torch's default device.
        config = transformers.AutoConfig.from_pretrained(name, **options)
        saved_as = (config.architectures or ["AutoModel"])[0]
        if trust_remote_code and (remote := getattr(config, "auto_map", None)):
            autos = (auto for auto, code in remote.items() if str(code).endswith(f".{saved_as}"))
            saved_as = next(autos, saved_as)
        loader = getattr(transformers, saved_as, transformers.AutoModel)
        try:
            model: torch.nn.Module = loader.from_pretrained(name, **options, **weights)
        except ImportError as error:
            if (text := config.get_text_config()) is config:
                raise
            # Another tower needs a package, as Gemma 3n's for images needs timm.
            model, report = transformers.AutoModelForCausalLM.from_pretrained(
                name, config=text, output_loading_info=True, **options, **weights
            )
            if report["missing_keys"]:
                raise
            warn(
                f"only the text tower of {name!r} is loaded, as a {type(model).__name__}, with "
                f"that class's names for its modules; the rest cannot be ({brief(error)})"
            )
    return model


def _own_memory() -> dict[int | str, int] | None:
    """The room that this rank has on each device, if it shares its host's GPUs with others."""
    import torch

    from actfeed._torch.ranks import local_rank, local_ranks

    gpus, ranks = torch.cuda.device_count(), local_ranks()
    if not gpus or ranks == 1:
        return None
    if gpus < ranks:
        raise InvalidArgumentError(
            f"{option('device_map')} gives each rank GPUs of its own, but this host has {ranks} "
            f"ranks and {gpus} GPUs; start fewer ranks"
        )
    own = range(gpus)[gpus // ranks * local_rank() :][: gpus // ranks]
    return {
        **{gpu: torch.cuda.mem_get_info(gpu)[0] for gpu in own},
        "cpu": psutil.virtual_memory().available // ranks,
    }


def entry(model: Any, medium: str) -> Callable[..., object]:
    """What to call with only "text", an "image" or "audio". CLIP's `forward` needs two of them."""
    call: Callable[..., object] = model
    is_known = type(model).__module__.startswith("transformers.")
    return getattr(model, f"get_{medium}_features", call) if is_known else call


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
    file = loaded_file(name, revision, "config.json", "tokenizer_config.json")
    return file.parent.name if file else revision


def loaded_file(name: str, revision: str | None, *files: str) -> Path | None:
    """The first of these that a folder has, or that has been fetched from a repository."""
    if os.path.exists(name):
        return next(filter(Path.is_file, (Path(name, file) for file in files)), None)
    hub = import_extra("huggingface_hub", "harvest")
    cached = (hub.try_to_load_from_cache(name, file, revision=revision) for file in files)
    return next((Path(file) for file in cached if isinstance(file, str)), None)


def fingerprint(model: "torch.nn.Module") -> str:
    """A digest of the configuration and of values spread through every weight.

    It tells checkpoints apart wherever they were loaded from, without reading them whole.
    """
    import torch

    config: dict[str, Any] = getattr(getattr(model, "config", None), "to_dict", dict)()
    kept = {k: v for k, v in config.items() if k[0] != "_" and k != "transformers_version"}
    digest = hashlib.sha256(json.dumps(kept, default=lambda value: type(value).__name__).encode())
    for name, weight in _weights(model):
        if not hasattr(weight, "is_meta"):
            continue
        digest.update(f"{name} {weight.dtype} {list(weight.shape)}".encode())
        dense = weight.layout == torch.strided and not (weight.is_meta or weight.is_quantized)
        if dense and not weight.is_complex():
            # An odd step does not fall on one column of a matrix whose width is a power of two.
            digest.update(raw_bytes(weight, name, weight.numel() // _SAMPLED_WEIGHTS | 1))
    return digest.hexdigest()[:32]


def _weights(model: "torch.nn.Module") -> Iterator[tuple[str, Any]]:
    """Those that a device map has left in memory or on disk are read from there."""
    for name, weight in model.state_dict().items():
        if getattr(weight, "is_meta", False):
            owner, _, own_name = name.rpartition(".")
            hook = getattr(model.get_submodule(owner), "_hf_hook", None)
            if (offloaded := getattr(hook, "weights_map", None)) is not None:
                weight = offloaded[own_name].to(weight.dtype)
        yield name, weight


def raw_bytes(tensor: "torch.Tensor", what: str, step: int = 1) -> bytes:
    """The bytes of every `step`th value, even of a type that neither NumPy nor a store holds."""
    import torch

    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if str(tensor.dtype).removeprefix("torch.") not in DTYPES:
        tensor = tensor.detach().view(getattr(torch, f"int{8 * tensor.element_size()}"))
    return to_numpy(tensor.reshape(-1)[::step], what).tobytes()
