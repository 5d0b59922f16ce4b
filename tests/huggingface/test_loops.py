"""Under accelerate, Fabric and Lightning, ours trains, saves and resumes as DDP does."""

import copy
import functools
import importlib
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from autoparallel import ForwardInputs, auto_parallel, full_state_dict
from autoparallel.runtime.regions.model import in_place_of
from tests.huggingface import jobs
from tests.huggingface.jobs import assert_close, build, collate, rows


def _loader(count=13, seed=0):
    return torch.utils.data.DataLoader(rows(count, seed), 2, collate_fn=collate)


def _adam(model):
    return torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-3)


def _weights(model):
    return full_state_dict(model, every_rank=True) if in_place_of(model) else copy.deepcopy(model.state_dict())


def _accelerate(is_ours, folder, resume=None):
    import accelerate

    from autoparallel.accelerate import Accelerator

    accelerate.state.AcceleratorState._reset_state()
    accelerator = (Accelerator if is_ours else accelerate.Accelerator)(cpu=True, gradient_accumulation_steps=2)
    original, losses = build(), []
    optimizer, model, loader = accelerator.prepare(_adam(original), original, _loader())
    if resume:
        accelerator.load_state(resume)
    for batch in loader:
        with accelerator.accumulate(model):
            loss = model(**batch).loss
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
        losses.append(accelerator.gather(loss.detach()))
    accelerator.save_state(folder / "state")
    accelerator.save_model(model, folder / "model")
    accelerator.wait_for_everyone()
    assert bool(in_place_of(original)) == is_ours
    if is_ours:
        with pytest.raises(ValueError, match="only one rank's shards"):
            accelerator.save(model.state_dict(), folder / "shards.pt")
    saved = (
        jobs.load_file(folder / "model" / "model.safetensors"),
        torch.load(folder / "state" / "optimizer.bin")["state"],
    )
    return (losses, _weights(original), saved), folder / "state"


def _strategy(is_ours):
    from autoparallel.lightning import AutoParallelStrategy

    return AutoParallelStrategy() if is_ours else "ddp_find_unused_parameters_true"


def _fabric(package, is_ours, folder, resume=None):
    fabric = importlib.import_module(package).Fabric(
        accelerator="cpu", strategy=_strategy(is_ours), devices=dist.get_world_size()
    )
    fabric.launch()
    original, losses = build(), []
    model, optimizer = fabric.setup(original, _adam(original))
    state = {"model": model, "optimizer": optimizer, "steps": 0}
    if resume:
        fabric.load(resume, state)
    for at, batch in enumerate(fabric.setup_dataloaders(_loader())):
        with fabric.no_backward_sync(model, enabled=at == 0):
            losses.append(model(**batch).loss)
            fabric.backward(losses[-1])
        if at:
            fabric.clip_gradients(model, optimizer, max_norm=0.5)
            optimizer.step()
            optimizer.zero_grad()
            state["steps"] += 1
    fabric.save(folder / "state.ckpt", state)
    assert bool(in_place_of(original)) == is_ours
    saved = torch.load(folder / "state.ckpt")
    return (
        losses,
        _weights(original),
        saved["model"],
        saved["optimizer"]["state"],
        saved["steps"],
    ), folder / "state.ckpt"


def _lightning(package, is_ours, folder, resume=None, is_manual=False):
    pl, losses = importlib.import_module(package), []

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.rare, self.automatic_optimization = build(), torch.nn.Linear(1, 1), not is_manual

        def training_step(self, batch):
            assert isinstance(next(self.parameters()), DTensor) == is_ours
            loss = self.net(**batch).loss
            if self.global_rank == 1 and not is_manual:
                loss = loss + self.rare(loss[None]).square().sum()
            losses.append(loss.detach())
            if is_manual:
                self.optimizers().zero_grad()
                self.manual_backward(loss)
                self.optimizers().step()
            return loss

        def validation_step(self, batch):
            self.log("held_out", self.net(**batch).loss, sync_dist=True, batch_size=2)

        test_step = validation_step

        def predict_step(self, batch):
            return self.net(**batch).logits

        def configure_optimizers(self):
            return _adam(self)

    best = pl.callbacks.ModelCheckpoint(folder, monitor="held_out", mode="max", save_last=True)
    options = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "callbacks": [best]}
    options |= {} if is_manual else {"gradient_clip_val": 0.5, "accumulate_grad_batches": 2}
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=dist.get_world_size(),
        strategy=_strategy(is_ours),
        max_epochs=3 if resume else 2,
        **options,
    )
    module = Module()
    trainer.fit(module, _loader(), _loader(5, 1), ckpt_path=resume)
    trainer.save_checkpoint(folder / "final.ckpt")
    weights, saved = copy.deepcopy(module.state_dict()), torch.load(folder / "final.ckpt", weights_only=False)
    tested = trainer.test(module, _loader(5, 1), ckpt_path="best", verbose=False)
    predicted = trainer.predict(module, _loader(5, 1))
    found = (
        losses,
        weights,
        tested,
        predicted,
        module.state_dict(),
        saved["state_dict"],
        saved["optimizer_states"][0]["state"],
    )
    return found, folder / "final.ckpt"


LOOPS = {
    "accelerate": _accelerate,
    "lightning.fabric": functools.partial(_fabric, "lightning.fabric"),
    "lightning_fabric": functools.partial(_fabric, "lightning_fabric"),
    "lightning.pytorch": functools.partial(_lightning, "lightning.pytorch"),
    "pytorch_lightning, manual": functools.partial(_lightning, "pytorch_lightning", is_manual=True),
}


def _life(name, folder):
    """Each resumes from the other's checkpoint."""
    run = LOOPS[name]
    with mock.patch.dict(os.environ, TORCHELASTIC_RUN_ID="tests", GROUP_RANK="0"):
        (expected, of_stock), (actual, of_ours) = run(False, folder / "stock"), run(True, folder / "ours")
        assert_close(actual, expected)
        assert_close(run(True, folder / "ours again", of_stock)[0], run(False, folder / "stock again", of_ours)[0])


@pytest.mark.parametrize(("name", "ranks"), jobs.on_ranks(LOOPS, {"accelerate": 2, "lightning.pytorch": 2}))
def test_it_trains_saves_and_resumes_as_ddp(launch, tmp_path, name, ranks):
    launch(_life, name, tmp_path, ranks=ranks)


def _copy_under_fabric():
    from lightning_fabric import Fabric
    from lightning_fabric.strategies import ModelParallelStrategy

    def copied(model, mesh):
        return auto_parallel(model, mesh, ForwardInputs((torch.ones(4, 2),)))

    with mock.patch.dict(os.environ, TORCHELASTIC_RUN_ID="tests", GROUP_RANK="0"):
        fabric = Fabric(accelerator="cpu", strategy=ModelParallelStrategy(copied, 2, 1), devices=2)
        fabric.launch()
        with pytest.raises(TypeError, match=r"autoparallel\.lightning\.AutoParallelStrategy"):
            fabric.setup_module(torch.nn.Linear(2, 2), move_to_device=False)


def test_fabric_with_auto_parallels_copy_names_the_strategy(launch):
    launch(_copy_under_fabric)


def _loads_a_folder(folder):
    from lightning_fabric import Fabric
    from lightning_fabric.strategies import ModelParallelStrategy
    from torch.distributed.fsdp import fully_shard

    found = []
    for strategy in (
        ModelParallelStrategy(lambda x, mesh: fully_shard(x, mesh=mesh["data_parallel"]), 2, 1),
        _strategy(True),
    ):
        with mock.patch.dict(os.environ, TORCHELASTIC_RUN_ID="tests", GROUP_RANK="0"):
            fabric = Fabric(accelerator="cpu", strategy=strategy, devices=2)
            fabric.launch()
        torch.manual_seed(len(found))
        model = fabric.setup_module(torch.nn.Linear(4, 4))
        state = {"model": model, "optimizer": fabric.setup_optimizers(_adam(model))}
        for step in range(2):
            if step:
                (fabric.load if found else fabric.save)(folder, state)
            state["optimizer"].zero_grad()
            fabric.backward(model(torch.ones(4)).square().sum())
            state["optimizer"].step()
        found.append([each.full_tensor() for each in model.parameters()])
    assert_close(*found)


def test_fabric_resumes_from_a_distributed_checkpoint(launch, tmp_path):
    launch(_loads_a_folder, tmp_path / "run")
