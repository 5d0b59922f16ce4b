"""What the benchmarks' command lines and tables share."""

from __future__ import annotations

import argparse
import csv
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

DATA = Path(__file__).parent / "data"


def read(name: str) -> list[dict[str, str]]:
    with (DATA / name).open(newline="") as file:
        return list(csv.DictReader(file))


def chosen_parts(description: str | None, *parts: Callable[[], None]) -> list[Callable[[], None]]:
    """Those that the command line names, or else all."""
    by_name = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="part", help=f"any of {', '.join(by_name)}; all by default")
    names = parser.parse_args().parts or list(by_name)
    if unknown := set(names) - set(by_name):
        parser.error(f"unknown part {min(unknown)!r}; choose from {', '.join(by_name)}")
    return [by_name[name] for name in names]


def run_parts(description: str | None, *parts: Callable[[], None]) -> None:
    """Run the chosen parts on one thread, and without transformers' warnings."""
    chosen = chosen_parts(description, *parts)
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    for part in chosen:
        part()


def spread(errors: Sequence[float]) -> list[str]:
    """The median and the worst."""
    return [f"{statistics.median(map(abs, errors)):.1%}", f"{max(map(abs, errors)):.1%}"]


def print_row(*cells: Any) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*columns: str) -> None:
    print()
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_table(header: str, rows: Iterable[Sequence[Any]]) -> None:
    print_header(*header.split(", "))
    for row in rows:
        print_row(*row)
