"""Random stories: what a training loop may do with a model, told to its parallel module and to one process."""

import copy
import io
import random
import types
import warnings

import torch
from torch import nn

from autoparallel import full_state_dict
from tests.module.telling import ROWS, WIDTH, Alone, OnMesh, gradients
from tests.parity import assert_same, whole

LENGTH = 8


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.activation = nn.Linear(WIDTH, WIDTH), nn.Tanh()
        self.gain, self.aux, self.gates = 1.0, 0.0, torch.ones(WIDTH)

    def forward(self, x):
        hidden = self.activation(self.linear(x)) * self.gain * self.gates
        self.aux = hidden.square().mean()
        return x + hidden if self.training else x - hidden


class Model(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.blocks, self.norm, self.head = nn.ModuleList([Block(), Block()]), norm, nn.Linear(WIDTH, WIDTH)
        self.config = types.SimpleNamespace(depth=2, options={"squash": False})
        self.calls = 0

    def forward(self, x, shift=0.0):
        self.calls = self.calls + 1 if self.config.options["squash"] else self.calls
        for block in self.blocks[: self.config.depth]:
            x = block(x)
        y = self.head(self.norm(x) + x.sin()) + shift
        return y.tanh() * self.calls if self.config.options["squash"] else y


class Story:
    """Each action draws its choices from `self.choice`, and may return what is to be compared."""

    def __init__(self, teller, seed):
        self.t, self.choice, self.random = teller, random.Random(seed).choice, torch.Generator().manual_seed(seed)
        torch.manual_seed(seed)
        self.handles, self.log, self.saved, self.pending = [], [], None, []
        self.m = Model(self.choice([nn.LayerNorm, nn.BatchNorm1d, nn.Identity])(WIDTH))
        if self.choice([True, False, False]):
            self.add_hook()
            self.handles.clear()  # they belong to the original
        self.m = teller.module(self.m)

    def batch(self):
        return self.t.given(torch.randn(ROWS, WIDTH, generator=self.random))

    def part(self):
        return self.choice([module for module in self.m.modules() if not isinstance(module, nn.ModuleList)])

    def forward(self):
        y = self.m(self.batch(), **self.choice([{}, {}, {"shift": 0.5}, {"shift": 2.0}]))
        aux = self.m.blocks[0].aux * self.choice([0, 1])
        self.pending.append(whole(y.square().sum()) + whole(aux))
        return {"y": self.t.rows(y), "aux": aux} | dict(self.m.named_buffers()) | self.logged()

    def infer(self):
        with self.choice([torch.no_grad, torch.inference_mode])():
            return {"y": self.t.rows(self.m(self.batch()))} | self.logged()

    def backward(self):
        found = {} if self.pending else self.forward()
        loss, self.pending = sum(self.pending), []
        if loss.requires_grad:
            loss.backward()
        return found | gradients(self.m) | self.logged()

    def logged(self):
        found = {f"log {at}": entry for at, entry in enumerate(self.log)}
        self.log.clear()
        return found

    def step(self):
        found = self.backward()
        torch.optim.SGD(self.m.parameters(), 0.002).step()
        self.m.zero_grad()
        return found | dict(self.m.named_parameters())

    def change_mode(self):
        self.choice([self.m, self.part()]).train(self.choice([True, False]))

    def set_attribute(self):
        config, block = self.m.config, self.choice(list(self.m.blocks))
        self.choice(
            [
                lambda: setattr(block, "gain", self.choice([0.5, 1.0, 1.5, 2.0])),
                lambda: setattr(block, "gates", torch.rand(WIDTH, generator=self.random)),
                lambda: setattr(config, "depth", self.choice([1, 2])),
                lambda: config.options.update(squash=not config.options["squash"]),
            ]
        )()

    def add_hook(self):
        part, log = self.choice([self.m.head, *self.m.blocks, self.m.blocks[1].linear]), self.log
        register, hook = self.choice(
            [
                (part.register_forward_hook, lambda _, args, output: output * 0.5),
                (part.register_forward_pre_hook, lambda _, args: args[0] + 0.25),
                (part.register_forward_hook, lambda _, args, output: log.append(output.detach().abs().mean())),
                (part.register_forward_hook, lambda _, args, output: log.append(torch.tensor(output.norm().item()))),
                (self.m.head.register_full_backward_pre_hook, lambda _, gradients: (gradients[0] * 2,)),
                (self.m.register_forward_hook, lambda _, args, output: output * 2),
            ]
        )
        self.handles.append(register(hook))

    def hook_parameter(self):
        parameter = self.choice(list(self.m.parameters()))
        if parameter.requires_grad:
            self.handles.append(parameter.register_hook(lambda gradient: gradient * 0.5))

    def remove_hook(self):
        if self.handles:
            self.handles.pop(self.choice(range(len(self.handles)))).remove()

    def freeze(self):
        found = self.backward() if self.pending else None
        self.part().requires_grad_(self.choice([False, False, True]))
        return found

    def swap(self):
        block, self.saved = self.choice(list(self.m.blocks)), None
        self.choice(
            [
                lambda: setattr(block, "activation", self.choice([nn.GELU, nn.Identity, nn.Sigmoid])()),
                lambda: setattr(block, "linear", nn.Linear(WIDTH, WIDTH)),
                lambda: setattr(self.m, "head", self.choice([nn.Identity(), nn.Linear(WIDTH, WIDTH)])),
                lambda: setattr(self.m, "blocks", nn.ModuleList(reversed(self.m.blocks))),
                lambda: setattr(block.linear, "weight", self.m.blocks[0].linear.weight),
            ]
        )()

    def save(self):
        self.saved = copy.deepcopy(self.m.state_dict())
        torch.save(full_state_dict(self.m, every_rank=True) if self.t.is_parallel else self.saved, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()))

    def load(self):
        found = self.backward() if self.pending else {}
        if self.saved:
            self.m.load_state_dict(self.saved)
        return found | dict(self.m.state_dict())

    def told(self):
        actions = [self.forward, self.infer, self.backward, self.step, self.change_mode, self.set_attribute]
        actions += [self.set_attribute, self.add_hook, self.hook_parameter, self.remove_hook, self.freeze, self.swap]
        for action in [*(self.choice([*actions, self.save, self.load]) for _ in range(LENGTH)), self.step, self.infer]:
            found = (action() or {}).items()
            yield action.__name__, {k: whole(v).detach().clone() if torch.is_tensor(v) else v for k, v in found}


def check_story(mesh, seed):
    """Returns the error that it ended in, if any. Raises if a number differs."""
    with warnings.catch_warnings(action="ignore"):
        expected = list(Story(Alone(), seed).told())
        try:
            actual = list(Story(OnMesh(mesh, local=seed % 3 > 0, seed=seed), seed).told())
        except (RuntimeError, ValueError) as error:
            return f"{seed}: {error}"
    for at, ((name, ours), (_, theirs)) in enumerate(zip(actual, expected, strict=True)):
        if theirs:
            assert_same(ours, theirs, note=f"story {seed}, {name} after {[name for name, _ in actual[:at]]}")
    return None


def check_stories(mesh, seeds):
    return list(filter(None, (check_story(mesh, seed) for seed in seeds)))
