"""The entry point: finds the subcommands and turns errors into messages."""

import importlib
import pkgutil
import sys
import warnings
from importlib.metadata import version
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from actfeed_cli import commands
from actfeed_cli.terminal import complain
from actfeed_proto.errors import Error
from actfeed_proto.spelling import spelled_as

# Arguments in Python whose flags go by other names.
_ALIASES = {"files": "text", "hooks": "hook"}


class _Command(TyperCommand):
    """While it runs, messages name its flags in place of Python's arguments."""

    def invoke(self, ctx: Any) -> Any:
        flags = {p.name: p.opts[0] for p in self.params if p.name and p.opts[0].startswith("--")}
        aliases = {name: flags[own] for name, own in _ALIASES.items() if own in flags}
        with spelled_as(flags | aliases):
            return super().invoke(ctx)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(version("actfeed"))
        raise typer.Exit


def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Store model activations, and stream them, shuffled, to sparse-autoencoder trainers."""


def build_app() -> typer.Typer:
    app = typer.Typer(
        callback=_root,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for module in pkgutil.iter_modules(commands.__path__):
        command = importlib.import_module(f"{commands.__name__}.{module.name}").command
        app.command(module.name.rstrip("_"), cls=_Command)(command)
    return app


def main(arguments: list[str] | None = None) -> None:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: complain("warning", message)
            build_app()(arguments, prog_name="actfeed")
    except Error as error:
        complain("error", error)
        sys.exit(1)
