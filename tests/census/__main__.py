"""Train a tiny version of every language model in transformers on two ranks, and compare it with a reference.

Each result is appended to a file as it arrives, and a later run skips what that file holds.
"""

import argparse
import contextlib
import json
import os
import sys
import time
from collections import Counter
from pathlib import Path

from tests.census import models, trial
from tests.census.trial import CRASHED, EQUAL, NOT_BUILDABLE, OUTCOMES, WRONG, Result
from tests.paths import ROOT
from tests.ranks import Ranks


def examine(ranks, name, entry_point, timeout, eager_only=False):
    """Return an architecture's `Result`. A rank that hangs or dies costs only this one."""
    failure = NOT_BUILDABLE
    try:
        reason, _ = ranks.run(trial.why_not_buildable, (2,), name, entry_point, timeout=timeout)
        if reason or eager_only:
            return Result(NOT_BUILDABLE if reason else EQUAL, reason)
        failure = CRASHED
        results = ranks.run(trial.train, (2,), name, entry_point, timeout=timeout)
    except (AssertionError, EOFError, OSError) as error:
        return Result(failure, str(error)[-600:] or "A rank has died.")
    result = max(results, key=lambda each: OUTCOMES.index(each.outcome))
    if result.outcome != EQUAL:
        ranks.close()  # one of them may have left a message in the group
    return result


def _select(names):
    """A name is `task/model_type`, or a model type for all its tasks."""
    known = models.architectures()
    for name in names:
        if not any(name in (each, each.partition("/")[2]) for each in known):
            sys.exit(f"transformers has no language model called {name}.")
    return [each for each in known if not names or each in names or each.partition("/")[2] in names]


def _read(path):
    rows = map(json.loads, path.read_text().splitlines() if path.exists() else ())
    return {
        row["name"]: Result(row["outcome"], row["detail"], tuple(row["captures"]), row.get("attention", ""))
        for row in rows
    }


def _report(results):
    counts = Counter(result.outcome for result in results.values())
    print(", ".join(f"{counts[outcome]} {outcome}" for outcome in OUTCOMES))
    exact = [name for name, result in results.items() if len(result.captures) > 1 and not result.rounds_lengths]
    rounded = sum(result.rounds_lengths for result in results.values())
    print(f"Lengths were rounded up for {rounded}, and not for {len(exact)}: {' '.join(exact)}")
    decoders = {name: x.attention for name, x in results.items() if name.startswith("causal/") and x.attention}
    if decoders:
        padded = [name for name, attention in decoders.items() if attention == trial.PADDED]
        print(f"Of {len(decoders)} decoders with attention, all are unpadded but {len(padded)}: {' '.join(padded)}")
    for name, result in results.items():
        if result.outcome in (WRONG, CRASHED):
            print(f"{name}: {result.outcome}: {result.detail}")
    return 1 if counts[WRONG] or counts[CRASHED] else 0


def main(arguments=None):
    parser = argparse.ArgumentParser("census", description=__doc__)
    parser.add_argument("names", nargs="*", help="such as llama or masked/bert; by default all")
    parser.add_argument("--entry-point", choices=trial.ENTRY_POINTS, default="auto_parallel")
    parser.add_argument("--results", type=Path, help="by default build/census/ENTRY_POINT.jsonl")
    parser.add_argument("--again", action="append", choices=OUTCOMES, default=[], help="repeat those with this outcome")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for one architecture")
    parser.add_argument("--eager-only", action="store_true", help="only check that the reference trains")
    options = parser.parse_args(arguments)
    os.environ["HF_HUB_OFFLINE"] = "1"  # some default configs name a model on the hub
    path = (
        options.results or ROOT / "build" / "census" / f"{'eager' if options.eager_only else options.entry_point}.jsonl"
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    names, results = _select(options.names), _read(path)
    with contextlib.closing(Ranks(world=2)) as ranks:
        for name in (name for name in names if name not in results or results[name].outcome in options.again):
            began = time.monotonic()
            results[name] = result = examine(ranks, name, options.entry_point, options.timeout, options.eager_only)
            seconds = round(time.monotonic() - began, 1)
            with path.open("a") as file:
                print(json.dumps({"name": name, **result._asdict(), "seconds": seconds}), file=file)
            print(
                f"{name}: {result.outcome}, {seconds} s, captures {list(result.captures)} {result.detail[:200]}",
                flush=True,
            )
    return _report({name: results[name] for name in names})


if __name__ == "__main__":
    sys.exit(main())
