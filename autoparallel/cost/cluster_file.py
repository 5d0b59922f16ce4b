"""The TOML form of a cluster: flat keys that carry their units."""

from __future__ import annotations

import difflib
import json
import math
import os
import tomllib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from autoparallel.files import write_atomically

_LARGEST = 1e12


class _Key(NamedTuple):
    field: str
    kind: type = float
    unit: float = 1.0
    most: float = _LARGEST


_KEYS = {
    "preset": _Key("preset", str),
    "name": _Key("name", str),
    "memory_gib": _Key("memory_nbytes", unit=1 << 30),
    "half_tflops": _Key("half_flops", unit=1e12),
    "float_tflops": _Key("float_flops", unit=1e12),
    "float8_speed": _Key("float8_speed", most=16),
    "memory_gb_per_s": _Key("memory_bandwidth", unit=1e9),
    "node_gb_per_s": _Key("node_bandwidth", unit=1e9),
    "network_gb_per_s": _Key("network_bandwidth", unit=1e9),
    "devices_per_node": _Key("devices_per_node", int, most=1 << 20),
    "host_memory_gib": _Key("host_memory_nbytes", unit=1 << 30),
    "host_gb_per_s": _Key("host_bandwidth", unit=1e9),
    "host_updates_per_ns": _Key("host_update_rate", unit=1e9),
    "launch_us": _Key("launch_seconds", unit=1e-6),
    "host_us": _Key("host_seconds", unit=1e-6),
    "collective_us": _Key("collective_seconds", unit=1e-6),
    "node_hop_us": _Key("node_hop_seconds", unit=1e-6),
    "network_hop_us": _Key("network_hop_seconds", unit=1e-6),
    "elements_per_ns": _Key("element_rate", unit=1e9),
    "matmul_efficiency": _Key("matmul_efficiency", most=1),
    "attention_efficiency": _Key("attention_efficiency", most=1),
    "flash_speed": _Key("flash_speed", most=1),
    "memory_efficiency": _Key("memory_efficiency", most=1),
    "overlap_slowdown": _Key("overlap_slowdown", most=0.9),
    "clock_spread": _Key("clock_spread", most=1),
    "overlaps": _Key("overlaps", bool),
    "tensor_cores": _Key("tensor_cores", bool),
    "grouped_matmul": _Key("grouped_matmul", bool),
    "switch_reduces": _Key("switch_reduces", bool),
    "native_reduce_scatter": _Key("native_reduce_scatter", bool),
}
_WANTED = {
    str: "text in quotes",
    bool: "true or false",
    int: "a positive whole number up to {}",
    float: "a positive number up to {:g}",
}


def nearest(word: str, known: Collection[str]) -> str:
    return difflib.get_close_matches(word.lower(), known, n=1, cutoff=0)[0]


def read_fields(
    path: str | os.PathLike[str], presets: Mapping[str, Mapping[str, Any]], required: Collection[str]
) -> dict[str, Any]:
    """Return the fields of a `Cluster` from a TOML file. Those that it leaves out come from the preset it names."""
    try:
        fields = {"name": Path(path).stem} | dict(_field(*item) for item in _table(path).items())
        if "preset" in fields:
            preset = fields.pop("preset")
            if preset.lower() not in presets:
                raise ValueError(f"unknown preset {preset!r}; the presets are {', '.join(presets)}")
            fields = {**presets[preset.lower()], **fields}
        if missing := [name for name, key in _KEYS.items() if key.field in required and key.field not in fields]:
            raise ValueError(f'it lacks {", ".join(missing)}; add them, or start from a preset with preset = "h100"')
    except ValueError as error:
        raise ValueError(f"Cannot use the cluster file {os.fspath(path)!r}: {error}.") from None
    return fields


def _table(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        raw = Path(path).read_bytes()
    except OSError as error:
        raise ValueError(str(error.strerror).lower()) from None
    try:  # Notepad may write a UTF-8 byte order mark, and PowerShell's redirection writes UTF-16
        return tomllib.loads(raw.decode(json.detect_encoding(raw), errors="replace"))
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"it is not valid TOML: {error}") from None


def _field(name: str, value: Any) -> tuple[str, Any]:
    if isinstance(value, dict):
        raise ValueError(f"{name!r} is a table, but every key belongs at the top level")
    if name not in _KEYS:
        raise ValueError(f"unknown key {name!r}; the nearest is {nearest(name, _KEYS)!r}")
    key = _KEYS[name]
    is_number = key.kind in (int, float)
    try:
        value = msgspec.convert(value, Annotated[key.kind, msgspec.Meta(gt=0, le=key.most)] if is_number else key.kind)
    except msgspec.ValidationError:
        raise ValueError(f"{name} must be {_WANTED[key.kind].format(key.most)}, not {value!r}") from None
    if key.kind is float:
        value = math.ceil(value * key.unit) if key.field.endswith("nbytes") else value * key.unit
    return key.field, value


def write_fields(path: str | os.PathLike[str], fields: Mapping[str, Any], notes: Sequence[str] = ()) -> None:
    lines = [f"# {note}" for note in notes]
    for name, key in _KEYS.items():
        if key.field in fields:
            value = float(f"{fields[key.field] / key.unit:.5g}") if key.kind is float else fields[key.field]
            lines.append(f"{name} = {json.dumps(value, ensure_ascii=False)}")
    write_atomically(path, "\n".join(lines) + "\n")
