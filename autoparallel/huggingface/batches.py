"""Give the ranks together the batches that one process would get. No row is repeated to fill the last one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from accelerate.data_loader import prepare_data_loader
from accelerate.utils import recursively_apply
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

_LOADER_OPTIONS = (
    "num_workers",
    "pin_memory",
    "drop_last",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
)


class _Share(NamedTuple):
    """A rank with no rows collates the batch's first one, which shows it the keys, and then drops it."""

    rows: Sequence[Any]
    is_empty: bool


@dataclass
class _Dealer:
    rank: int
    ranks: int
    collate: Callable[[Any], Any]

    def share(self, rows: Sequence[Any]) -> _Share:
        """As `torch.chunk` would cut them."""
        count = -(-len(rows) // self.ranks)
        own = rows[self.rank * count :][:count]
        return _Share(own or rows[:1], not own)

    def __call__(self, fetched: Sequence[Any]) -> Any:
        rows, is_empty = fetched if isinstance(fetched, _Share) else self.share(fetched)
        batch = self.collate(rows)
        return recursively_apply(lambda x: x[:0] if x.ndim else x, batch) if is_empty else batch


@dataclass
class _OwnRows(Dataset[Any]):
    """Reads only this rank's rows of a batch."""

    dataset: Any
    dealer: _Dealer

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> Any:
        return self.dataset[index]

    def __getitems__(self, indices: list[int]) -> _Share:
        own, is_empty = self.dealer.share(indices)
        at_once = getattr(self.dataset, "__getitems__", None)
        return _Share(at_once(own) if at_once else [self.dataset[index] for index in own], is_empty)


def dealt(accelerator: Accelerator, loader: DataLoader[Any], *_: Any, **__: Any) -> DataLoader[Any]:
    """In place of `Accelerator.prepare_data_loader`."""
    if loader.batch_size is None:
        raise ValueError("autoparallel's Trainer cannot honour a batch sampler. Give the loader a sampler instead.")
    dealer = _Dealer(accelerator.process_index, accelerator.num_processes, loader.collate_fn)
    is_stream = isinstance(loader.dataset, IterableDataset)
    whole = DataLoader(
        loader.dataset if is_stream else _OwnRows(loader.dataset, dealer),
        loader.batch_size * dealer.ranks,
        sampler=None if is_stream else loader.sampler,
        collate_fn=dealer,
        **{name: getattr(loader, name) for name in _LOADER_OPTIONS},
    )
    return prepare_data_loader(
        whole,
        accelerator.device,
        num_processes=1,
        process_index=0,
        put_on_device=True,
        rng_types=["generator" if accelerator.use_seedable_sampler else "torch"],
        dispatch_batches=False,
        use_seedable_sampler=accelerator.use_seedable_sampler,
        data_seed=accelerator.dataloader_config.data_seed,
        non_blocking=accelerator.non_blocking,
    )


def gather_rows(accelerator: Accelerator, batch_size: int, count: int, value: Any) -> Any:
    """Each rank's tensors, joined, though they differ in rows. A loss comes `batch_size` times, for `count` rows."""

    def gather(tensor: Tensor) -> Tensor:
        own = tensor[:count] if tensor.shape == (batch_size,) else torch.atleast_1d(tensor)
        counts = accelerator.gather(torch.tensor([len(own)], device=accelerator.device)).tolist()
        padded = torch.cat([own, own.new_zeros(max(counts) - len(own), *own.shape[1:])])
        parts = accelerator.gather(padded).tensor_split(len(counts))
        return torch.cat([part[:rows] for part, rows in zip(parts, counts, strict=True)])

    return recursively_apply(gather, value)
