"""Write a transformers model's weights while they are gathered, so that the first rank holds one file at a time."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from autoparallel.files import write_atomically
from autoparallel.integrations.quantized.layers import packed_layers
from autoparallel.integrations.weights.conversions import inherits
from autoparallel.runtime.state.entries import Entry, State, memory_of

_INDEX, _PATTERN = "model.safetensors.index.json", "model{suffix}.safetensors"
_WEIGHTS = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
# With these, transformers writes other files than plain weights.
_UNUSUAL_OPTIONS = ("variant", "push_to_hub", "distributed_checkpoint")
_UNUSUAL_ATTRIBUTES = ("hf_quantizer", "_hf_peft_config_loaded")


def can_stream(state: State, method: Callable[..., Any], options: Mapping[str, Any]) -> bool:
    """Return whether the call would write the model's parameters and buffers as they are, and no other tensor."""
    model = state.model
    if not inherits(method, "transformers", "PreTrainedModel") or options["state_dict"] is not None:
        return False
    if any(map(options.get, _UNUSUAL_OPTIONS)) or any(getattr(model, name, None) for name in _UNUSUAL_ATTRIBUTES):
        return False
    if packed_layers(model):
        return False
    own = {name: memory_of(entry.tensor) for entry in state.entries for name in entry.names}
    return all(isinstance(x, Tensor) and own.get(key) == memory_of(x) for key, x in model.state_dict().items())


def stream(state: State, options: Mapping[str, Any], save_configs: Callable[[], Any]) -> None:
    """Write the weights, and give the files their final names only once all are complete. Every rank calls this."""
    model: Any = state.model
    peers, folder = state.job.peers, Path(options["save_directory"])
    tied, ignored = getattr(model, "all_tied_weights_keys", ()), getattr(model, "_keys_to_ignore_on_save", None) or ()
    saved = model.state_dict().keys() - set(ignored)
    entries = {
        name: entry
        for entry in state.entries
        for name in [name for name in entry.names if name not in tied] or entry.names[:1]
        if name in saved
    }
    with peers.together():
        writer = _Writer(model, folder, entries, options) if peers.is_first else None
    for name, entry in entries.items():
        whole = state.whole(entry)
        with peers.together():
            if writer:
                writer.add(name, whole.cpu())
        del whole
    with peers.together():
        if writer:
            save_configs()
            writer.finish()


def _blank(entry: Entry) -> Tensor:
    return torch.empty(entry.sharding.shape, dtype=entry.dtype, device="meta")


class _Writer:
    """Writes the safetensors files as tensors arrive. It holds only one file's tensors, and those of one conversion."""

    def __init__(self, model: Any, folder: Path, entries: Mapping[str, Entry], options: Mapping[str, Any]) -> None:
        from huggingface_hub import split_torch_state_dict_into_shards

        self._model, self._folder, self._reverts = model, folder, options.get("save_original_format", True)
        units = list(self._units({name: _blank(entry) for name, entry in entries.items()}))
        self._ends = {names[-1] for names, _ in units}
        blanks = {name: blank for _, converted in units for name, blank in converted.items()}
        self._split = split_torch_state_dict_into_shards(
            blanks, filename_pattern=_PATTERN, max_shard_size=options["max_shard_size"]
        )
        self._unit: dict[str, Tensor] = {}
        self._held: dict[str, Tensor] = {}
        self._unwritten = list(self._split.filename_to_tensors.items())
        folder.mkdir(parents=True, exist_ok=True)

    def _revert(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        from transformers.core_model_loading import revert_weight_conversion

        return revert_weight_conversion(self._model, tensors) if self._reverts else tensors

    def _units(self, blanks: Mapping[str, Tensor]) -> Iterator[tuple[Sequence[str], dict[str, Tensor]]]:
        """Yield the shortest runs of tensors that convert by themselves as they do among all, each with its result."""
        shapes = {name: blank.shape for name, blank in self._revert(dict(blanks)).items()}
        unit: dict[str, Tensor] = {}
        for at, (name, blank) in enumerate(blanks.items(), 1):
            unit[name] = blank
            try:
                converted = self._revert(dict(unit))
            except Exception:  # a conversion that lacks an operand may raise anything
                if at < len(blanks):
                    continue
                raise
            if at == len(blanks) or all(shapes.get(key) == each.shape for key, each in converted.items()):
                yield list(unit), converted
                unit = {}

    def add(self, name: str, whole: Tensor) -> None:
        from safetensors.torch import save_file

        self._unit[name] = whole
        if name in self._ends:
            self._held |= self._revert(self._unit)
            self._unit = {}
        while self._unwritten and self._held.keys() >= set(self._unwritten[0][1]):
            file, names = self._unwritten.pop(0)
            tensors = {name: self._held.pop(name).contiguous() for name in names}
            save_file(tensors, self._draft(file), {"format": "pt"})

    def _draft(self, file: str) -> Path:
        return self._folder / f".{file}.partial"

    def finish(self) -> None:
        split, folder = self._split, self._folder
        for file in split.filename_to_tensors:
            self._draft(file).replace(folder / file)
        if split.is_sharded:
            metadata = {"total_parameters": self._model.num_parameters(), **split.metadata}
            index = {"metadata": metadata, "weight_map": split.tensor_to_filename}
            write_atomically(folder / _INDEX, json.dumps(index, indent=2, sort_keys=True) + "\n")
        current = {*split.filename_to_tensors, *[_INDEX] * split.is_sharded}
        for path in list(folder.iterdir()):  # an earlier save's would be loaded in place of these
            if _WEIGHTS.fullmatch(path.name) and path.name not in current:
                path.unlink()
