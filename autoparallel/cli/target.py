"""The model that a command works on."""

from __future__ import annotations

import importlib
import os
import sys
import warnings
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from autoparallel.plans.report.failures import describe_error
from autoparallel.search.request import ForwardInputs, split_inputs


@dataclass(frozen=True)
class Target:
    name: str
    batch: int | None = None
    seq: int | None = None

    @property
    def is_hugging_face(self) -> bool:
        return os.path.isdir(self.name) or not (self.name.endswith(".pt2") or self._is_function)

    @property
    def _is_function(self) -> bool:
        return ":" in self.name and self.name.rpartition(":")[2].isidentifier()

    def load(self, device: str = "cpu") -> tuple[Any, ForwardInputs]:
        """Return the model and its sample inputs. `device` is where a Hugging Face model is built."""
        if not self.is_hugging_face:
            if self.batch or self.seq:
                raise ValueError(f"--batch and --seq are for Hugging Face models; {self.name} has inputs of its own.")
            return _call(self.name) if self._is_function else _load_program(self.name)
        if not (self.batch and self.seq):
            known = "" if os.path.exists(self.name) else "Unknown target: no module:function, .pt2 file or folder. "
            raise ValueError(f"{known}To read {self.name!r} as a Hugging Face model, give --batch and --seq.")
        from autoparallel.cli.hugging_face import build

        return build(self.name, self.batch, self.seq, device)


def _call(name: str) -> tuple[Any, ForwardInputs]:
    module, _, function = name.rpartition(":")
    folder, module = (Path(module).parent, Path(module).stem) if module.endswith(".py") else (Path(), module)
    entry = str(folder.resolve())
    sys.path.insert(0, entry)
    importlib.invalidate_caches()
    try:
        returned = getattr(importlib.import_module(module), function)()
    except (Exception, SystemExit) as error:
        raise ValueError(f"Cannot load {name}: {describe_error(error, located=True)}") from error
    finally:
        # Ranks inherit the path: at its end, the folder serves late imports and shadows none of ours.
        sys.path.remove(entry)
        sys.path.append(entry)
    pair = isinstance(returned, tuple | list) and len(returned) == 2
    if not pair or not isinstance(returned[0], torch.nn.Module | torch.export.ExportedProgram):
        raise ValueError(f"{name} must return (model, args), but it returned a {type(returned).__name__} that is not.")
    return returned[0], ForwardInputs(*split_inputs(returned[1]))


def _load_program(name: str) -> tuple[Any, ForwardInputs]:
    with open(name, "rb") as file:
        if not zipfile.is_zipfile(file):
            raise ValueError(f"{name} is truncated, or was not written by torch.export.save.")
    try:
        with warnings.catch_warnings(action="ignore"):  # torch 2.8 calls any file that it cannot read deprecated
            program = torch.export.load(name)
    except Exception as error:
        raise ValueError(f"This torch cannot load {name}; export it again. {describe_error(error)}") from error
    if program.example_inputs is None:
        raise ValueError(f"{name} holds no example inputs. Load it in a module:function that returns (program, args).")
    return program, ForwardInputs(*program.example_inputs)
