"""Find where `torch.distributed.checkpoint` has written its items."""

from __future__ import annotations

from typing import Any


def records_of(metadata: Any) -> list[tuple[str, int, int]]:
    """Return the file, the offset and the length of each item that was written, in the order of the files."""
    return sorted((each.relative_path, each.offset, each.length) for each in metadata.storage_data.values())
