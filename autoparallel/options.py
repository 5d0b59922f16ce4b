"""The options that all entry points share, declared once for the API, the trainers and the command line.

This file imports no torch, so that `autoparallel --help` stays quick.
"""

import inspect
import numbers
import re
import textwrap
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, TypedDict, TypeVar

from autoparallel import limits

AUTO = "auto"
# What `rewrites=False` leaves out. A benchmark may leave out only some, to see what each one gives.
FUSED_KERNELS, CHUNKED_LOSS, MIN_CUT_RECOMPUTATION, ASYNC_TP, UNPADDING, RELAYS = REWRITES = (
    "fused kernels",
    "chunked loss",
    "min-cut recomputation",
    "async tensor parallelism",
    "unpadding",
    "one copy for each node",
)
Function = TypeVar("Function", bound=Callable[..., Any])


class Option(NamedTuple):
    default: Any
    doc: str  # for the docstring of each function that takes it
    flag_help: str
    metavar: str | None = None  # an option without one is a switch on the command line
    most: int | None = None  # for a count, which may also be "auto"


class PlanOptions(TypedDict, total=False):
    """The keywords of `parallelize`, `auto_parallel`, `AutoParallel` and `plan` that say which plans may be chosen."""

    optimizer: Annotated[
        str | None,
        Option(
            "adam",
            'The optimizer whose state and update are priced: "adam", "adamw", "adamw8bit", "adafactor", "muon", '
            '"momentum", "sgd" or None. You still make your own.',
            "adam, adamw, adamw8bit, adafactor, muon, momentum, sgd or none.",
            "NAME",
        ),
    ]
    recompute: Annotated[
        str,
        Option(
            AUTO,
            'Which activations backward computes again. "auto" recomputes only what the budget needs. The others are '
            '"none", "selective" and "full".',
            "auto, none, selective or full.",
            "MODE",
        ),
    ]
    offload: Annotated[
        str,
        Option(
            AUTO,
            "Whether saved activations, frozen weights and the optimizer's state may wait in the host's memory. "
            '"auto" moves them where nothing fits otherwise, or where that is faster. "none" never does.',
            "auto, or none to keep every tensor on the devices.",
            "MODE",
        ),
    ]
    time_limit: Annotated[
        float, Option(60, "The seconds that the search for a plan may take.", "For the solver.", "SECONDS")
    ]
    microbatches: Annotated[
        int | str,
        Option(
            1,
            'How many microbatches a step is split into. "auto" searches the count, and may also make a pipeline. '
            "The model must return its loss.",
            "A count, or auto, which may also make a pipeline. It needs the model's loss.",
            "N",
            limits.MAX_MICROBATCHES,
        ),
    ]
    microbatch_statistics: Annotated[
        bool,
        Option(
            False,
            "Whether BatchNorm and balancing losses may see one microbatch, instead of the whole batch.",
            "Let BatchNorm and balancing losses see one microbatch.",
        ),
    ]
    roles: Annotated[
        Sequence[str | None] | None,
        Option(
            None,
            'For each mesh axis, the usual layout to hold it to: "data", "fsdp", "tensor", "context", "expert" or '
            '"pipeline". None leaves an axis to the solver.',
            "For each axis: data, fsdp, tensor, context, expert, pipeline or auto.",
            "WORDS",
        ),
    ]
    outputs: Annotated[
        Sequence[str | int] | None,
        Option(
            None,
            'The only outputs to compute, by name or position, such as ["loss"].',
            "The only outputs to compute, as in loss.",
            "NAMES",
        ),
    ]
    compile: Annotated[
        bool,
        Option(
            False,
            "Whether the module compiles itself with Inductor. The plan is then priced with fused kernels.",
            "For a module that compiles itself.",
        ),
    ]
    rewrites: Annotated[
        bool,
        Option(
            True,
            "False prices and runs the model's ops as written, with no fused norms or activations, chunked loss, async "
            "tensor parallelism, min-cut recomputation, unpadding or relaying of tokens, and with every output. Use it "
            "to find a difference in numbers, or to price another trainer's run.",
            "With --no-rewrites, the model's ops are priced and run as written.",
        ),
    ]
    float8: Annotated[
        bool,
        Option(
            False,
            "Whether linear layers may multiply in float8 where that is predicted to be faster. Their weights are "
            "then gathered in float8 too. It changes the numbers.",
            "Let linear layers multiply in float8 where that is faster. It changes the numbers.",
        ),
    ]


_HINTS = typing.get_type_hints(PlanOptions, include_extras=True)
OPTIONS: Mapping[str, Option] = {name: hint.__metadata__[0] for name, hint in _HINTS.items()}
DEFAULTS: Mapping[str, Any] = {name: option.default for name, option in OPTIONS.items()}
# These describe the call of the whole model. A region of it, or a trainer's second model, gets their defaults.
OF_WHOLE_MODEL: Mapping[str, Any] = {name: DEFAULTS[name] for name in ("outputs", "microbatches")}
# The search decides these if they are "auto", which is not their default. The command line asks for that by default,
# and `parallelize` does if nothing fits otherwise.
SEARCHED_ON_REQUEST = ("microbatches",)
# These change what a step computes or how, so `autoparallel verify` takes them.
VERIFIED = ("microbatches", "roles", "outputs", "compile", "rewrites")


@dataclass(frozen=True, kw_only=True)
class CheckedOptions:
    """The values of the `PlanOptions` that the search's settings hold under the same names."""

    optimizer: str | None = DEFAULTS["optimizer"]
    recompute: str = DEFAULTS["recompute"]
    offload: str = DEFAULTS["offload"]
    time_limit: float = DEFAULTS["time_limit"]
    microbatches: int | str = DEFAULTS["microbatches"]
    microbatch_statistics: bool = DEFAULTS["microbatch_statistics"]
    roles: tuple[str | None, ...] = ()
    outputs: tuple[Any, ...] | None = None
    compile: bool = DEFAULTS["compile"]
    float8: bool = DEFAULTS["float8"]


def checked(name: str, value: Any) -> Any:
    """Return the value of a switch as a `bool`, and that of a count as an `int` or "auto". Raise for a bad count."""
    option = OPTIONS[name]
    if option.most is None or value == AUTO:
        return bool(value) if isinstance(option.default, bool) else value
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 1:
        raise ValueError(f'{name} must be a positive whole number or "auto", not {value!r}.')
    limits.require_within(int(value), option.most, "The step", name)
    return int(value)


def with_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return a checked value for every option, or raise TypeError for an unknown keyword."""
    for name in given.keys() - OPTIONS.keys():
        raise TypeError(f"Got an unexpected keyword argument {name!r}.")
    return {name: checked(name, value) for name, value in {**DEFAULTS, **given}.items()}


def takes_options(function: Function) -> Function:
    """Spell out the `**options` of a function or a class in its signature and its docstring, for `help()`."""
    signature = inspect.signature(function)
    *own, _ = signature.parameters.values()
    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=DEFAULTS[name], annotation=hint.__origin__)
        for name, hint in _HINTS.items()
        if name not in signature.parameters
    ]
    function.__signature__ = signature.replace(parameters=[*own, *added])  # type: ignore[attr-defined]

    def entries(line: re.Match[str]) -> str:
        wrap = textwrap.TextWrapper(120, line[1], f"{line[1]}    ")
        return "\n".join(wrap.fill(f"{name}: {option.doc}") for name, option in OPTIONS.items())

    function.__doc__ = re.sub(r"(?m)^( *)\*\*options:.*$", entries, function.__doc__ or "")
    return function
