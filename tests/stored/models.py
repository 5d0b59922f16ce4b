"""The models of the stored plans and checkpoints.

Commit 0ccf486 wrote the plans of format 1 and `checkpoints/`. Commit 56c622e wrote `classifier-compiled.json` and
`checkpoints-*-v1/`. Version 0.2.0 wrote `classifier-v3.json` and `checkpoints-*-v2/`.
"""

import torch
from torch import nn


class Classifier(nn.Module):
    """With attention, a norm, a tied weight and a buffer."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(6, 8), nn.RMSNorm(8), nn.Linear(8, 6)
        self.head.weight = self.embed.weight
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, ids):
        self.calls += 1
        x = self.norm(self.embed(ids)).view(4, 3, 2, 4).transpose(1, 2)
        mixed = nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)
        logits = self.head(mixed.transpose(1, 2).reshape(12, 8))
        return nn.functional.cross_entropy(logits, ids.flip(1).flatten()), logits


class Storing(Classifier):
    """Its graph now has the stored tensor as one more output, and leaves the hook to autograd."""

    def __init__(self):
        super().__init__()
        self.head.bias.register_hook(lambda gradient: gradient * 2)

    def forward(self, ids):
        loss, logits = super().forward(ids)
        self.confidence = logits.softmax(-1).amax(-1).mean()
        return loss, logits


class Noting(Classifier):
    """Its extra state starts empty."""

    notes = None

    def get_extra_state(self):
        return {"version": 1, "by_id": {0: "start"}} | (self.notes or {})

    def set_extra_state(self, state):
        self.notes = state


NOTES = {"by_id": {0: "again"}, "best": {"loss": 0.5, "rows": [torch.arange(3), "seen"]}, "scale": torch.ones(2, 3)}


class LocalMomentum(torch.optim.Optimizer):
    """SGD that keeps its momentum as plain tensors of the shards' shapes."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                shard, gradient = parameter.to_local(), parameter.grad.to_local()
                momentum = self.state[parameter].setdefault("momentum", torch.zeros_like(shard))
                shard.sub_(momentum.mul_(0.9).add_(gradient), alpha=group["lr"])


def build(kind):
    torch.manual_seed(0)
    return kind(), (torch.arange(12).view(4, 3) % 6,)
