"""Load safetensors files into a sharded model. Each rank reads only its own shards."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import ExitStack

import torch

from autoparallel.checkpoint.stored import Stored, by_name, listed, open_all
from autoparallel.integrations.weights.base_model import Quantizing, initialise_adapters, new_adapters, stored_for
from autoparallel.runtime.ranks.blanks import as_bytes
from autoparallel.runtime.state.entries import Entry, State
from autoparallel.units import format_dtype

_ORDINARY_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def require_shapes(saved: Mapping[str, Entry], shapes: Mapping[str, Sequence[int]], source: object) -> None:
    """Raise if `source` holds a tensor of the state dict in another shape than the model does."""
    for key, entry in saved.items():
        if key in shapes and tuple(shapes[key]) != entry.sharding.shape:
            raise ValueError(
                f"{key} has shape {tuple(shapes[key])} in {source}, but {entry.sharding.shape} in the model."
            )


def load_weights(
    state: State, path: str | os.PathLike[str], rename: Callable[[str], str | None] | None = None, strict: bool = True
) -> None:
    """Load as `load_safetensors` describes. Every rank calls this, and nothing changes until all is checked."""
    peers = state.job.peers
    with ExitStack() as files:
        with peers.together():
            saved, opened = state.saved(), open_all(path, files)
            names = {old: rename(old) if rename else old for old in opened}
            stored = stored_for(state, by_name((new, opened[old]) for old, new in names.items() if new))
            require_shapes(saved, {name: each.shape for name, each in stored.items()}, path)
            keys: dict[Entry, list[str]] = {}
            for key in (key for key in saved if key in stored):
                keys.setdefault(saved[key], []).append(key)
            extra_state = stored.keys() & (state.model.state_dict().keys() - saved.keys())
            unused = stored.keys() - {name for entry in state.entries for name in entry.names} - {*saved, *extra_state}
            missing = [entry.name for entry in state.saved_entries() if entry not in keys]
            adapters = new_adapters(state, missing)
            missing = [name for name in missing if name not in adapters]
            if missing and (strict or not keys):
                hint = f" It has {listed(unused)}, which the model has not; `rename` maps names." if unused else ""
                raise ValueError(f"{path} lacks {listed(missing)}.{hint}")
            skipped = {old for old, new in names.items() if not new}
            for entry, own in keys.items():
                if not isinstance(stored[own[0]], Quantizing):
                    _require_plain_values(entry, own[0], stored[own[0]].dtype, unused, skipped, path)
                _require_equal(entry, {key: stored[key] for key in own}, path)
        if unused and peers.is_first:
            warnings.warn(f"{path} has {listed(unused)}, which the model has not.", stacklevel=3)
        with peers.together(), torch.no_grad():
            state.allocate(state.entries)
            for entry, own in keys.items():
                if entry.shard.numel():
                    entry.shard.copy_(stored[own[0]].read(entry.sharding.piece))
            if extra_state:
                state.model.load_state_dict({key: stored[key].whole() for key in extra_state}, strict=False)
        if adapters:
            with torch.no_grad():
                initialise_adapters(state, adapters)


def _require_plain_values(
    entry: Entry, key: str, dtype: torch.dtype, unused: Set[str], skipped: Set[str], path: object
) -> None:
    """Raise unless the stored numbers are the tensor's values.

    Those of a quantised weight need scales, under any name. So a weight in a narrow dtype is taken as it stands only
    if the model has a place for every tensor in the files.
    """
    may_be_quantised = dtype not in _ORDINARY_FLOATS and not dtype.is_complex
    may_be_quantised &= entry.is_parameter or entry.dtype.is_floating_point
    companions = {name for name in unused if name.startswith((f"{key}_", f"{key}.")) and entry.is_parameter}
    if needed := companions or (unused | skipped if may_be_quantised else None):
        raise ValueError(
            f"{path} holds {key} as {format_dtype(dtype)} beside {listed(needed)}, which the model has not, so it "
            "seems to be quantised or scaled. Load it with its own library, and save the dequantised weights."
        )
    if not torch.can_cast(dtype, entry.dtype) and entry.dtype != torch.bool:
        raise ValueError(
            f"{key} is {format_dtype(dtype)} in {path}, and the model's {format_dtype(entry.dtype)} cannot hold that."
        )


def _require_equal(entry: Entry, tied: Mapping[str, Stored], path: object) -> None:
    """Raise if the files hold different values for this rank's shard under two names of one tensor."""
    if len(tied) < 2 or not all(entry.sharding.local_shape):
        return
    (first, expected), *others = ((k, as_bytes(x.read(entry.sharding.piece).to(entry.dtype))) for k, x in tied.items())
    for key, found in others:
        if not torch.equal(found, expected):
            raise ValueError(
                f"{first} and {key} are one tied tensor in the model, but {path} holds different values for them. "
                "Untie them, as tie_word_embeddings=False does, or skip one with `rename`."
            )
