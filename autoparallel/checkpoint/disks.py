"""Copy a folder from the first rank to the ranks that do not share its disk."""

from __future__ import annotations

import contextlib
import os
import socket
from pathlib import Path

from autoparallel.files import drafting
from autoparallel.runtime.ranks.peers import Peers

_BLOCK_NBYTES = 64 << 20


def spread(folder: Path, peers: Peers, is_wanted: bool = True, last: str = "") -> None:
    """Give the first rank's files to each rank that wants them, in its own `folder`. Every rank calls this.

    Nothing is sent to a rank that sees them already. The file named `last` arrives after all others.
    """
    files = peers.from_first(lambda: _listing(folder))
    own = _listing(folder) if is_wanted else files
    lacking = {name for name in files if own.get(name) != files[name]}
    place = socket.gethostname(), folder.resolve()
    needs = peers.gather((place, lacking))
    if [each for each, names in needs[: peers.index] if names].count(place):  # an earlier rank writes there
        lacking = set()
    for name in sorted(set().union(*(names for _, names in needs)), key=lambda name: (name == last, name)):
        _send(folder / name, *files[name], name in lacking, peers)


def is_seen_by_all(file: Path, peers: Peers) -> bool:
    """Return whether every rank has the file that the first one has there. Every rank calls this."""
    return peers.are_alike(_listing(file.parent).get(file.name))


def _listing(folder: Path) -> dict[str, tuple[int, int]]:
    """Return the size and the time of each file. Hidden ones are left out, such as a repository's."""
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    shown = (path for path in paths if not any(part.startswith((".", "checkpoint-")) for part in path.parts))
    return {str(path): (stat.st_size, stat.st_mtime_ns) for path in shown if (stat := (folder / path).stat())}


def _send(path: Path, nbytes: int, changed_ns: int, receives: bool, peers: Peers) -> None:
    with contextlib.ExitStack() as stack:
        with peers.together():
            if receives:
                path.parent.mkdir(parents=True, exist_ok=True)
                file = stack.enter_context(stack.enter_context(drafting(path)).open("wb"))
            elif peers.is_first:
                file = stack.enter_context(path.open("rb"))  # type: ignore[arg-type]
        for _ in range(0, nbytes, _BLOCK_NBYTES):
            block = peers.from_first(lambda: file.read(_BLOCK_NBYTES))
            with peers.together():
                if receives:
                    file.write(block)
        with peers.together():
            stack.close()
            if receives:
                os.utime(path, ns=(changed_ns, changed_ns))
