"""The devices that an estimate is made for. docs/estimating.md gives each figure's source."""

from __future__ import annotations

import dataclasses
import json
import os
import re
from dataclasses import dataclass

from .. import _engine, _json
from .._devices import wddm
from ..errors import ArgumentError
from ..profiles.profile import MOST_BYTES
from ..settings import format_bytes

FORMAT = "recoup-machine"
VERSION = 1
_MOST_FILE_BYTES = 2**20
_MIB, _GIB = 2**20, 2**30

# The percentage of a data sheet's TFLOPS that training sustains, by the family of the card, after
# published figures of whole steps.
_GEFORCE, _LARGE_ADA, _OTHERS = 75, 45, 60
# Assumptions, not measurements: the shares of the memory's rate and of PCIe's,
_MEMORY_SHARE, _PCIE_SHARE = 0.8, 0.75
# what the driver and CUDA's context take of the device, and the engine's share of the host's RAM.
_OVERHEAD_BYTES = _GIB
PINNED_SHARE = _engine.RAM_SHARES["values"]
# Trained weights leave an eighth of the RAM free, beside what the system and Python take.
_HOME_SHARE, SYSTEM_BYTES = _engine.RAM_SHARES["homes"], 4 * _GIB


@dataclass(frozen=True)
class Machine:
    """Rates are those that are sustained, not peaks."""

    name: str
    is_gpu: bool
    memory_bytes: int
    #: Of that, what is in use before any tensor is made.
    overhead_bytes: int
    half_flops_per_second: float
    fp32_flops_per_second: float
    bytes_per_second: float
    #: Its tier: pinned host memory for a GPU, a disk for a CPU.
    offload_bytes_per_second: float
    offload_capacity_bytes: int


def from_data_sheet(
    name: str,
    mib: int,
    half: float,
    fp32: float,
    bandwidth: float,
    pcie: float,
    host_gib: int,
    percent: float = _OTHERS,
) -> Machine:
    return Machine(
        name=name,
        is_gpu=True,
        memory_bytes=mib * _MIB,
        overhead_bytes=_OVERHEAD_BYTES,
        half_flops_per_second=half * 1e10 * percent,
        fp32_flops_per_second=fp32 * 1e10 * percent,
        bytes_per_second=bandwidth * 1e9 * _MEMORY_SHARE,
        offload_bytes_per_second=pcie * 1e9 * _PCIE_SHARE,
        offload_capacity_bytes=int(host_gib * _GIB * PINNED_SHARE),
    )


# MiB as nvidia-smi shows them; dense TFLOPS in bf16 with fp32 accumulation, and in fp32; GB/s of
# memory, and of PCIe one way; and the GiB of RAM that are assumed to come with one such GPU.
GPUS = {
    "rtx-3090": from_data_sheet("RTX 3090", 24576, 71, 35.6, 936, 32, 64, _GEFORCE),
    "rtx-3060": from_data_sheet("RTX 3060", 12288, 25.5, 12.7, 360, 32, 64, _GEFORCE),
    "rtx-4090": from_data_sheet("RTX 4090", 24564, 165.2, 82.6, 1010, 32, 64, _GEFORCE),
    "rtx-4080": from_data_sheet("RTX 4080", 16376, 97.5, 48.7, 717, 32, 64, _GEFORCE),
    "rtx-4070": from_data_sheet("RTX 4070", 12282, 58.3, 29.2, 504, 32, 64, _GEFORCE),
    "rtx-4060-ti": from_data_sheet("RTX 4060 Ti 16 GB", 16380, 44.1, 22.1, 288, 16, 64, _GEFORCE),
    "rtx-5090": from_data_sheet("RTX 5090", 32607, 209.5, 104.8, 1790, 64, 64, _GEFORCE),
    "rtx-5080": from_data_sheet("RTX 5080", 16303, 112.6, 56.3, 960, 64, 64, _GEFORCE),
    "rtx-5070-ti": from_data_sheet("RTX 5070 Ti", 16303, 87.9, 43.9, 896, 64, 64, _GEFORCE),
    "rtx-5070": from_data_sheet("RTX 5070", 12227, 61.7, 30.9, 672, 64, 64, _GEFORCE),
    "rtx-5060-ti": from_data_sheet("RTX 5060 Ti 16 GB", 16311, 47.4, 23.7, 448, 32, 64, _GEFORCE),
    "a6000": from_data_sheet("RTX A6000", 49140, 154.8, 38.7, 768, 32, 64),
    "rtx-6000-ada": from_data_sheet("RTX 6000 Ada", 49140, 364.2, 91.1, 960, 32, 64, _LARGE_ADA),
    "rtx-pro-6000": from_data_sheet("RTX PRO 6000", 97887, 503.8, 126, 1790, 64, 128),
    "l40s": from_data_sheet("L40S", 46068, 362, 91.6, 864, 32, 64, _LARGE_ADA),
    "a100": from_data_sheet("A100 80 GB", 81920, 312, 19.5, 2040, 32, 128),
    "a100-40gb": from_data_sheet("A100 40 GB", 40960, 312, 19.5, 1560, 32, 128),
    "h100": from_data_sheet("H100", 81559, 989, 67, 3350, 64, 128),
    "h100-pcie": from_data_sheet("H100 PCIe", 81559, 756, 51, 2000, 64, 128),
    "h200": from_data_sheet("H200", 143771, 989, 67, 4800, 64, 128),
    "b200": from_data_sheet("B200", 183359, 2250, 80, 8000, 64, 256),
}
#: Words in nvidia-smi's names that do not tell the GPUs in `GPUS` apart.
_NOISE = re.compile(
    r"^gpu \d+:|\(uuid.*|nvidia|geforce|rtx|sxm\d?|hbm\de?|blackwell|generation|server|workstation"
    r"|edition"
)
_SIZE = re.compile(r"(?<![a-z0-9])([0-9]{1,3}) ?(?:gi?b|g\b)|\b([0-9]{4,6}) ?mib")


def find(gpu: str | os.PathLike[str]) -> Machine:
    """By its name in the table or in nvidia-smi, or from a file that `recoup probe` wrote."""
    if not isinstance(gpu, (str, os.PathLike)):
        raise ArgumentError(f"gpu={gpu!r} must be a name, or the path of a file.")
    if isinstance(gpu, str) and (machine := _by_name(gpu)):
        return machine
    if os.path.exists(os.path.expanduser(gpu)):
        return _load(gpu)
    raise ArgumentError(
        f"gpu={os.fspath(gpu)!r} is neither a known GPU nor a file from `recoup probe`. "
        f"Choose from: {', '.join(GPUS)}, cpu. For another, take a similar one and add its "
        "memory, as in '4080 20GB'."
    )


def _by_name(text: str) -> Machine | None:
    """A size in the name chooses among a GPU's versions, or makes a new one."""
    name, memory_bytes = _split(text)
    versions = [machine for key, machine in GPUS.items() if _split(key)[0] == name]
    if not versions and "pcie" in name:
        return _by_name(text.lower().replace("pcie", ""))
    if not versions or not memory_bytes:
        return next(iter(versions), None)
    for machine in versions:
        # nvidia-smi shows a little less memory than the card is sold with.
        if 0.92 * memory_bytes <= machine.memory_bytes <= 1.01 * memory_bytes:
            return machine
    label = f"{re.sub(r' [0-9]+ GB', '', versions[0].name)} with {format_bytes(memory_bytes)}"
    return dataclasses.replace(versions[0], name=label, memory_bytes=memory_bytes)


def _split(text: str) -> tuple[str, int]:
    """A name without its noise, and the last size in it or 0."""
    text = _NOISE.sub(" ", text.strip().lower().replace("_", " "))
    sizes = [int(gib) * _GIB if gib else int(mib) * _MIB for gib, mib in _SIZE.findall(text)]
    return re.sub(r"[\s,-]", "", _SIZE.sub("", text)), sizes[-1] if sizes else 0


def with_ram(machine: Machine, ram_bytes: int) -> Machine:
    if not machine.is_gpu:
        return dataclasses.replace(machine, memory_bytes=min(ram_bytes, MOST_BYTES))
    capacity_bytes = min(int(ram_bytes * PINNED_SHARE), MOST_BYTES)
    return dataclasses.replace(machine, offload_capacity_bytes=capacity_bytes)


def ram_bytes_of(machine: Machine) -> int:
    """The RAM of a GPU's host."""
    return int(machine.offload_capacity_bytes / PINNED_SHARE)


def home_room_bytes(machine: Machine) -> int:
    """The RAM for trained weights, gradients and state, all of which must be pinned."""
    ram_bytes = ram_bytes_of(machine)
    most_bytes = int(wddm.PINNED_SHARE * ram_bytes) if wddm.is_in_use() else ram_bytes
    return max(min(int(_HOME_SHARE * ram_bytes) - SYSTEM_BYTES, most_bytes), 0)


def to_json(machine: Machine) -> str:
    data = {"format": FORMAT, "version": VERSION, **dataclasses.asdict(machine)}
    return json.dumps(data, indent=2) + "\n"


def _load(path: str | os.PathLike[str]) -> Machine:
    with _json.reading(path, _MOST_FILE_BYTES) as data:
        _json.check_format(data, FORMAT, VERSION, "recoup probe")
        machine = _json.record(Machine, data, "machine")
        for name, amount in dataclasses.asdict(machine).items():
            if name.endswith("_per_second") and not 1e3 <= amount <= 1e18:
                raise ValueError(f"{name} is out of range")
            if name.endswith("_bytes") and amount > MOST_BYTES:
                raise ValueError(f"{name} is out of range")
        return machine
