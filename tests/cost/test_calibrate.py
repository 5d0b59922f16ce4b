"""The probes run, but a stopwatch with set readings times them, so nothing depends on this machine's speed."""

from unittest import mock

import pytest
import torch

from autoparallel.cost import probes
from autoparallel.cost.calibrate import calibrate
from autoparallel.cost.cluster import PRESETS, resolve_cluster
from autoparallel.cost.kernels import matmul_seconds, stream_seconds
from autoparallel.cost.moves import collective_cost
from autoparallel.ir.sharding.route import ALL_GATHER
from compat.distributed import functional as collectives

NUMEL = 1 << 10


def calibrate_with_stopwatch(path):
    """A flat kernel takes 0.1 us and any other 0.1 s. A long gather takes 1 ms, and 1 us more for each byte."""

    def seconds(call, *args, **kwargs):
        with mock.patch.object(collectives, "all_gather", wraps=collectives.all_gather) as gather:
            result = call()
        if gather.called:
            return 1e-3 + (result.numel() == NUMEL) * result.nbytes * 1e-6
        return 1e-7 if result.ndim == 1 else 0.1

    with (
        mock.patch.multiple(probes, _seconds=seconds, _HEADS=1),
        mock.patch.object(torch.cuda, "is_available", lambda: False),
        mock.patch.dict(probes._STREAM_NUMEL, cpu=NUMEL),
        mock.patch.dict(probes._MESSAGE_NUMEL, cpu=NUMEL),
    ):
        return calibrate(path)


def test_the_file_predicts_what_was_measured_and_says_what_was_not(tmp_path):
    path = tmp_path / "here.toml"
    cluster = calibrate_with_stopwatch(path)
    assert cluster == resolve_cluster(path)
    assert stream_seconds(8 * NUMEL, cluster) == pytest.approx(1e-7, rel=1e-3)
    for itemsize in (2, 4):
        assert matmul_seconds(256**2, 256, 0, itemsize, 16, cluster) == pytest.approx(0.1, rel=0.01)
    assert (cluster.host_bandwidth, cluster.host_update_rate) == pytest.approx((4e7 * NUMEL, 1e7 * NUMEL))
    assert cluster.node_bandwidth == PRESETS["cpu"].node_bandwidth
    assert "# Links inside a node are not measured, but those of the cpu preset" in path.read_text()


def calibrate_on_rank(mesh, path):
    try:
        return calibrate_with_stopwatch(path)
    except OSError as error:
        return error


def calibrate_on_two_hosts(mesh, path):
    with mock.patch("platform.node", lambda: f"host{mesh.get_rank() // 2}"):
        return calibrate_with_stopwatch(path)


def test_ranks_measure_their_links_and_agree(ranks, tmp_path):
    path = tmp_path / "here.toml"
    clusters = ranks.run(calibrate_on_rank, (4,), path)
    assert clusters == [resolve_cluster(path)] * 4
    assert collective_cost(ALL_GATHER, (0,), (4,), clusters[0]) == pytest.approx((1e-3, 1e-6), rel=1e-3)
    assert "inside a node are measured by an all-gather over 4 ranks" in path.read_text()


def test_ranks_on_two_hosts_measure_the_network(ranks, tmp_path):
    cluster, *_ = ranks.run(calibrate_on_two_hosts, (4,), tmp_path / "here.toml")
    assert cluster.devices_per_node == 2
    assert cluster.network_bandwidth * probes.NETWORK_EFFICIENCY == pytest.approx(0.5e6, rel=1e-3)


def test_a_file_that_rank_0_cannot_write_is_an_error_on_every_rank(ranks, tmp_path):
    errors = ranks.run(calibrate_on_rank, (4,), tmp_path / "missing" / "here.toml")
    assert [type(error) for error in errors] == [FileNotFoundError] * 4
