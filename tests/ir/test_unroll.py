"""`plan` traces only a few copies of a repeated block, and gets the graph that tracing all of them gives."""

from unittest import mock

import pytest
import torch
import transformers
from torch import nn

from autoparallel import driver
from autoparallel.cost.cluster import PRESETS
from autoparallel.search.request import precision
from autoparallel.search.settings import Settings
from autoparallel.search.workload import Workload
from tests.models import BF16

SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}


def stock(kind, layers, **config):
    config = {**SIZES, "vocab_size": 64, "head_dim": 8, "use_cache": False, "num_hidden_layers": layers, **config}
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **config))
    ids = torch.zeros(2, 8, dtype=torch.long)
    return model.train(), (), {"input_ids": ids, "attention_mask": ids.clone(), "labels": ids.clone()}


class Block(nn.Module):
    def __init__(self, position, reads_position=False):
        super().__init__()
        self.position, self.reads_position, self.gain = position, reads_position, 2.0
        self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 4)

    def forward(self, x, scale=1.0):
        hidden = self.up(x) * self.gain * scale
        return x + self.down(hidden.tanh() if self.reads_position and self.position == 7 else hidden.relu())


class Stack(nn.Module):
    def __init__(self, step, **options):
        super().__init__()
        self.step, self.layers = step, nn.ModuleList(Block(at, **options) for at in range(16))

    def forward(self, x):
        for at, layer in enumerate(self.layers):
            x = self.step(at, layer, x)
        return x.sum()


def stack(step=lambda at, layer, x: layer(x), change=lambda layer: None, **options):
    model = Stack(step, **options)
    change(model.layers[7])
    return model, (torch.ones(2, 4),), {}


REPEATED = {
    "plain": stack,
    "llama": lambda: stock("llama", 14),
    "gemma2": lambda: stock("gemma2", 22, sliding_window=4),
    "mixtral": lambda: stock("mixtral", 14, num_local_experts=4),
}
NOT_REPEATED = {
    "a block reads its position": lambda: stack(reads_position=True),
    "an attribute differs": lambda: stack(change=lambda layer: setattr(layer, "gain", 3.0)),
    "a weight is frozen": lambda: stack(change=lambda layer: layer.up.requires_grad_(False)),
    "a block has a hook": lambda: stack(change=lambda layer: layer.register_forward_hook(lambda m, x, y: y * 2)),
    "an argument differs": lambda: stack(lambda at, layer, x: layer(x, 1.0 + (at == 7))),
    "an op lies between two": lambda: stack(lambda at, layer, x: layer(x.exp() if at == 7 else x)),
    "one is changed in place": lambda: stack(lambda at, layer, x: layer(x.mul_(2) if at == 7 else x)),
    "one is left out": lambda: stack(lambda at, layer, x: x if at == 7 else layer(x)),
    "one runs twice": lambda: stack(lambda at, layer, x: layer(layer(x) if at == 7 else x)),
    "a weight is read outside": lambda: stack(lambda at, layer, x: layer(x) + layer.down.bias if at == 7 else layer(x)),
}
SLOW = ("gemma2", "mixtral")


def described(workload):
    graph, names = workload.graph, workload.names
    returned = {path: [(names[x.node], x.index) for x in values] for path, values in graph.module_outputs.items()}
    return graph.fingerprint, list(names.values()), [names.get(node.leader) for node in graph.nodes], returned


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.sweep] * (name in SLOW)) for name in REPEATED | NOT_REPEATED]
)
def test_the_graph_is_that_of_tracing_every_block(name):
    call, settings = (REPEATED | NOT_REPEATED)[name](), Settings(PRESETS["h100"], **precision(BF16))
    modules = list(call[0].modules())
    with mock.patch.object(Workload, "add_skipped", autospec=True, side_effect=Workload.add_skipped) as added:
        short = driver.capture_to_plan(*call, settings)
    assert (added.called and added.call_args.args[0] is short) == (name in REPEATED)
    assert modules == list(call[0].modules()) and not any("forward" in vars(each) for each in modules)
    assert described(short) == described(driver.capture(*call, settings))
