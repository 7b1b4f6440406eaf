"""Which GPUs a prolog means.

SLURM_JOB_GPUS holds positions in Slurm's own device list, which are neither minors nor NVML indices.
"""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from slurm_power.errors import SlurmPowerError
from slurm_power.gpu.records import Gpu
from slurm_power.slurm.gres import GresGpu, GresGpus
from slurm_power.text import quoted


class NumberingError(SlurmPowerError):
    """We cannot tell which GPU is meant, and capping the wrong one would slow somebody else's job."""


def job_uuids(positions: str, visible: str, gpus: Sequence[Gpu], gres: Callable[[], GresGpus]) -> list[str]:
    """The whole GPUs behind SLURM_JOB_GPUS and CUDA_VISIBLE_DEVICES; for a MIG slice, its parent."""
    names = [name.strip() for name in visible.split(",") if name.strip()]
    if not names or not all(name.startswith(("GPU-", "MIG-")) for name in names):
        names = [name.strip() for name in (positions or visible).split(",") if name.strip()]
    in_order = _in_slurms_order(gres(), gpus) if any(name.isdigit() for name in names) else []
    found = []
    for name in names:
        if name.isascii() and name.isdigit():
            gpu = in_order[int(name)] if int(name) < len(in_order) else None
        else:
            gpu = _by_uuid(name, gpus)
        if not gpu or not gpu.uuid:
            raise NumberingError(
                f"Slurm's GPU {quoted(name)} is none of the {len(gpus)} that NVML reports; "
                "compare gres.conf with nvidia-smi"
            )
        found.append(gpu.uuid)
    return list(dict.fromkeys(found))


def _by_uuid(name: str, gpus: Sequence[Gpu]) -> Gpu | None:
    # Drivers before 470 name a slice MIG-GPU-<parent>/<instance>/<compute instance>.
    parent = name.removeprefix("MIG-").split("/")[0]
    return next((gpu for gpu in gpus if gpu.uuid == parent or name in gpu.mig_uuids), None)


def _minor(files: Sequence[str]) -> int:
    for file in files:
        for path in (Path(file), Path(file).resolve()):
            if match := re.fullmatch(r"nvidia([0-9]+)", path.name):
                return int(match[1])
    raise NumberingError(f"gres.conf lists {quoted(files[0])}, which is no /dev/nvidiaN; correct its File=")


def _in_slurms_order(gres: GresGpus, gpus: Sequence[Gpu]) -> Sequence[Gpu | None]:
    by_minor = {gpu.minor: gpu for gpu in gpus}
    listed = [by_minor.get(_minor(device.files)) for device in gres.devices if device.files]
    if not gres.autodetect:
        if not listed:
            raise NumberingError("gres.conf has no File= or AutoDetect for this node's GPUs; add one")
        return listed
    if gres.autodetect not in ("nvml", "nvidia"):
        raise NumberingError(f"the GPU order under AutoDetect={gres.autodetect} is unknown; use nvml or nvidia")
    if gres.autodetect == "nvml" and not listed and any(gpu.mig_uuids for gpu in gpus):
        parents = _parents_of_devices(gpus)
        if len(gres.devices) in (0, len(parents)) and all(gpu.minor is not None for gpu in gpus):
            return parents
    is_all_listed = 0 < len(listed) == len(gres.devices)
    if None in listed or any(gpu.mig_uuids or gpu.minor is None for gpu in gpus if gpu in listed or not is_all_listed):
        raise NumberingError(
            "with AutoDetect, an unreadable GPU, or slices and only some devices, make Slurm's numbers ambiguous; "
            "repair the GPU, or list the node's devices in gres.conf under AutoDetect=off"
        )
    found = sorted((gpu for gpu in gpus if gpu.minor is not None), key=_by_minor)
    detected, only_listed = _matched(gres.devices, found) if gres.devices else (found, [])
    if gres.autodetect == "nvidia":
        return sorted([*detected, *only_listed], key=_by_minor)
    # Slurm orders them by their NVLink tables, which follow NVML's indices. One that it only read of has no table.
    return [*sorted(detected, key=lambda gpu: gpu.index), *only_listed]


def _parents_of_devices(gpus: Sequence[Gpu]) -> list[Gpu]:
    """For each device. A slice's NVLink table gives its place in its GPU as its index, and ties go by file."""
    devices = [(place, gpu) for gpu in gpus for place in range(len(gpu.mig_uuids)) or [gpu.index]]
    return [gpu for _, gpu in sorted(devices, key=lambda device: (device[0], _by_minor(device[1])))]


def _by_minor(gpu: Gpu) -> int:
    return gpu.minor or 0


def _matched(devices: Sequence[GresGpu], gpus: Sequence[Gpu]) -> tuple[list[Gpu], list[Gpu]]:
    """The GPUs that Slurm pairs with a configured one, and those that it takes on the word of File= alone."""
    by_minor, kinds = {gpu.minor: gpu for gpu in gpus}, _kinds(devices, gpus)
    detected, only_listed = [], []
    for minor, kind in sorted((_minor(device.files), device.kind) for device in devices if device.files):
        gpu = by_minor[minor]
        # With no model to go by, the config is taken to be right.
        if not kind or not gpu.model or kinds[gpu] == kind:
            detected.append(gpu)
        else:
            only_listed.append(gpu)
    unlisted = [device.kind for device in devices if not device.files]
    if any(unlisted) and not all(gpu.model for gpu in gpus):
        if len(devices) < len(gpus):
            raise NumberingError("Gres= picks GPUs by a model that NVML does not tell; name them with File=")
        return list(gpus), []
    for kind in unlisted:
        detected += [gpu for gpu in gpus if gpu not in detected and kind in ("", kinds[gpu])][:1]
    return detected, only_listed


def _kinds(devices: Sequence[GresGpu], gpus: Sequence[Gpu]) -> dict[Gpu, str]:
    """Each GPU takes the longest configured type that is part of its model's name, while any of that type is left."""

    def longest_first(name: str) -> tuple[int, str]:
        return -len(name), name

    left = sorted((device.kind for device in devices if device.kind), key=longest_first)
    kinds = {gpu: (gpu.model or "").lower().replace(" ", "_") for gpu in gpus}
    for gpu, model in sorted(kinds.items(), key=lambda item: longest_first(item[1])):
        if kind := next((kind for kind in left if kind in model), None):
            left.remove(kind)
            kinds[gpu] = kind
    return kinds
