"""The checksums of a checkpoint's files. Each rank reads about an equal share of the bytes to compute or check them."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from autoparallel.files import write_atomically
from autoparallel.runtime.ranks.peers import Peers

CHECKSUMS = "checksums.json"
_BLOCK_NBYTES = 64 << 20


def damaged(path: Path, how: str) -> ValueError:
    """Return the error for a file of a checkpoint that cannot be trusted."""
    return ValueError(
        f"{path} is damaged: {how}. Nothing was loaded. Restore the file, or move {path.parent.name} out of its folder "
        "to resume from an earlier step."
    )


def require_file(path: Path) -> Path:
    if not path.is_file():
        raise damaged(path, "it is missing")
    return path


def write_checksums(folder: Path, peers: Peers, patterns: Sequence[str] = ("*",)) -> None:
    """Record the size of each matching file, and the SHA-256 of each of its blocks. Every rank calls this."""
    sizes = peers.from_first(lambda: {x.name: x.stat().st_size for pattern in patterns for x in folder.glob(pattern)})
    with peers.together():
        own = [(name, digest) for name, _, digest in _own_digests(folder, sizes, _BLOCK_NBYTES, peers)]
    files: dict[str, Any] = {name: {"nbytes": nbytes, "sha256": []} for name, nbytes in sorted(sizes.items())}
    for name, digest in (pair for each in peers.gather(own) for pair in each):
        files[name]["sha256"].append(digest)
    peers.from_first(lambda: write_atomically(folder / CHECKSUMS, _text(_BLOCK_NBYTES, files)))


def verify_checksums(folder: Path, peers: Peers) -> None:
    """Raise on every rank, naming the file, unless all files are as they were written. Every rank calls this."""
    block_nbytes, files = peers.from_first(lambda: _read(folder))
    sizes = {name: file["nbytes"] for name, file in files.items()}
    with peers.together():
        for name, block, digest in _own_digests(folder, sizes, block_nbytes, peers):
            if digest != files[name]["sha256"][block]:
                raise damaged(folder / name, f"its bytes are not those that {CHECKSUMS} records")


def _text(block_nbytes: int, files: Mapping[str, Any]) -> str:
    """Return the list of checksums with a checksum of its own, so that damage to it is not blamed on another file."""
    content = {"block_nbytes": block_nbytes, "files": files}
    return json.dumps(content | {"sha256": hashlib.sha256(json.dumps(content).encode()).hexdigest()}, indent=1)


def _read(folder: Path) -> tuple[int, dict[str, Any]]:
    """Return the size of a block and the records of the files, after checking that each file has its size."""
    content = require_file(folder / CHECKSUMS).read_bytes()
    try:
        block_nbytes, files = map(json.loads(content).get, ("block_nbytes", "files"))
        is_intact = _text(block_nbytes, files).split() == content.decode().split()
    except (ValueError, AttributeError):
        is_intact = False
    if not is_intact:
        raise damaged(folder / CHECKSUMS, "it does not match its own checksum")
    for name, file in files.items():
        if not (folder / name).is_file():
            raise damaged(folder / name, f"it is missing, and {CHECKSUMS} lists it")
        if (nbytes := (folder / name).stat().st_size) != file["nbytes"]:
            raise damaged(folder / name, f"it has {nbytes} bytes, and {CHECKSUMS} records {file['nbytes']}")
    return block_nbytes, files


def _own_digests(
    folder: Path, sizes: Mapping[str, int], block_nbytes: int, peers: Peers
) -> Iterator[tuple[str, int, str]]:
    """Yield the file, the index and the digest of each block in this rank's run of the folder's bytes.

    The files are in the order of their ranks' numbers, so a rank mostly reads what it has just written or will load.
    """
    total, passed = sum(sizes.values()), 0
    for name in sorted(sizes, key=lambda name: (len(name), name)):
        for start in range(0, sizes[name], block_nbytes):
            nbytes = min(block_nbytes, sizes[name] - start)
            if (passed + start + nbytes // 2) * len(peers.ranks) // total == peers.index:
                with require_file(folder / name).open("rb") as file:
                    file.seek(start)
                    yield name, start // block_nbytes, hashlib.sha256(file.read(nbytes)).hexdigest()
        passed += sizes[name]
