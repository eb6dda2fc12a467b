"""What files say about GPUs, which still holds when NVML is absent or a GPU is lost."""

import re
import shutil
from pathlib import Path

from preflight.formats.text import UnreadableError, read_text
from preflight.model.gpu import GpuHost
from preflight.node.job_files import list_names
from preflight.node.node import Node
from preflight.node.pci import read_pci_devices

_DRIVER_GPUS = "/proc/driver/nvidia/gpus"


def read_gpu_host(node: Node) -> GpuHost:
    gpus = [device for device in read_pci_devices(node) if device.is_gpu]
    links = [node.path(f"/sys/bus/pci/devices/{gpu.bus_id}/driver") for gpu in gpus]
    drivers = {link.readlink().name for link in links if link.is_symlink()}
    banner = re.search(r"\b\d{3,}(\.\d+)+", node.read("/proc/driver/nvidia/version") or "")
    return GpuHost(
        pci_gpus=len(gpus),
        module_version=banner[0] if banner else node.read("/sys/module/nvidia/version"),
        other_driver=min(drivers - {"nvidia"}, default=None),
        has_device_files="nvidiactl" in list_names(node.path("/dev")),
    )


def read_driver_gpus(node: Node) -> list[tuple[str, str]]:
    """The bus id and UUID of each GPU that the driver holds, in NVML's order. A UUID may be ''."""
    found = []
    for bus_id in sorted(list_names(node.path(_DRIVER_GPUS))):
        information = node.read(f"{_DRIVER_GPUS}/{bus_id}/information") or ""
        uuid = re.search(r"GPU-[0-9a-f-]{36}", information)
        found.append((bus_id.lower(), uuid[0] if uuid else ""))
    return found


def read_benchmark_targets(node: Node) -> tuple[str, ...]:
    """The architectures of ``all_reduce_perf``, which our build lists in a file beside it."""
    program = shutil.which("all_reduce_perf", path=node.environ.get("PATH"))
    if program is None:
        return ()
    try:
        return tuple(read_text(Path(f"{Path(program).resolve()}.targets")).split())
    except UnreadableError:
        return ()
