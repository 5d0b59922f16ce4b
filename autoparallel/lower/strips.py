"""One rank's product in strips, each of which is reduced while the next is computed."""

from __future__ import annotations

import torch
from torch import Tensor

from autoparallel.lower.rank import MeshRank
from autoparallel.lower.transfer import Exchange
from autoparallel.schedule.phases import Strips
from autoparallel.sharding.layout import MeshShape, local_shape


class ProductInStrips:
    def __init__(self, strips: Strips, mesh: MeshShape, rank: MeshRank) -> None:
        transfer, (sent,) = strips.transfer, strips.transfer.moves[0].inputs
        self._exchange = Exchange(transfer, mesh, rank.coords, rank.group(transfer.axes), rank.device.type == "cpu")
        self._shape = local_shape(sent.value.shape, sent.layout, mesh, rank.coords)

    def run(self, *operands: Tensor) -> Tensor:
        *bias, left, right = operands
        started = []
        for *added, strip in zip(*(each.split(self._shape[-1], -1) for each in (*bias, right)), strict=True):
            product = torch.addmm(added[0], left, strip) if added else torch.mm(left, strip)
            started.append(self._exchange.start(product.view(self._shape)))
        return torch.cat([self._exchange.finish(each)[0] for each in started], -1)
