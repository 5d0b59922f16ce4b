"""Checkpoints move between plans, meshes and one process, and survive a crash."""

import copy
import multiprocessing
import os
import signal

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh

from autoparallel import full_state_dict, load_checkpoint, save_checkpoint
from tests.parity import assert_same, by_batch, whole
from tests.runtime.tools import parallel


class Net(nn.Module):
    def __init__(self, width=7):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(3, width), nn.BatchNorm1d(width), nn.Linear(width, 3)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return nn.functional.cross_entropy(self.head(self.norm(self.embed(ids))), ids.roll(1))


class WithIdleParts(Net):
    def __init__(self):
        super().__init__()
        self.unused = nn.Linear(2, 2)
        self.norm.bias.requires_grad_(False)


def build(mesh, seed=None, kind=Net, device="cpu"):
    torch.manual_seed(0)
    with torch.device(device):
        model = kind()
    module = parallel(model, (torch.zeros(10, dtype=torch.long),), mesh, seed) if mesh else model
    return module, torch.optim.AdamW(module.parameters(), lr=0.05)


def train(module, optimizer, mesh, steps):
    losses = []
    for _ in range(steps):
        ids = torch.randint(3, (10,))
        losses.append(whole(module(by_batch(ids, mesh) if mesh else ids)))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return [loss.item() for loss in losses]


def _leg(mesh, seed, source, target):
    """Two steps between two of torch's own checkpoints."""
    module, optimizer = build(mesh, seed, device="meta" if source else "cpu")
    if source:
        module.to_empty(device="cpu")
        if not mesh:
            module.head.weight = module.embed.weight
            optimizer = torch.optim.AdamW(module.parameters())
        state = dict(zip(("model", "optimizer"), get_state_dict(module, optimizer), strict=True))
        dcp.load(state, checkpoint_id=source)
        set_state_dict(module, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    torch.manual_seed(int(target.name))
    losses = train(module, optimizer, mesh, 2)
    dcp.save(dict(zip(("model", "optimizer"), get_state_dict(module, optimizer), strict=True)), checkpoint_id=target)
    return losses


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torchs_own_checkpoints_cross_plans_meshes_and_one_process(ranks, tmp_path):
    reference, source = build(None), None
    for at, (shape, seed) in enumerate([((2, 2), 0), ((4,), None), (None, None), ((2, 2), None), (None, None)]):
        target = tmp_path / str(at)
        losses = ranks.run(_leg, shape, seed, source, target)[0] if shape else _leg(None, seed, source, target)
        torch.manual_seed(at)
        assert losses == pytest.approx(train(*reference, None, 2), rel=1e-4)
        source = target


def _run_until_killed(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    module, optimizer = build(mesh, kind=WithIdleParts)
    torch.manual_seed(2)
    for step in (2, 4, 6):
        train(module, optimizer, mesh, 2)
        if step == 6 and rank == 1:  # once its data is written, and before the others hear of that
            os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        save_checkpoint(folder / "run", step, module, optimizer, extra={"seen": 10 * step}, keep=1)


def _resume(mesh, folder):
    module, optimizer = build(mesh, 1, WithIdleParts, "meta")
    assert load_checkpoint(folder, module, optimizer) == (4, {"seen": 40})
    assert module.unused.weight not in optimizer.state
    losses = train(module, optimizer, mesh, 3)
    save_checkpoint(folder, 7, module, optimizer)
    return losses


def run_alone(function, *args):
    """On two ranks of their own, which may die. Returns their exit codes."""
    context = multiprocessing.get_context("forkserver")
    processes = [context.Process(target=function, args=(rank, *args)) for rank in range(2)]
    for process in processes:
        process.start()
    try:
        for process in processes:
            process.join(300)
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()


def _nothing(mesh):
    pass


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_run_killed_while_saving_resumes_on_another_mesh(ranks, tmp_path):
    ranks.run(_nothing, (1,))  # starts the warm process that the others fork from
    assert run_alone(_run_until_killed, tmp_path) == [1, -signal.SIGKILL]
    folder = tmp_path / "run"
    assert sorted(os.listdir(folder)) == ["step-00000004", "step-00000006.partial"]
    model, optimizer = build(None, kind=WithIdleParts)
    torch.manual_seed(2)
    unbroken = train(model, optimizer, None, 7)
    assert ranks.run(_resume, (3,), folder)[2] == pytest.approx(unbroken[4:], rel=1e-4)
    assert sorted(os.listdir(folder)) == ["step-00000004", "step-00000007"]
    dcp.load({"model": (loaded := WithIdleParts().state_dict())}, checkpoint_id=folder / "step-00000007")
    assert_same(loaded, model.state_dict())


def _die_between_steps(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    module, optimizer = build(mesh)
    loss = whole(module(torch.zeros(5, dtype=torch.long)))
    if rank == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    loss.backward()
    optimizer.step()
    module(torch.zeros(5, dtype=torch.long))


def test_when_a_rank_dies_the_other_exits_with_an_error(ranks, tmp_path):
    ranks.run(_nothing, (1,))
    assert run_alone(_die_between_steps, tmp_path) == [-signal.SIGKILL, 1]


class Drops(Net):
    def forward(self, ids):
        return self.head(nn.functional.dropout(self.embed(ids), training=self.training)).square().mean()


def _dropout(mesh, folder):
    def go_on(module, optimizer):
        module.eval()(torch.zeros(5, dtype=torch.long))
        return train(module.train(), optimizer, mesh, 2)

    module, optimizer = build(mesh, kind=Drops)
    assert load_checkpoint(folder, module, optimizer) is None
    go_on(module, optimizer)
    save_checkpoint(folder, 2, module, optimizer)
    expected, again = go_on(module, optimizer), build(mesh, kind=Drops)
    load_checkpoint(folder, *again)
    assert go_on(*again) == expected


@pytest.mark.quick
def test_a_resumed_run_draws_the_same_dropout_masks(ranks, tmp_path):
    ranks.run(_dropout, (2,), tmp_path / "run")


def _refusals(mesh, folder):
    module, optimizer = build(mesh)
    path = save_checkpoint(folder, 5, module)
    with pytest.raises(ValueError, match="already holds step 5"):
        save_checkpoint(folder, 5, module, optimizer)
    with pytest.raises(TypeError, match="plain Python values"):
        save_checkpoint(folder, 6, module, extra=copy.Error())
    with pytest.raises(ValueError, match="different steps"):
        save_checkpoint(folder, 6 + mesh.get_rank(), module)
    with pytest.raises(ValueError, match="not the module's"):
        save_checkpoint(folder, 6, module, build(None)[1])
    assert os.listdir(folder) == [path.name]
    train(module, optimizer, mesh, 1)
    before = full_state_dict(module, every_rank=True)
    with pytest.raises(ValueError, match="no state of AdamW"):
        load_checkpoint(folder, module, optimizer)
    with pytest.raises(FileNotFoundError, match=r"no checkpoint of step 4; it has \[5\]"):
        load_checkpoint(folder, module, step=4)
    with pytest.raises(ValueError, match="is one checkpoint"):
        load_checkpoint(path, module)
    with pytest.raises(ValueError, match=r"shape \(3, 7\) in .* but \(3, 8\)"):
        load_checkpoint(folder, build(mesh, kind=lambda: Net(8))[0])
    for content, message in [({"format": "autoparallel-checkpoint", "version": 3}, "version 3"), (0, "damaged")]:
        if not mesh.get_rank():
            torch.save(content, path / "autoparallel.pt")
        with pytest.raises(ValueError, match=message):
            load_checkpoint(folder, module)
    assert_same(full_state_dict(module, every_rank=True), before, tolerance=0)


def test_a_bad_request_raises_on_every_rank_and_loses_nothing(ranks, tmp_path):
    ranks.run(_refusals, (2,), tmp_path)
