"""Order and price an optimizer's update whose state is on the host.

The device updates a few parameters at a time, while the state of the next few arrives and that of the last few leaves.
"""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Iterator, Sequence

from autoparallel.cost.cluster import Cluster
from autoparallel.cost.optimizer import Optimizer, Shard, Update, update_of
from autoparallel.ir.sharding.layout import MeshShape
from autoparallel.schedule.offload.copies import link_seconds

# Three groups of this share of the largest parameter take no more memory than that parameter does by itself.
_GROUP_SHARE = 1 / 4


class Verb(enum.Enum):
    FETCH = enum.auto()
    AWAIT_FETCH = enum.auto()
    STEP = enum.auto()
    STORE = enum.auto()
    AWAIT_STORE = enum.auto()


def actions_of(nbytes: Sequence[int], offloaded: Sequence[bool]) -> Iterator[tuple[Verb, tuple[int, ...]]]:
    """Yield the update's actions in order, each with the positions of the parameters that it is for.

    `nbytes` has the parameters' whole sizes, so that all ranks make the same groups. The few parameters that are larger
    than a group, such as embeddings, have the device's memory to themselves.
    """
    ascending, half = sorted(nbytes), sum(nbytes) / 2
    sums = zip(ascending, itertools.accumulate(ascending), strict=True)
    usual = next((size for size, total in sums if total >= half), 0)
    limit = max(usual, _GROUP_SHARE * max(nbytes, default=0))
    groups, held = list[tuple[int, ...]](), math.inf
    for at in sorted(range(len(nbytes)), key=lambda at: (offloaded[at], -nbytes[at])):
        if (held := held + nbytes[at]) > limit:
            groups.append(())
            held = nbytes[at]
        groups[-1] += (at,)
    is_overlapped = False
    for before, group, after in zip([(), *groups], groups, [*groups[1:], ()], strict=False):
        follows, is_overlapped = is_overlapped, bool(after) and max(nbytes[group[0]], nbytes[after[0]]) <= limit
        yield from [(Verb.FETCH, group)] * (not follows)
        yield Verb.AWAIT_FETCH, group
        yield from [(Verb.FETCH, after)] * is_overlapped
        yield Verb.STEP, group
        yield from [(Verb.AWAIT_STORE, before)] * follows
        yield Verb.STORE, group
        yield from [(Verb.AWAIT_STORE, group)] * (not is_overlapped)


def offloaded_update(
    optimizer: Optimizer, shards: Sequence[Shard], offloaded: Sequence[bool], mesh: MeshShape, cluster: Cluster
) -> Update:
    """Return what the update costs a device, by playing its actions."""
    states = list(map(optimizer.state_nbytes, shards))
    now, held, peak = 0.0, 0, 0
    free, ends = dict.fromkeys((Verb.FETCH, Verb.STORE), 0.0), dict[tuple[int, ...], float]()
    for verb, group in actions_of([math.prod(each.whole) * each.itemsize for each in shards], offloaded):
        moved = [states[at] for at in group if offloaded[at]]
        if verb in free:
            now += 2 * len(moved) * cluster.host_seconds
            ends[group] = free[verb] = max(now, free[verb]) + link_seconds(sum(moved), 2 * len(moved), cluster)
            held += sum(moved) * (verb == Verb.FETCH)
        elif verb == Verb.STEP:
            own = update_of(optimizer, (shards[at] for at in group), mesh, cluster)
            now, peak = now + own.seconds, max(peak, held + own.scratch_nbytes)
        else:
            now = max(now, ends[group])
            held -= sum(moved) * (verb == Verb.AWAIT_STORE)
    return Update(sum(state for state, is_away in zip(states, offloaded, strict=True) if not is_away), peak, now)
