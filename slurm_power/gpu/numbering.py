"""Finds the GPUs that Slurm means by a job's GPU numbers.

SLURM_JOB_GPUS holds positions in Slurm's own device list, which are neither minors nor NVML indices.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from slurm_power.errors import SlurmPowerError
from slurm_power.gpu.records import Gpu, MigSlice
from slurm_power.slurm.gres import FULL_FROM, GresGpu, GresGpus
from slurm_power.text import quoted

Release = tuple[int, ...]
_NAMES_SLICES_AS_NVML_FROM = (23, 2, 6)
_PUTS_SLICES_LAST_FROM = (23, 2, 7)


class _Device(NamedTuple):
    """A GPU or a slice, as slurmd sees it."""

    gpu: Gpu
    files: tuple[int, ...]  # the GPU's minor, and then the numbers of a slice's files
    name: str = ""  # empty if unknown
    link: float = math.inf  # its own position in its NVLink table, if it has one


class NumberingError(SlurmPowerError):
    """We cannot tell which GPU is meant, and capping the wrong one would slow somebody else's job."""


def job_uuids(
    positions: str, visible: str, gpus: Sequence[Gpu], gres: Callable[[], GresGpus], release: Callable[[], Release]
) -> list[str]:
    """The whole GPUs behind SLURM_JOB_GPUS and CUDA_VISIBLE_DEVICES; for a MIG slice, its parent."""
    names = [name.strip() for name in visible.split(",") if name.strip()]
    if not names or not all(name.startswith(("GPU-", "MIG-")) for name in names):
        names = [name.strip() for name in (positions or visible).split(",") if name.strip()]
    in_order = _in_slurms_order(gres(), gpus, release) if any(name.isdigit() for name in names) else []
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


def _in_slurms_order(gres: GresGpus, gpus: Sequence[Gpu], release: Callable[[], Release]) -> Sequence[Gpu | None]:
    by_minor = {gpu.minor: gpu for gpu in gpus}
    listed = [by_minor.get(_minor(device.files)) for device in gres.devices if device.files]
    if gres.autodetect == "full":
        gres = GresGpus("nvml" if release() >= FULL_FROM else None, gres.devices)
    if not gres.autodetect:
        if not listed:
            raise NumberingError("gres.conf has no File= or AutoDetect for this node's GPUs; add one")
        return listed
    if gres.autodetect not in ("nvml", "nvidia"):
        raise NumberingError(f"the GPU order under AutoDetect={gres.autodetect} is unknown; use nvml or nvidia")
    is_all_listed = 0 < len(listed) == len(gres.devices)
    if None in listed or (not is_all_listed and any(gpu.minor is None for gpu in gpus)):
        raise _ambiguous("an unreadable GPU makes")
    gpus = [gpu for gpu in gpus if gpu.minor is not None]
    split = [gpu for gpu in gpus if gpu.mig_uuids and gres.autodetect == "nvml"]
    found = [_Device(gpu, (gpu.minor or 0,), _as_gres_type(gpu.model), gpu.index) for gpu in gpus if gpu not in split]
    takes_all = not listed and len(gres.devices) in (0, len(found) + sum(len(gpu.mig_uuids) for gpu in split))
    has_unknown_slices = not all(gpu.mig_slices for gpu in split)
    if has_unknown_slices and not takes_all:
        raise _ambiguous("MIG slices that NVML does not describe make")
    if split:
        found += _slices(split, release())
    found.sort(key=lambda device: device.files)
    taken = found if takes_all and (has_unknown_slices or not gres.devices) else _matched(gres.devices, found)
    if gres.autodetect == "nvidia":
        return [device.gpu for device in sorted(taken, key=lambda device: device.files)]
    return [device.gpu for device in sorted(taken, key=lambda device: (device.link, device.files))]


def _ambiguous(cause: str) -> NumberingError:
    return NumberingError(
        f"with AutoDetect, {cause} Slurm's numbers ambiguous; "
        "repair the GPU, or list the node's devices in gres.conf under AutoDetect=off"
    )


def _as_gres_type(name: str | None) -> str:
    return (name or "").lower().replace(" ", "_")


def _slices(gpus: Sequence[Gpu], release: Release) -> Iterator[_Device]:
    for gpu in gpus:
        for position in range(len(gpu.mig_uuids)):
            link = position if release < _PUTS_SLICES_LAST_FROM else math.inf
            device = _Device(gpu, (gpu.minor or 0, position), link=link)
            if gpu.mig_slices:
                mig_slice = gpu.mig_slices[position]
                name = gpu.model and f"{_as_gres_type(gpu.model).partition('-')[0]}_{_profile(mig_slice, release)}"
                device = _Device(gpu, (gpu.minor or 0, *mig_slice.caps), name or "", link)
            yield device


def _profile(mig_slice: MigSlice, release: Release) -> str:
    if release < _NAMES_SLICES_AS_NVML_FROM:
        return f"{mig_slice.gpu_slices}g.{(mig_slice.memory_mb + 512) // 1024}gb"
    if profile := _as_gres_type(mig_slice.name).partition("mig_")[2]:
        return profile
    compute = f"{mig_slice.compute_slices}c." if mig_slice.compute_slices != mig_slice.gpu_slices else ""
    return f"{compute}{mig_slice.gpu_slices}g.{math.ceil(mig_slice.memory_mb / 1024)}gb"


def _numbers(files: Sequence[str]) -> tuple[int, ...]:
    return _minor(files), *(int(match[1]) for file in files if (match := re.search(r"nvidia-cap([0-9]+)$", file)))


def _matched(configured: Sequence[GresGpu], found: Sequence[_Device]) -> list[_Device]:
    """The devices that Slurm pairs with a configured one. One that it takes on File= alone has no NVLink table."""
    by_files, kinds = {device.files: device for device in found}, _kinds(configured, found)
    by_minor = {device.gpu.minor: device.gpu for device in found}
    taken = []
    for files, kind in sorted((_numbers(entry.files), entry.kind) for entry in configured if entry.files):
        device = by_files.get(files)
        # With no model to go by, the config is taken to be right.
        if device and (not kind or not device.name or kinds[device] == kind):
            taken.append(device)
        else:
            taken.append(_Device(by_minor[files[0]], files))
    unlisted = [entry.kind for entry in configured if not entry.files]
    if any(unlisted) and not all(device.name for device in found):
        if len(configured) < len(found):
            raise NumberingError("Gres= picks GPUs by a model that NVML does not tell; name them with File=")
        return list(found)
    for kind in unlisted:
        if free := next((device for device in found if device not in taken and kind in ("", kinds[device])), None):
            taken.append(free)
    return taken


def _kinds(configured: Sequence[GresGpu], found: Sequence[_Device]) -> dict[_Device, str]:
    """Each device takes the longest configured type that is part of its name, while any of that type is left."""

    def longest_first(name: str) -> tuple[int, str]:
        return -len(name), name

    left = sorted((entry.kind for entry in configured if entry.kind), key=longest_first)
    kinds = {device: device.name for device in found}
    for device in sorted(found, key=lambda device: longest_first(device.name)):
        if kind := next((kind for kind in left if kind in device.name), None):
            left.remove(kind)
            kinds[device] = kind
    return kinds
