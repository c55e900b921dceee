"""Finds the modules to harvest, and captures their values in one forward pass."""

import difflib
import fnmatch
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch

from actfeed._harvest import lens
from actfeed._harvest.failures import ModelFailure, brief
from actfeed_proto.errors import Error, InvalidArgumentError, NotFoundError
from actfeed_storage.base.arguments import listing
from actfeed_storage.format.manifest import check_array_name

_COLUMNS = ("token", "doc", "position", "special")


class Hook(NamedTuple):
    array: str
    module: str
    side: str
    """Either "input" or "output"."""
    point: lens.Point | None = None
    """Where the value is found, if `module` is a name from TransformerLens."""


ToRows = Callable[[Hook, torch.Tensor], torch.Tensor]
"""Makes rows of a hook's value. It must copy: a later module may change the value in place."""


class _PassComplete(Exception):
    """Every hook has its value, so the rest of the model need not run."""


def resolve_hooks(model: torch.nn.Module, specs: str | Iterable[str]) -> list[Hook]:
    """The hooks that specs of the form `[NAME=]MODULE[:input]` select."""
    modules = [name for name, _ in model.named_modules(remove_duplicate=False) if name]
    points = lens.hook_points(model)
    specs = [specs] if isinstance(specs, str) else specs
    if isinstance(specs, Mapping):
        specs = [f"{name}={module}" for name, module in specs.items()]
    hooks = list(
        dict.fromkeys(hook for spec in specs for hook in _expand(spec, model, modules, points))
    )
    if not hooks:
        raise InvalidArgumentError(f"give at least one hook; the model has {_outline(modules)}")
    taken = {*_COLUMNS, *norm_columns(hooks).values()}
    for hook in hooks:
        if check_array_name(hook.array) in taken:
            raise InvalidArgumentError(
                f"two arrays would be named {hook.array!r}; rename the one from {hook.module!r} "
                "with NAME=MODULE, with a * in NAME if MODULE matches several modules"
            )
        taken.add(hook.array)
    return hooks


def norm_columns(hooks: Sequence[Hook]) -> dict[str, str]:
    """The name of each array's norm column."""
    return {hook.array: "norm" if len(hooks) == 1 else f"{hook.array}_norm" for hook in hooks}


def capture(
    model: torch.nn.Module, hooks: Sequence[Hook], forward: Callable[[], object], to_rows: ToRows
) -> dict[str, torch.Tensor]:
    """Each hook's rows, from a call of `forward` that is cut short after the last of them."""
    rows: dict[str, torch.Tensor] = {}

    def record(hook: Hook, value: torch.Tensor | None) -> None:
        if hook.array in rows:
            return
        if value is None:
            raise InvalidArgumentError(
                f"the {hook.side} of {hook.module!r} holds no tensor; hook another module"
            )
        rows[hook.array] = to_rows(hook, value)
        if len(rows) == len(hooks):
            raise _PassComplete

    with suppress(_PassComplete):
        watch(model, hooks, forward, record)
    if missed := [hook.module for hook in hooks if hook.array not in rows]:
        raise InvalidArgumentError(
            f"the forward pass never calls {listing(missed)}; hook a module that runs, "
            "such as one layer and not the list of layers"
        )
    return {hook.array: rows[hook.array] for hook in hooks}


def watch(
    model: torch.nn.Module,
    hooks: Sequence[Hook],
    forward: Callable[[], object],
    see: Callable[[Hook, torch.Tensor | None], None],
) -> None:
    """Calls `forward`, and `see` with each value that a hook takes in it, if that is a tensor."""

    def called(
        hook: Hook, point: lens.Point, _module: object, args: Any, kwargs: Any, *output: Any
    ) -> None:
        value = _first_tensor(output if point.side == "output" else (args, kwargs))
        see(hook, point.convert(value) if point.convert and value is not None else value)

    with ExitStack() as attached, torch.no_grad():
        for hook in hooks:
            point = hook.point or lens.Point(hook.module, hook.side)
            module = model.get_submodule(point.module)
            before = point.side == "input"
            register: Any = (
                module.register_forward_pre_hook if before else module.register_forward_hook
            )
            handle = register(functools.partial(called, hook, point), with_kwargs=True)
            attached.enter_context(handle)
        try:
            forward()
        except (Error, _PassComplete):
            raise
        except Exception as error:
            raise ModelFailure(f"the model fails ({brief(error)})") from error


def copied(_hook: Hook, value: torch.Tensor) -> torch.Tensor:
    """For `capture`: the whole value."""
    return value.clone()


def _expand(
    spec: str, model: torch.nn.Module, modules: Sequence[str], points: Mapping[str, lens.Point]
) -> list[Hook]:
    name, _, target = (part.strip() for part in spec.rpartition("="))
    pattern, _, side = target.partition(":")
    side = side or "output"
    if side not in ("input", "output"):
        raise InvalidArgumentError(f"hook {spec!r} ends in ':{side}'; use ':input' or ':output'")
    # A pattern that matches modules means only those, whatever else it would match.
    found = _matches(pattern, modules)
    named = {} if found else points
    hooks = []
    for module, matched in (found or _matches(pattern, points)).items():
        default = f"{module}.input" if side == "input" else module
        hooks.append(Hook(name.replace("*", matched) or default, module, side, named.get(module)))
    if hooks:
        return hooks
    near = [module for module in modules if fnmatch.fnmatchcase(module, f"*.{pattern}")][:5]
    if not near and (reason := lens.why_absent(model, pattern)):
        raise NotFoundError(f"the model has no {pattern!r}: {reason}")
    near = near or difflib.get_close_matches(pattern, [*modules, *points], 5)
    hint = f"near matches: {', '.join(map(repr, near))}" if near else None
    raise NotFoundError(
        f"the model has no module {pattern!r}; {hint or f'it has {_outline(modules)}'}"
    )


def _matches(pattern: str, names: Iterable[str]) -> dict[str, str]:
    """The names that match, each with the parts of it that the pattern's wildcards stand for."""
    wanted, found = pattern.split("."), {}
    for name in names:
        parts = name.split(".")
        if len(parts) == len(wanted) and all(map(fnmatch.fnmatchcase, parts, wanted)):
            found[name] = ".".join(p for p, w in zip(parts, wanted, strict=True) if p != w)
    return found


def _outline(modules: Iterable[str]) -> str:
    """The modules, with numbered layers folded into one pattern."""
    return listing(
        {".".join("*" if part.isdigit() else part for part in name.split(".")) for name in modules}
    )


def _first_tensor(value: Any) -> torch.Tensor | None:
    if isinstance(value, torch.Tensor):
        return value
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return next((found for found in map(_first_tensor, value) if found is not None), None)
    return None
