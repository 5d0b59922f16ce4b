"""Apply transformers' own conversions from the tensors in a model's files to those in the model."""

from __future__ import annotations

import copy
import functools
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from autoparallel.checkpoint.stored import Piece, Stored, by_name, narrowest


def is_from(package: str, kind: str, cls: type) -> bool:
    """Return whether `cls` derives from an optional package's class. This imports nothing that the model has not."""
    return package in sys.modules and issubclass(cls, getattr(sys.modules[package], kind))


def inherits(method: Callable[..., Any], package: str, kind: str) -> bool:
    """Return whether a bound method is the one that an optional package's class defines, and no override of it."""
    function: Any = getattr(method, "__func__", None)
    owner = getattr(sys.modules.get(package), kind, None)
    return function is not None and getattr(owner, getattr(function, "__name__", ""), None) is function


def converted(model: Any, stored: Mapping[str, Stored], wanted: Mapping[str, Any] | None = None) -> dict[str, Stored]:
    """Return the stored tensors under the model's names, converted as `from_pretrained` would convert them.

    `wanted` takes the place of the model's state dict, if its layers have been wrapped or replaced.
    """
    if not is_from("transformers", "PreTrainedModel", type(model)):
        return dict(stored)
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    transforms, prefix = get_model_conversion_mapping(model), model.base_model_prefix
    wanted = wanted or model.state_dict()
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    ignored = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    found: list[tuple[str, Stored]] = []
    sources: dict[str, list[tuple[str, str, Stored]]] = defaultdict(list)
    for old in sorted(stored, key=loading.dot_natural_key):
        new, pattern = loading.rename_source_key(old, renamings, converters, prefix, wanted)
        if new in wanted and pattern is not None:
            sources[new].append((old, pattern, stored[old]))
        elif new in wanted or old in wanted or not any(re.search(each, old) for each in ignored):
            found.append((new if new in wanted else old, stored[old]))
    for name, parts in sources.items():
        converter = by_pattern[parts[0][1]]
        convert = functools.partial(_convert, model, name, converter, parts)
        if all(type(op) in (loading.MergeModulelist, loading.Concatenate) for op in converter.operations):
            found += convert(lambda part: part).items()
        else:  # any other is run on its whole tensors
            blanks = convert(lambda part: torch.empty(part.shape, device="meta"))
            dtype = narrowest(part for *_, part in parts)
            found += [
                (k, Stored(tuple(x.shape), dtype, functools.partial(_piece, convert, k))) for k, x in blanks.items()
            ]
    return by_name(found)


def _piece(convert: Callable[..., Mapping[str, Tensor]], name: str, piece: Piece) -> Tensor:
    return convert(Stored.whole)[name][piece]


def _convert(
    model: Any, name: str, converter: Any, parts: Sequence[tuple[str, str, Stored]], read: Callable[[Stored], Any]
) -> dict[str, Any]:
    converter = copy.deepcopy(converter)
    for old, pattern, part in parts:
        converter.add_tensor(name, old, pattern, read(part))
    try:
        results = converter.convert(name, model=model, config=model.config)
    except Exception as error:  # they raise whatever torch does
        raise ValueError(f"The files' tensors do not make up {name}: {error}") from error
    return {key: value[0] if isinstance(value, list) else value for key, value in results.items()}
