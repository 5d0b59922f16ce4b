"""A damaged checkpoint is an error that names the file, on every rank, and changes nothing."""

import hashlib
import re
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from autoparallel import full_state_dict, load_checkpoint, save_checkpoint
from tests.parity import assert_same, by_batch
from tests.paths import ROOT
from tests.runtime.tools import parallel
from tests.stored.models import Classifier, LocalMomentum, Noting, build


def flipped(content, at):
    return content[:at] + bytes([content[at] ^ 4]) + content[at + 1 :]


DAMAGES = {
    "zeroed": lambda content, other: content[: len(content) // 4] + bytes(len(content) - len(content) // 4),
    "first byte": lambda content, other: flipped(content, 0),
    "middle byte": lambda content, other: flipped(content, len(content) // 2),
    "last byte": lambda content, other: flipped(content, len(content) - 1),
    "truncated": lambda content, other: content[:-7],
    "longer": lambda content, other: content + b"0",
    "empty": lambda content, other: b"",
    "missing": lambda content, other: None,
    "of another step": lambda content, other: other,
}


def put(mesh, path, content):
    dist.barrier(mesh.get_group())
    if not mesh.get_local_rank():
        path.unlink() if content is None else path.write_bytes(content)
    dist.barrier(mesh.get_group())


def require_refused(mesh, file, content, module, optimizer, step):
    intact, before = file.read_bytes(), full_state_dict(module, every_rank=True)
    put(mesh, file, content)
    with pytest.raises(ValueError, match=re.escape(file.name)):
        load_checkpoint(file.parent.parent, module, optimizer, step=step)
    torch.testing.assert_close(
        *({**state, "_extra_state": 0} for state in (full_state_dict(module, every_rank=True), before)), atol=0, rtol=0
    )
    assert not optimizer.state and getattr(module, "notes", None) is None
    put(mesh, file, intact)


def _every_file(mesh, folder):
    (model, (ids,)), (fresh, _) = build(Noting), build(Noting)
    module, fresh = parallel(model, (ids,), mesh), parallel(fresh, (ids,), mesh)
    optimizer, unused = LocalMomentum(module.parameters()), LocalMomentum(fresh.parameters())
    paths = []
    for step in (1, 2):
        module(by_batch(ids, mesh))[0].backward()
        optimizer.step()
        module.notes = {"step": step}
        paths.append(save_checkpoint(folder, step, module, optimizer, extra=step))
    files = sorted(paths[1].iterdir())
    assert len(files) == 8
    for file in files:
        for damage in DAMAGES.values():
            content = damage(file.read_bytes(), (paths[0] / file.name).read_bytes())
            require_refused(mesh, file, content, fresh, unused, 2)
    require_refused(mesh, paths[1] / "__0_0.distcp", (paths[1] / "__1_0.distcp").read_bytes(), fresh, unused, 2)
    assert load_checkpoint(folder, fresh, unused) == (2, 2)


def test_any_damage_to_any_file_is_named(ranks, tmp_path):
    ranks.run(_every_file, (2,), tmp_path)


def _shares(mesh, folder, saves):
    torch.manual_seed(0)
    module = parallel(torch.nn.Linear(512, 512), (torch.ones(4, 512),), mesh)
    with (
        mock.patch("autoparallel.checkpoint.checksums._BLOCK_NBYTES", 1 << 14),
        mock.patch.object(hashlib, "sha256", wraps=hashlib.sha256) as hashed,
    ):
        save_checkpoint(folder, 1, module) if saves else load_checkpoint(folder, module)
    return sum(len(call.args[0]) for call in hashed.call_args_list)


def test_the_ranks_share_the_reading_even_of_one_file(ranks, tmp_path):
    ranks.run(_shares, (1,), tmp_path, True)
    nbytes = sum(file.stat().st_size for file in tmp_path.glob("*/*") if file.name != "checksums.json")
    read = ranks.run(_shares, (4,), tmp_path, False)
    assert sum(read) >= nbytes and max(read) < 0.3 * nbytes


def _version_1(mesh, folder):
    model, inputs = build(Classifier)
    module = parallel(model, inputs, mesh)
    optimizer = torch.optim.AdamW(module.parameters())
    for file in sorted(folder.glob("*/*")):
        for name in ("zeroed", "truncated", "empty", "missing"):
            require_refused(mesh, file, DAMAGES[name](file.read_bytes(), None), module, optimizer, 1)
    load_checkpoint(folder, module)
    weights, file = full_state_dict(module, every_rank=True), folder / "step-00000001/__1_0.distcp"
    content = file.read_bytes()
    at = max(content.find(number.numpy().tobytes()) for number in weights["embed.weight"].flatten())
    assert at > 0
    require_refused(mesh, file, flipped(content, at), module, optimizer, 1)
    assert_same(full_state_dict(module, every_rank=True), weights, tolerance=0)


@pytest.mark.quick
def test_damage_is_found_in_a_checkpoint_from_before_checksums(ranks, tmp_path):
    ranks.run(_version_1, (2,), shutil.copytree(ROOT / "tests/stored/checkpoints", tmp_path / "run"))
