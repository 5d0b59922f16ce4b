"""Read the rates of this machine's links from the GPU driver and the OS. Rates are bytes per second, one way."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

import pynvml

PCIE_LANE = 0.985e9  # one lane of generation 3; each later generation doubles it
_SYS = Path("/sys/class")


def gpu_link_rate(uuid: str, nvlink_rate: float) -> float | None:
    """Return the rate from one GPU to the others, given the rate of one NVLink, or None if the driver cannot say."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    try:
        gpu = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        if _reaches_all_by_nvlink(gpu, uuid) and (links := _active_links(gpu)):
            return links * nvlink_rate
        generation, lanes = pynvml.nvmlDeviceGetMaxPcieLinkGeneration(gpu), pynvml.nvmlDeviceGetMaxPcieLinkWidth(gpu)
        return float(lanes * PCIE_LANE * 2 ** (generation - 3)) or None
    except pynvml.NVMLError:
        return None
    finally:
        pynvml.nvmlShutdown()


def _reaches_all_by_nvlink(gpu: Any, uuid: str) -> bool:
    """Return whether the GPU has NVLink to every other. A ring over GPUs bridged in pairs still crosses PCIe."""
    gpus = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    return all(
        pynvml.nvmlDeviceGetP2PStatus(gpu, other, pynvml.NVML_P2P_CAPS_INDEX_NVLINK) == pynvml.NVML_P2P_STATUS_OK
        for other in gpus
        if pynvml.nvmlDeviceGetUUID(other) != uuid
    )


def _active_links(gpu: Any) -> int:
    count = 0
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        with contextlib.suppress(pynvml.NVMLError):  # the GPU has fewer links
            count += bool(pynvml.nvmlDeviceGetNvLinkState(gpu, link))
    return count


def network_rate() -> float | None:
    """Return the whole machine's network rate, or None if it is unknown.

    That is the rate of its fastest active RDMA ports together, or else of its fastest Ethernet card.
    """
    ports = [port for port in _SYS.glob("infiniband/*/ports/*") if "ACTIVE" in _text(port / "state")]
    if gigabits := [float(_text(port / "rate").partition(" ")[0] or 0) for port in ports]:
        return max(gigabits) * gigabits.count(max(gigabits)) * 1e9 / 8 or None
    megabits = [int(_text(device.parent / "speed") or 0) for device in _SYS.glob("net/*/device")]
    return max([0, *megabits]) * 1e6 / 8 or None


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:  # such as on reading the speed of a link that is down
        return ""
