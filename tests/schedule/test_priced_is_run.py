"""Under random plans, the executor runs the very instructions that the simulator has priced."""

from collections import Counter
from unittest import mock

import pytest
import torch

from autoparallel import AutoParallel, Plan, driver
from autoparallel.microbatches.simulation import LoopSimulation
from autoparallel.passes.chunked_loss.loop import ChunkedLoss
from autoparallel.schedule.instructions import move_of
from autoparallel.schedule.lower.labels import AnnotatedCode
from tests.models import llama
from tests.parity import by_batch
from tests.passes.losses import small_heads
from tests.passes.test_async_tp import CLUSTER, narrow_chunks


def described(instructions):
    """Without the objects' identities, since the plan goes through its file and is read onto a graph again."""
    for each in instructions:
        if isinstance(each, ChunkedLoss):
            yield from list(described(each.chunks.instructions)) * each.chunks.count
        else:
            yield type(each), each.node.name, move_of(each), *(x.form for x in each.inputs + each.outputs)


def of_the_first_stage(simulation):
    if not isinstance(simulation, LoopSimulation):
        return [simulation.instructions[at] for at in simulation.order]
    schedule = simulation.schedule
    turns = [played for turn, played in simulation.turns.items() if schedule.largest.body.stage_of(turn.chunk) == 0]
    phases = [*simulation.ends[0], *turns * len(schedule.microbatching.parts.ranges)]
    return [each for played in phases for each in played.phase.instructions]


def compare(mesh, options, seeds, folder):
    torch.manual_seed(0)
    model, inputs = llama(num_hidden_layers=2)
    batch = {name: by_batch(x, mesh) if torch.is_tensor(x) else x for name, x in inputs.kwargs.items()}
    kinds, path = set(), folder / f"{mesh.get_rank()}.json"
    with small_heads(), narrow_chunks(), AutoParallel(model, lambda: inputs, mesh, cluster=CLUSTER, **options) as autop:
        for seed in seeds:
            with mock.patch.object(driver, "write_plan", side_effect=driver.write_plan) as written:
                autop.random_placement(seed).save(path)
            module, run = autop.apply_placement(Plan.load(path)), AnnotatedCode.run_eagerly
            with mock.patch.object(AnnotatedCode, "run_eagerly", autospec=True, side_effect=run) as executor:
                module(**batch).loss.backward()
            if written.called:  # on the first rank
                simulation = written.call_args.args[1].simulation
                priced = list(described(of_the_first_stage(simulation)))
                executed = list(described(each for call in executor.call_args_list for each in call.args[3]))
                in_order = Counter if isinstance(simulation, LoopSimulation) else list
                assert in_order(executed) == in_order(priced), seed
                kinds |= {kind.__name__ for kind, *_ in executed}
    return kinds


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"roles": ("fsdp", "tensor"), "outputs": ["loss"]}, {"Start", "Wait", "AsyncProduct"}),
        ({"roles": ("pipeline", None), "microbatches": 2}, {"HandOver", "Accumulate"}),
    ],
    ids=["no microbatches", "pipeline"],
)
@pytest.mark.parametrize("seeds", [(0,), pytest.param(range(1, 13), marks=pytest.mark.sweep)], ids=str)
def test_the_schedule_that_runs_is_the_one_that_was_priced(ranks, tmp_path, options, expected, seeds):
    assert ranks.run(compare, (2, 2), options, seeds, tmp_path)[0] >= expected
