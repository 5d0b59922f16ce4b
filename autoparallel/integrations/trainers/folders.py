"""The folders of a Trainer's checkpoints: which are complete, and how to replace one so that a kill loses nothing."""

from __future__ import annotations

import contextlib
import json
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from transformers.trainer import PREFIX_CHECKPOINT_DIR, TRAINER_STATE_NAME, TRAINING_ARGS_NAME

from autoparallel.checkpoint.checksums import CHECKSUMS, verify_checksums
from autoparallel.checkpoint.disks import spread
from autoparallel.runtime.ranks.peers import Peers

_ASIDE = ".replaced-"  # the prefix of an earlier save of a step, until the new one is complete
# These files of an earlier save would be loaded in place of the new ones, or together with them.
_STATE = re.compile(rf"(model|pytorch_model|adapter_model|optimizer|scheduler|scaler|rng_state)\b.*|{CHECKSUMS}")


def _is_whole(folder: Path) -> bool:
    """Return whether a checkpoint is complete, which the trainer's state shows, since it is written last."""
    try:
        json.loads((folder / TRAINER_STATE_NAME).read_bytes())
    except (FileNotFoundError, ValueError):
        return False
    return True


def _settle(folder: Path) -> None:
    """Finish replacing a checkpoint, or undo that if the new save is incomplete.

    A complete new save is kept, and gets the user's files from the earlier one.
    """
    earlier = folder.with_name(_ASIDE + folder.name)
    if not earlier.exists():
        return
    if _is_whole(folder):
        for path in list(earlier.iterdir()):
            if not (_STATE.fullmatch(path.name) or (folder / path.name).exists()):
                path.rename(folder / path.name)
        shutil.rmtree(earlier)
    else:
        shutil.rmtree(folder, ignore_errors=True)
        earlier.rename(folder)


def last_checkpoint(run_dir: Path) -> str:
    """Return the name of the last checkpoint whose save has ended."""
    for earlier in list(run_dir.glob(f"{_ASIDE}*")):
        _settle(run_dir / earlier.name.removeprefix(_ASIDE))
    named = (re.fullmatch(rf"{PREFIX_CHECKPOINT_DIR}-(\d+)", path.name) for path in run_dir.glob("*"))
    for _, name in sorted(((int(each[1]), each[0]) for each in named if each), reverse=True):
        if _is_whole(run_dir / name):
            return name
    raise ValueError(f"No valid checkpoint found in output directory ({run_dir})")


@contextlib.contextmanager
def replacing(folder: Path, peers: Peers, writes: bool) -> Iterator[None]:
    """Set an earlier save of this step aside while every rank saves a checkpoint in the block.

    The Trainer may save one step twice, as it does the last.
    """

    def in_turn(action: Callable[[], None]) -> None:
        for is_turn in (peers.is_first, not peers.is_first):  # the others that write may see the same disk
            with peers.together():
                if writes and is_turn:
                    action()

    def set_aside() -> None:
        if _is_whole(folder):
            _settle(folder)
            folder.rename(folder.with_name(_ASIDE + folder.name))

    in_turn(set_aside)
    with peers.together():
        yield
    in_turn(lambda: _settle(folder))


def fetch(folder: Path, peers: Peers) -> None:
    """Make sure that every rank sees the first one's files, and that they are as they were written."""
    spread(folder, peers, last=TRAINER_STATE_NAME)
    if peers.from_first(lambda: _has_checksums(folder)):
        verify_checksums(folder, peers)


def _has_checksums(folder: Path) -> bool:
    """Return whether a checkpoint has checksums that are up to date.

    The stock Trainer may have saved over one of our checkpoints, and it leaves our checksums in place.
    """
    ours, arguments = folder / CHECKSUMS, folder / TRAINING_ARGS_NAME
    return ours.exists() and not (arguments.exists() and arguments.stat().st_mtime > ours.stat().st_mtime)
