"""Forward gets the present value of what lies outside Python's objects, or the call raises."""

import array
import contextlib
import ctypes
import datetime
import functools
import importlib
import io
import logging
import multiprocessing
import os
import queue
import sqlite3
import sys
import time
import warnings
from time import perf_counter
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from autoparallel import CaptureError, ForwardInputs, auto_parallel
from autoparallel.runtime.module import runner_of
from tests import models
from tests.module.telling import Net, Stories, X, tell
from tests.parity import assert_same, by_batch

story = Stories()


def scaled_by(read):
    return Net(lambda self, x: self.first(x) * float(read()))


def _write(folder, number):
    (folder / "gain").write_text(str(number))
    np.save(folder / "gain.npy", number)
    (folder / f"{number}.mark").touch()


def _with_open(folder):
    with open(folder / "gain") as file:
        return file.read()


FILES = {
    "open": _with_open,
    "pathlib": lambda folder: (folder / "gain").read_text(),
    "numpy": lambda folder: np.load(folder / "gain.npy"),
    "exists": lambda folder: 1 + os.path.exists(folder / "3.mark"),
    "glob": lambda folder: len(list(folder.glob("*.mark"))),
}


def _reads_a_file(mesh, folder):
    for name, read in FILES.items():
        (own := folder / name).mkdir()
        _write(own, 1)
        model = scaled_by(functools.partial(read, own))
        m = auto_parallel(model, mesh, (X,))
        for number in (2, 3):
            _write(own, number)
            torch.testing.assert_close(m(X), model(X), msg=name)


@pytest.mark.quick
def test_a_file_is_read_in_every_call(ranks, tmp_path):
    ranks.run(_reads_a_file, (1,), tmp_path)


def _reads_a_clock(mesh):
    for clock in (
        lambda: time.time_ns() // 1000,
        lambda: perf_counter() * 1e6,
        lambda: datetime.datetime.now().timestamp() * 1e6,
    ):
        m = auto_parallel(
            Net(lambda self, x: (self.first(x), torch.tensor(self.clock(), dtype=torch.float64)), clock=clock),
            mesh,
            (X,),
        )
        for _ in range(2):
            before, (_, read), after = clock(), m(X), clock()
            assert before <= read <= after


def test_a_clock_is_read_in_every_call(ranks):
    ranks.run(_reads_a_clock, (1,))


@contextlib.contextmanager
def _called(function, new, old):
    function(new)
    yield
    function(old)


def _assigned(owner, name, value):
    return _called(functools.partial(setattr, owner, name), value, getattr(owner, name))


def imports_its_settings():
    from tests.models import GAIN_OF_A_TEST

    return GAIN_OF_A_TEST


LOGGER = logging.getLogger(__name__)
FLAGS = [
    (lambda: torch.backends.cudnn.benchmark, lambda: _assigned(torch.backends.cudnn, "benchmark", True)),
    (lambda: torch.backends.cuda.matmul.allow_tf32, lambda: _assigned(torch.backends.cuda.matmul, "allow_tf32", True)),
    (
        lambda: torch.get_float32_matmul_precision() == "high",
        lambda: _called(torch.set_float32_matmul_precision, "high", "highest"),
    ),
    (
        lambda: torch.are_deterministic_algorithms_enabled(),
        lambda: _called(torch.use_deterministic_algorithms, True, False),
    ),
    (lambda: torch.is_anomaly_enabled(), lambda: _called(torch.set_anomaly_enabled, True, False)),
    (lambda: torch.get_num_threads(), lambda: _called(torch.set_num_threads, 2, 1)),
    (
        lambda: torch.__future__.get_swap_module_params_on_conversion(),
        lambda: _called(torch.__future__.set_swap_module_params_on_conversion, True, False),
    ),
    (lambda: LOGGER.getEffectiveLevel(), lambda: _called(LOGGER.setLevel, 5, 0)),
    (lambda: len(os.environ), lambda: mock.patch.dict(os.environ, ONE_MORE_VARIABLE="1")),
    (lambda: imports_its_settings.gain, lambda: _assigned(imports_its_settings, "gain", 2)),
    (lambda: imports_its_settings(), lambda: _assigned(models, "GAIN_OF_A_TEST", 2)),
    (lambda: len(sys.argv), lambda: _assigned(sys, "argv", [*sys.argv, "--more"])),
]


def _reads_flags(mesh):
    imports_its_settings.gain = models.GAIN_OF_A_TEST = 1
    model = Net(lambda self, x: self.first(x) * sum(read() for read, _ in FLAGS))
    m = auto_parallel(model, mesh, (X,))
    for at, (_, changed) in enumerate(FLAGS):
        with changed():
            torch.testing.assert_close(m(X), model(X), msg=str(at))
        torch.testing.assert_close(m(X), model(X))
    assert len(runner_of(m).captures) <= 1 + len(FLAGS)


@pytest.mark.quick
def test_flags_and_other_settings_are_followed(ranks):
    ranks.run(_reads_flags, (1,))


def _in_inference_mode(mesh):
    m = auto_parallel(scaled_by(lambda: 1 + torch.is_inference_mode_enabled()), mesh, (X,))
    with torch.no_grad():
        m(X)
    with torch.inference_mode(), pytest.raises(CaptureError, match=r"is_inference_mode_enabled\(\), which is False"):
        m(X)


def test_a_flag_that_a_capture_overrides_is_refused(ranks):
    ranks.run(_in_inference_mode, (1,))


@story
def memory_that_c_holds(t):
    held = [bytearray([1]), array.array("f", [1]), ctypes.c_float(1), multiprocessing.RawValue("i", 1)]
    m = t.module(scaled_by(lambda: held[0][0] + 2 * held[1][0] + 4 * held[2].value + 8 * held[3].value))
    for each in held:
        each.__setitem__(0, 2) if hasattr(each, "__setitem__") else setattr(each, "value", 2)
        yield t.step(m)


@story
def a_torch_function_mode(t):
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            return result * 2 if func is torch.Tensor.tanh else result

    m = t.module(Net())
    with Doubling():
        y = m(t.given(X))
    yield t.rows(y)
    yield t.step(m)


@pytest.mark.parametrize("story", story)
def test_follows_one_process(ranks, story):
    ranks.run(tell, (2,), story)


LIBRARY = """
import types
_gain, _count, OPTIONS = 1, 0, types.SimpleNamespace(shift=0)
def gain(): return _gain + OPTIONS.shift
def count():
    global _count
    _count += 1
    return _count
"""


def _calls_a_library(mesh, folder):
    (installed := folder / "site-packages").mkdir()
    (installed / "some_library.py").write_text(LIBRARY)
    with mock.patch.object(sys, "path", [str(installed), *sys.path]):
        library = importlib.import_module("some_library")
    model = scaled_by(lambda: library.gain())
    m = auto_parallel(model, mesh, (X,))
    for owner, name in ((library, "_gain"), (library.OPTIONS, "shift")):
        setattr(owner, name, 3)
        torch.testing.assert_close(m(X), model(X))
    with pytest.raises(CaptureError, match=r"changes its global some_library\._count"):
        auto_parallel(scaled_by(lambda: library.count()), mesh, (X,))


def test_an_installed_librarys_globals_are_followed(ranks, tmp_path):
    ranks.run(_calls_a_library, (1,), tmp_path)


def _has_hidden_state(mesh, path):
    from safetensors.numpy import load_file, save_file

    save_file({"gain": np.ones(1)}, path)
    lines, waiting, database = io.StringIO("1\n" * 9), queue.SimpleQueue(), sqlite3.connect(":memory:")
    libc, memory = ctypes.CDLL(None), bytearray(1)
    for number in range(9):
        waiting.put(number)

    def keeps_one():
        taken = []
        taken.append(waiting.get_nowait())
        return taken[0]

    refused = {
        "the iterator lines|io.readline": lambda: lines.readline(),
        "queue.get": lambda: waiting.get(),
        r"queue.get_nowait\(": lambda: keeps_one(),
        "sqlite3.execute": lambda: database.execute("select 1").fetchone()[0],
        "calls safe_open": lambda: load_file(path)["gain"][0],
        "calls time.time.. through": functools.partial(time.time),
        "calls libc": lambda: libc.rand(),
        "changes memory": lambda: memory.append(1) or 1,
    }
    for message, read in refused.items():
        with pytest.raises(CaptureError, match=message):
            auto_parallel(scaled_by(read), mesh, (X,))


@pytest.mark.quick
def test_a_call_into_unknown_c_code_is_refused_by_name(ranks, tmp_path):
    ranks.run(_has_hidden_state, (1,), tmp_path / "gain.safetensors")


def tagged(x, **attributes):
    x = x.clone()
    vars(x).update(attributes)
    return x


class Tagged(torch.Tensor):
    gain = 2


def _reads_more_than_values(mesh):
    with pytest.raises(CaptureError, match="reads `gain` of an input"):
        auto_parallel(Net(lambda self, x: self.first(x) * x.gain), mesh, (tagged(X, gain=2),))
    model = Net(lambda self, x: self.first(x) * getattr(x, "gain", 1) * (1 + x.is_contiguous()))
    m, is_last, rows = auto_parallel(model, mesh, (X,), pad={"x": 0}), mesh.get_local_rank() == 1, X[:2]
    assert torch.equal(m(tagged(rows, other=2)), m(rows))
    for name, odd in [
        ("gain", tagged(rows[:1], gain=2)),
        ("gain", rows.as_subclass(Tagged)),
        ("is_contiguous", rows.T.contiguous().T),
    ]:
        with pytest.raises(ValueError, match=f"reads `{name}` of an input"):
            m(odd if is_last else rows)


@pytest.mark.quick
def test_an_attribute_of_an_input_raises_on_every_rank(ranks):
    ranks.run(_reads_more_than_values, (2,), timeout=120)


def _loops_over_its_arguments(mesh):
    def joined(self, x, batch, **more):
        return self.first(torch.cat([*batch.values(), *more.values()], -1)) + x

    def summed(self, x, batch, **more):
        return self.first(x) * sum(each.sum() for each in (*batch.values(), *more.values()))

    a, b, c, d = (each.contiguous() for each in X.chunk(4, -1))
    sample = ForwardInputs((X, {"a": a, "b": b}), {"c": c, "d": d})
    calls = [lambda m: m(X, {"b": b, "a": a}, c=c, d=d), lambda m: m(X, {"a": a, "b": b}, d=d, c=c)]
    model = Net(summed)
    free, ordered = auto_parallel(model, mesh, sample), auto_parallel(Net(joined), mesh, sample)
    for call in calls:
        torch.testing.assert_close(call(free), call(model))
        with pytest.raises(ValueError, match="depends on the order of its keywords"):
            call(ordered)
    assert len(runner_of(free).captures) == 1


def test_another_order_of_a_dict_is_the_same_or_raises(ranks):
    ranks.run(_loops_over_its_arguments, (1,))


def _only_sends(mesh):
    sent = queue.SimpleQueue()

    def body(self, x):
        sent.put("a step")
        return self.first(x)

    m = auto_parallel(Net(body), mesh, (X,))
    for _ in range(2):
        before = sent.qsize()
        m(X)
        assert sent.qsize() > before


@pytest.mark.quick
def test_an_unknown_call_whose_result_is_dropped_happens_in_every_step(ranks):
    ranks.run(_only_sends, (1,))


def _only_reports(mesh):
    def body(self, x):
        import colorsys  # noqa: F401 - an import reads files

        logging.getLogger("a model").warning("at %s", x.shape)
        warnings.warn("in forward", stacklevel=1)
        print("in forward", file=sys.stderr, flush=True)
        return self.first(x)

    times = []
    m = auto_parallel(Net(body), mesh, (X,))
    m(X)
    assert len(runner_of(m).captures) == 1
    m.first.register_forward_hook(lambda *_: times.append(time.perf_counter_ns()))
    for _ in range(3):
        m(X)
    assert len(runner_of(m).captures) == 2 and len(set(times)) == 3


def test_logging_importing_and_a_hooks_clock_cost_no_capture(ranks):
    ranks.run(_only_reports, (1,))


def _keeps_the_profiler(mesh):
    import cProfile

    with cProfile.Profile() as profile:
        auto_parallel(Net(), mesh, (X,))
        scaled_by(None)
    assert any(entry.code is scaled_by.__code__ for entry in profile.getstats()) and sys.getprofile() is None


def test_a_running_profiler_goes_on_after_a_capture(ranks):
    ranks.run(_keeps_the_profiler, (1,))


def _counts_flops(mesh, microbatches):
    torch.manual_seed(0)
    model, inputs = models.llama(num_hidden_layers=1, use_cache=False)
    m = auto_parallel(model, mesh, inputs, microbatches=microbatches, recompute="none")
    local = {name: by_batch(x, mesh).to_local() for name, x in inputs.kwargs.items()}
    counts = []
    for each, batch in ((model, inputs.kwargs), (m, local), (m, local)):
        each.zero_grad()
        with FlopCounterMode(display=False) as counter:
            each(**batch).loss.backward()
        counts.append(counter.get_total_flops())
    assert_same(*({name: each.grad for name, each in module.named_parameters()} for module in (m, model)))
    assert len(runner_of(m).captures) == 1
    for _ in range(2):  # the first call captures, which counts for nothing
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            m(**local)
        counts.append(counter.get_total_flops())
    return counts


@pytest.mark.quick
@pytest.mark.parametrize("microbatches", [1, 2])
def test_flop_counter_counts_this_ranks_share_of_a_step(ranks, microbatches):
    for whole, first, second, evaluated, again in ranks.run(_counts_flops, (2,), microbatches):
        assert 0.45 * whole <= first == second <= 1.05 * whole
        assert 0 < evaluated == again < first
