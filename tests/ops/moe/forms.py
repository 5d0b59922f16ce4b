"""Mixtures of experts as people write them. Each form takes the layer, the tokens, their choices and their gates."""

import torch
import torch.nn.functional as F
from torch import nn

from autoparallel import ForwardInputs


def grouped(rows, stack, ends):
    import transformers.integrations.moe  # noqa: F401  It defines a grouped product that every torch can run.

    return torch.ops.transformers.grouped_mm_fallback(rows, stack, ends)


def swiglu(layer, rows, ends):
    hidden = F.silu(grouped(rows, layer.gate, ends)) * grouped(rows, layer.up, ends)
    return grouped(F.dropout(hidden, layer.dropout), layer.down, ends)


def ends_of(layer, choices):
    return torch.histc(choices.float().view(-1), layer.experts, 0, layer.experts).cumsum(0, dtype=torch.int32)


def gathered(layer, x, choices, gates):
    """As torchtitan does: the gates apply before the experts, and the results are added to the shared expert's."""
    order = choices.view(-1).argsort(stable=True)
    tokens = (order // layer.k).reshape(-1, 1).expand(-1, x.shape[1])
    rows = x.gather(0, tokens) * gates.view(-1)[order].reshape(-1, 1)
    return layer.shared(x).scatter_add(0, tokens, swiglu(layer, rows, ends_of(layer, choices)))


def joined(layer, x, choices, gates):
    """As transformers does: one product makes both halves of the activation's input."""
    order = choices.view(-1).argsort(stable=True)
    ends = ends_of(layer, choices)
    gate, up = grouped(x[order // layer.k], torch.cat([layer.gate, layer.up], 2), ends).chunk(2, -1)
    rows = grouped(F.silu(gate) * up, layer.down, ends) * gates.view(-1)[order, None]
    return rows[order.argsort()].view(len(x), layer.k, -1).sum(1) + layer.shared(x)


def unsorted(layer, x, choices, gates):
    order = choices.view(-1).argsort(stable=True)
    slots = x.new_zeros(len(order), x.shape[1])
    slots[order] = swiglu(layer, x[order // layer.k], ends_of(layer, choices))
    return (gates[:, None] @ slots.view(len(x), layer.k, -1))[:, 0]


def inverted(layer, x, choices, gates):
    keys, order = choices.flatten().sort()
    tokens = torch.arange(len(x), device=x.device)[:, None].expand(-1, layer.k).flatten()
    counts = keys.new_zeros(layer.experts).scatter_add(0, keys, torch.ones_like(keys))
    rows = swiglu(layer, x[tokens[order]] * layer.scale, counts.cumsum(0).int()) + layer.bias[keys]
    return (layer.shared(rows) * gates.flatten()[order, None])[order.argsort()].view(len(x), layer.k, -1).sum(1)


def added(layer, x, choices, gates):
    keys, order = choices.flatten().sort()
    rows = swiglu(layer, x.index_select(0, order // layer.k), ends_of(layer, keys)) * (1 + keys[:, None])
    return torch.zeros_like(x).index_add(0, order // layer.k, rows * gates.flatten()[order, None])


def scattered(layer, choices, gates):
    return gates.new_zeros(*gates.shape[:-1], layer.experts).scatter(-1, choices, gates)


def einsum(layer, x, choices, gates):
    hidden = F.silu(torch.einsum("td,edf->tef", x, layer.gate)) * torch.einsum("td,edf->tef", x, layer.up)
    rows = torch.einsum("tef,efd->ted", F.dropout(hidden, layer.dropout), layer.down) + layer.bias
    return torch.einsum("ted,te->td", rows, scattered(layer, choices, gates))


def one_hot(layer, x, choices, gates):
    hidden = F.gelu(torch.einsum("bsd,edf->bsef", x, layer.up)).clamp(max=1)
    weights = (F.one_hot(choices, layer.experts) * gates[..., None]).sum(-2)
    return torch.einsum("bsef,efd->bsd", hidden * weights[..., None], layer.down)


def masked(layer, x, choices, gates):
    weights = layer.router(x).sigmoid() * scattered(layer, choices, torch.ones_like(gates))
    rows = torch.bmm(torch.bmm(x.expand(layer.experts, -1, -1), layer.up).tanh(), layer.down)
    return (rows * (weights / weights.sum(1, keepdim=True)).t()[..., None]).sum(0)


def running_sum(layer, x, choices, gates):
    order = choices.view(-1).argsort(stable=True)
    rows = swiglu(layer, x[order // layer.k], ends_of(layer, choices)).cumsum(0)
    return torch.zeros_like(x).index_add(0, order // layer.k, rows)


def by_position(layer, x, choices, gates):
    order = choices.view(-1).argsort(stable=True)
    rows = swiglu(layer, x[order // layer.k], ends_of(layer, choices)) * gates.view(-1, 1)
    return torch.zeros_like(x).index_add(0, order // layer.k, rows)


def other_groups(layer, x, choices, gates):
    order = choices.view(-1).argsort(stable=True)
    rows = swiglu(layer, x[order // layer.k], ends_of(layer, layer.experts - 1 - choices))
    return torch.zeros_like(x).index_add(0, order // layer.k, rows)


def softly(layer, x, choices, gates):
    rows = torch.einsum("tef,efd->ted", torch.einsum("td,edf->tef", x, layer.up), layer.down)
    return (rows * scattered(layer, choices, gates)[..., None]).sum(1) + rows.mean(1)


def straight_through(layer, x, choices, gates):
    """The router learns from the experts that were not chosen, too."""
    scores = layer.router(x)
    weights = scattered(layer, choices, gates).detach() + (scores - scores.detach())
    return torch.einsum("td,edf,efc,te->tc", x, layer.up, layer.down, weights)


def unchosen_too(layer, x, choices, gates):
    rows = torch.einsum("tef,efd->ted", torch.einsum("td,edf->tef", x, layer.up), layer.down)
    return (rows * scattered(layer, choices, gates)[..., None] + layer.bias).sum(1)


ROUTED = {form.__name__: form for form in (gathered, unsorted, inverted, added, einsum, one_hot, masked)}
NOT_ROUTED = {f.__name__: f for f in (running_sum, by_position, other_groups, softly, straight_through, unchosen_too)}
FORMS = ROUTED | NOT_ROUTED | {"joined": joined}


class Mixture(nn.Module):
    """With `favourite`, every token's first choice is that expert."""

    def __init__(self, form, experts, k, favourite=None, dropout=0.0, width=8, hidden=16):
        super().__init__()
        self.form, self.experts, self.k, self.dropout = FORMS[form], experts, k, dropout
        self.first, self.router, self.shared = (
            nn.Linear(width, width),
            nn.Linear(width, experts),
            nn.Linear(width, width),
        )
        self.gate, self.up = (nn.Parameter(torch.randn(experts, width, hidden) / width**0.5) for _ in range(2))
        self.down = nn.Parameter(torch.randn(experts, hidden, width) / hidden**0.5)
        self.bias, self.scale = nn.Parameter(torch.randn(experts, width)), nn.Parameter(torch.rand(width) + 0.5)
        self.register_buffer("leaning", torch.tensor([9.0 * (at == favourite) for at in range(experts)]))

    def forward(self, x, target):
        x = self.first(x if self.form is one_hot else x.flatten(0, 1))
        scores = self.router(x).softmax(-1)
        choices = (scores + self.leaning).topk(self.k).indices
        return F.mse_loss(self.form(self, x, choices, scores.gather(-1, choices)).view_as(target), target)


def mixture(form, experts=4, k=2, rows=4, length=5, **options):
    model = Mixture(form, experts, k, **options)
    x, target = (torch.randn(rows, length, model.first.in_features) for _ in range(2))
    return model, ForwardInputs((x.requires_grad_(), target))
