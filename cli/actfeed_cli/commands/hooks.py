"""`actfeed hooks`."""

from typing import Annotated

from typer import Argument, Option

from actfeed_cli.terminal import console, table
from actfeed_proto.errors import InvalidArgumentError


def command(
    model: Annotated[str, Argument(metavar="MODEL", help="A Hugging Face name or a folder.")],
    patterns: Annotated[
        list[str] | None,
        Argument(metavar="[HOOK]...", help="As for `actfeed harvest --hook`. Default: all."),
    ] = None,
    images: Annotated[
        bool, Option("--images", help="List a multimodal model's for images.")
    ] = False,
    audio: Annotated[bool, Option("--audio", help="List a multimodal model's for audio.")] = False,
    device_map: Annotated[
        str | None, Option(metavar="auto", help="Spread the model over several GPUs.")
    ] = None,
    revision: Annotated[str | None, Option(help="The model's branch, tag or commit.")] = None,
    model_dtype: Annotated[
        str | None, Option(help="The type to compute in. Default: the checkpoint's.")
    ] = None,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Let the model run code from its repository.")
    ] = False,
) -> None:
    """List a model's hooks, with the shape and the bytes of what each gives."""
    if images and audio:
        raise InvalidArgumentError("give either --images or --audio")
    from actfeed._harvest.listing import list_hooks
    from actfeed._harvest.loading import Loading

    loading = Loading(model, None, None, revision, model_dtype, trust_remote_code, device_map)
    medium = "images" if images else "audio" if audio else None
    if not (found := list_hooks(loading, patterns or (), medium)):
        raise InvalidArgumentError(
            "a forward pass reaches none of those; name modules that run, or choose another tower "
            "with --images or --audio"
        )
    rows = (
        (name, f"[{', '.join(map(str, shape))}]", dtype, size) for name, shape, dtype, size in found
    )
    console().print(table(("hook", "shape", "type", "bytes"), rows))
