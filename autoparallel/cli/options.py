"""The options that several commands share, and how their text is read."""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from autoparallel import limits
from autoparallel.ir.sharding.placements import Codes
from autoparallel.options import AUTO, OPTIONS, SEARCHED_ON_REQUEST, checked

TargetName = Annotated[
    str,
    typer.Argument(
        metavar="TARGET",
        help="module:function that returns (model, args); a .pt2 file; or a Hugging Face model's name or folder.",
    ),
]
Batch = Annotated[int | None, typer.Option(min=1, metavar="N", help="Global batch of a Hugging Face model.")]
Seq = Annotated[int | None, typer.Option(min=1, metavar="N", help="Sequence length of a Hugging Face model.")]
Pins = Annotated[
    list[str] | None,
    typer.Option(metavar="GLOB=PLACEMENTS", help="Fix a layout, as in 'mlp.up_proj.weight=S1,S0'. May be repeated."),
]
PlanFile = Annotated[Path, typer.Argument(metavar="PLAN", help="A file written by `plan --out` or `Plan.save`.")]
Html = Annotated[Path | None, typer.Option(metavar="FILE", help="Write a self-contained HTML report.")]

_MAX_SIZES = 16  # each is a search of its own
_PLACEMENT = re.compile(r"(?:shard|s)\(?(?:dim=)?(-?[0-9]+)\)?|(replicate|r|partial|p)(?:\(\))?")


def _items(text: str, separators: str) -> list[str]:
    """Return the lower-case items of `a,b`, `(a, b)`, `[a, b]` or `(a,)`."""
    bracketed = re.fullmatch(r"\((.*?),?\s*\)|\[(.*)\]", text.strip())
    inside = (bracketed[1] or bracketed[2] or "") if bracketed else text
    return [item.strip() for item in re.split(separators, inside.lower())]


def parse_mesh(text: str) -> tuple[int, ...]:
    sizes = _items(text, "[,x\N{MULTIPLICATION SIGN}]")
    if not all(re.fullmatch("0*[1-9][0-9]{0,17}", size) for size in sizes):
        raise ValueError(f"--mesh takes positive whole numbers, as in 8, 8,8 or 8x8; got {text!r}.")
    return tuple(map(int, sizes))


def parse_gpus(text: str) -> tuple[int, ...]:
    """Return the numbers of devices in rising order, each once."""
    counts = _items(text, ",")
    if not all(re.fullmatch("0*[1-9][0-9]{0,99}", count) for count in counts):
        raise ValueError(f"--gpus takes positive whole numbers, as in 64 or 8,16,64; got {text!r}.")
    limits.require_within(len(set(map(int, counts))), _MAX_SIZES, "--gpus", "sizes")
    return tuple(sorted(set(map(int, counts))))


def parse_pins(texts: Sequence[str] | None) -> dict[str, Codes]:
    pins: dict[str, Codes] = {}
    for text in texts or ():
        pattern, _, placements = (part.strip() for part in text.partition("="))
        matches = [_PLACEMENT.fullmatch(item) for item in _items(placements, ",")]
        if not pattern or not all(matches):
            raise ValueError(
                "--pin takes a name and one placement per mesh axis, as in 'mlp.up_proj.weight=S1,S0' or "
                f"'lm_head=Shard(0),Replicate()'; got {text!r}."
            )
        pins.pop(pattern, None)  # a later pin overrides an earlier one
        pins[pattern] = tuple(f"S{match[1]}" if match[1] else match[2][0].upper() for match in matches if match)
    return pins


def _parse_count(name: str, text: str) -> int | str:
    count = text.strip().lower()
    if count == AUTO:
        return count
    if not re.fullmatch("0*[1-9][0-9]{0,17}", count):
        raise ValueError(f"--{name} takes a positive whole number or auto; got {text!r}.")
    return checked(name, int(count))


def _parse_roles(text: str | None) -> list[str | None] | None:
    return [None if word in ("auto", "none", "") else word for word in _items(text, ",")] if text else None


def _parse_outputs(text: str | None) -> list[str | int] | None:
    names = [name.strip() for name in (text or "").split(",") if name.strip()]
    return [int(name) if re.fullmatch("-?[0-9]{1,9}", name) else name for name in names] or None


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "optimizer": lambda text: None if text == "none" else text,
    **{name: functools.partial(_parse_count, name) for name, option in OPTIONS.items() if option.most},
    "roles": _parse_roles,
    "outputs": _parse_outputs,
}


def _flag(name: str) -> inspect.Parameter:
    option = OPTIONS[name]
    default = AUTO if name in SEARCHED_ON_REQUEST else option.default
    kind = bool if isinstance(default, bool) else str | None if name in _PARSERS or isinstance(default, str) else float
    spellings = [f"--{name.replace('_', '-')}"] if default is False else []  # such a switch needs no --no- form
    annotation: Any = Annotated[kind, typer.Option(*spellings, metavar=option.metavar, help=option.flag_help)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def with_flags(*names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command a flag for each of these `PlanOptions`. Their values reach it in its keyword `options`."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run(**given: Any) -> None:
            flags = {name: given.pop(name) for name in names}
            command(**given, options={name: _PARSERS[name](x) if name in _PARSERS else x for name, x in flags.items()})

        own = inspect.signature(command).parameters.values()
        parameters = [each for old in own for each in (map(_flag, names) if old.name == "options" else [old])]
        vars(run)["__signature__"] = inspect.Signature(parameters)
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        return run

    return decorate


def config_file(target: str) -> Path:
    return Path(target, "config.json") if os.path.isdir(target) else Path(target)


def check_target(target: str, batch: int | None, seq: int | None) -> None:
    """Refuse, before torch is imported, a batch or a local Hugging Face config that is past the limits."""
    limits.check_input_shape((batch or 1, seq or 1), "The batch")
    fields = None
    with contextlib.suppress(OSError, ValueError, RecursionError):  # loading the target says what is wrong with it
        fields = json.loads(config_file(target).read_bytes()) if batch and config_file(target).is_file() else None
    if isinstance(fields, dict):
        limits.check_config(fields, target)


def check_outputs(outputs: Sequence[Path | None], inputs: Sequence[str | Path] = ()) -> None:
    """Refuse, before any work, a file that cannot be written or that would replace another of the same run."""
    taken = {Path(path).resolve() for path in inputs if os.path.isfile(path)}
    for path in filter(None, outputs):
        resolved = path.resolve()
        if resolved.is_dir() or not resolved.parent.is_dir():
            raise ValueError(
                f"Cannot write {path}: {'it is a folder' if path.is_dir() else 'its folder does not exist'}."
            )
        if resolved in taken:
            raise ValueError(f"Cannot write {path}: this command also reads or writes it.")
        taken.add(resolved)
