"""Every NVML call that we make. It runs as a child process, since a call to a failed GPU may never return.

It reads one JSON request a line and writes one JSON reply a line. Milliwatts and millijoules end here.
A second thread takes the slow queries on a socket of its own, so that no cap waits for them.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from types import ModuleType

# pynvml imports ctypes.util and never uses it. With subprocess, shutil and tempfile, that is 1 MB of the agent's 60.
with contextlib.ExitStack() as _undo:
    if "ctypes.util" not in sys.modules:
        sys.modules["ctypes.util"] = ModuleType("ctypes.util")
        vars(sys.modules["ctypes.util"])["find_library"] = lambda _name: None
        _undo.callback(sys.modules.pop, "ctypes.util")
    import pynvml

TYPE_CHECKING = False  # `typing` would take another 0.5 MB.
if TYPE_CHECKING:
    from typing import Any, TypeVar

    T = TypeVar("T")
    Json = dict[str, Any]

_RECOVERY_ACTION_FIELD = 230  # driver 570 and later
_RECOVER_BY_RESET = 1
_LIBRARY = "libnvidia-ml.so.1"
_MIG_MINORS = "/proc/driver/nvidia-caps/mig-minors"
_PR_SET_PDEATHSIG = 1
# After these, the library must be initialized again: the driver was reloaded or is gone.
_SESSION_OVER = {pynvml.NVML_ERROR_UNINITIALIZED, pynvml.NVML_ERROR_DRIVER_NOT_LOADED}
_FAILURE_KINDS = {
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "mismatch",
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "no-driver",
}

_CACHE_S = 5.0
_LIMIT_SETTLES_S = 0.5  # for the enforced limit to follow the requested one


class _SlowChanging:
    """A GPU's cached properties. Asking for them at every reading would make each prolog wait twice as long."""

    def __init__(self, handle: Any, fields: Json, gpu_count: int, renew_s: float) -> None:
        self.handle, self.fields, self.gpu_count, self.renew_s = handle, fields, gpu_count, renew_s


_facts: dict[int, _SlowChanging] = {}  # by index
_identities: dict[str, Json] = {}  # by UUID
_slices: dict[tuple[str, ...], list[Json]] = {}  # by the UUIDs of all of a GPU's


def _optional(call: Callable[..., T], *arguments: Any) -> T | None:
    """A figure that this GPU or driver cannot give is unknown, which is neither zero nor a fault."""
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_GPU_IS_LOST or error.value in _SESSION_OVER:
            raise
        return None


def _from_milli(call: Callable[[Any], int], handle: Any) -> float | None:
    value = _optional(call, handle)
    return None if value is None else value / 1000


def _whole_watts(call: Callable[[Any], int], handle: Any) -> int | None:
    watts = _from_milli(call, handle)
    return None if watts is None else round(watts)


def _is_split(handle: Any) -> bool:
    mode = _optional(pynvml.nvmlDeviceGetMigMode, handle)
    return bool(mode and mode[0] == pynvml.NVML_DEVICE_MIG_ENABLE)


def _mig(handle: Any) -> Json:
    if not _is_split(handle):
        return {}
    count = _optional(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0
    found = (_optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, i) for i in range(count))
    devices = [device for device in found if device is not None]
    uuids = tuple(map(pynvml.nvmlDeviceGetUUID, devices))
    if not _slices.get(uuids):
        with contextlib.suppress(OSError, KeyError, ValueError):
            _slices[uuids] = _optional(lambda: [_describe_slice(handle, device) for device in devices]) or []
    return {"mig_uuids": uuids, "mig_slices": _slices.get(uuids, [])}


def _describe_slice(handle: Any, device: Any) -> Json:
    with open(_MIG_MINORS) as file:
        caps = dict(line.split() for line in file)
    sizes = pynvml.nvmlDeviceGetAttributes(device)
    instance = f"gpu{pynvml.nvmlDeviceGetMinorNumber(handle)}/gi{pynvml.nvmlDeviceGetGpuInstanceId(device)}"
    compute = f"{instance}/ci{pynvml.nvmlDeviceGetComputeInstanceId(device)}"
    return {
        "name": pynvml.nvmlDeviceGetName(device),
        "gpu_slices": sizes.gpuInstanceSliceCount,
        "compute_slices": sizes.computeInstanceSliceCount,
        "memory_mb": sizes.memorySizeMB,
        "caps": [int(caps[f"{path}/access"]) for path in (instance, compute)],
    }


def _recovery_action(handle: Any, has_draw: bool) -> int:
    """A driver without that field shows a needed reset only by refusing other queries."""
    try:
        (field,) = pynvml.nvmlDeviceGetFieldValues(handle, [_RECOVERY_ACTION_FIELD])
        if (status := field.nvmlReturn) == pynvml.NVML_SUCCESS:
            return int(field.value.uiVal)
        if status != pynvml.NVML_ERROR_RESET_REQUIRED and not has_draw:
            pynvml.nvmlDeviceGetPowerUsage(handle)
    except pynvml.NVMLError as error:
        status = error.value
    return _RECOVER_BY_RESET if status == pynvml.NVML_ERROR_RESET_REQUIRED else 0


def _range(handle: Any) -> Json:
    """The allowed limits, rounded inwards, since NVML refuses a limit outside the range instead of clamping it."""
    range_mw = _optional(pynvml.nvmlDeviceGetPowerManagementLimitConstraints, handle)
    return {"min_w": -(-range_mw[0] // 1000), "max_w": range_mw[1] // 1000} if range_mw else {}


def _limit_w(handle: Any, facts: Json) -> int | None:
    """The requested limit, kept inside the range, since it is written back when a job ends."""
    limit_w = _whole_watts(pynvml.nvmlDeviceGetPowerManagementLimit, handle)
    return max(facts["min_w"], min(facts["max_w"], limit_w)) if limit_w and "min_w" in facts else limit_w


def _external_w(handle: Any, known_w: int | None) -> int | None:
    """A limit set from outside, as by a BMC. It shows only below the requested one, so it is remembered."""
    requested_w = _whole_watts(pynvml.nvmlDeviceGetPowerManagementLimit, handle)
    enforced_w = _whole_watts(pynvml.nvmlDeviceGetEnforcedPowerLimit, handle)
    if not (requested_w and enforced_w):
        return None
    if enforced_w < requested_w - 1:
        return enforced_w
    return known_w if known_w and requested_w <= known_w + 1 else None


def _fabric(handle: Any) -> str | None:
    if _is_split(handle):  # MIG mode takes a GPU out of the fabric, even while it has no slice.
        return None
    info = pynvml.c_nvmlGpuFabricInfoV_t()
    if _optional(pynvml.nvmlDeviceGetGpuFabricInfoV, handle, ctypes.byref(info)) is None:
        info = pynvml.c_nvmlGpuFabricInfo_t()  # before driver 550
        _optional(pynvml.nvmlDeviceGetGpuFabricInfo, handle, ctypes.byref(info))
    if info.state in (pynvml.NVML_GPU_FABRIC_STATE_NOT_STARTED, pynvml.NVML_GPU_FABRIC_STATE_IN_PROGRESS):
        return "pending"
    # The driver gives the second for a GPU that works without its links, which the count of links shows.
    if info.state != pynvml.NVML_GPU_FABRIC_STATE_COMPLETED or info.status == pynvml.NVML_ERROR_NOT_SUPPORTED:
        return None
    return "ready" if info.status == pynvml.NVML_SUCCESS else "failed"


def _identity(handle: Any) -> Json:
    """It cannot change until the driver is reloaded, so it is asked for again only while a part is unknown."""
    uuid = pynvml.nvmlDeviceGetUUID(handle)
    if uuid not in _identities or None in _identities[uuid].values():
        pci = _optional(pynvml.nvmlDeviceGetPciInfo, handle)
        _identities[uuid] = {
            "uuid": uuid,
            "minor": _optional(pynvml.nvmlDeviceGetMinorNumber, handle),
            "pci": f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}" if pci else None,
            "serial": _optional(pynvml.nvmlDeviceGetSerial, handle),
            "model": _optional(pynvml.nvmlDeviceGetName, handle),
        }
    return _identities[uuid]


def _clock_reasons(handle: Any) -> int | None:
    reasons: int | None = _optional(pynvml.nvmlDeviceGetCurrentClocksEventReasons, handle)
    # Older drivers have it under another name.
    return _optional(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle) if reasons is None else reasons


def _clocks(handle: Any) -> Json | None:
    """None unless they tell whether the GPU is at work."""
    rates, reasons = _optional(pynvml.nvmlDeviceGetUtilizationRates, handle), _clock_reasons(handle)
    if rates is None and reasons is None:
        return None
    return {
        "mhz": _optional(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_SM),
        "top_mhz": _optional(pynvml.nvmlDeviceGetMaxClockInfo, handle, pynvml.NVML_CLOCK_SM),
        "reasons": reasons,
        "utilization": None if rates is None else rates.gpu,
    }


def _facts_of(index: int, count: int) -> _SlowChanging:
    known = _facts.get(index)
    if known and time.monotonic() < known.renew_s:
        return known
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    persistence = _optional(pynvml.nvmlDeviceGetPersistenceMode, handle)
    fields = {
        **_identity(handle),
        **_range(handle),
        "is_persistent": None if persistence is None else bool(persistence),
        "external_w": _external_w(handle, known.fields["external_w"] if known else None),
        "fabric": _fabric(handle),
    }
    is_settled = fields["fabric"] in ("ready", None) and "min_w" in fields
    _facts[index] = _SlowChanging(handle, fields, count, time.monotonic() + _CACHE_S if is_settled else 0)
    return _facts[index]


def _read_gpu(index: int, count: int, with_clocks: bool) -> Json:
    try:
        known = _facts_of(index, count)
        handle, facts = known.handle, known.fields
        draw_w = _from_milli(pynvml.nvmlDeviceGetPowerUsage, handle)
        return {
            "index": index,
            **facts,
            **_mig(handle),
            "limit_w": _limit_w(handle, facts),
            "draw_w": draw_w,
            "energy_j": _from_milli(pynvml.nvmlDeviceGetTotalEnergyConsumption, handle),
            "clocks": _clocks(handle) if with_clocks else None,
            "recovery_action": _recovery_action(handle, draw_w is not None),
        }
    except pynvml.NVMLError as error:
        if error.value in _SESSION_OVER:
            raise
        _facts.pop(index, None)
        return {
            "index": index,
            "error": str(error),
            "is_lost": error.value == pynvml.NVML_ERROR_GPU_IS_LOST,
            "is_forbidden": error.value == pynvml.NVML_ERROR_NO_PERMISSION,
            "recovery_action": _RECOVER_BY_RESET if error.value == pynvml.NVML_ERROR_RESET_REQUIRED else 0,
        }


def _read_gpus(with_clocks: bool) -> list[Json]:
    count = pynvml.nvmlDeviceGetCount()
    if any(facts.gpu_count != count for facts in _facts.values()):  # Their indices may have moved.
        _facts.clear()
    return [_read_gpu(index, count, with_clocks) for index in range(count)]


def _handle_of(uuid: str) -> Any:
    """NVML's own look-up fails for every GPU of a node once any of them is lost, so it only says why there is none."""
    for facts in _facts.values():
        if facts.fields["uuid"] == uuid:
            facts.renew_s = max(facts.renew_s, time.monotonic() + _LIMIT_SETTLES_S)
            return facts.handle
    for index in range(pynvml.nvmlDeviceGetCount()):
        with contextlib.suppress(pynvml.NVMLError):
            if pynvml.nvmlDeviceGetUUID(handle := pynvml.nvmlDeviceGetHandleByIndex(index)) == uuid:
                return handle
    return pynvml.nvmlDeviceGetHandleByUUID(uuid)


def _set_limit(uuid: str, limit_w: int, until_s: float) -> Json:
    try:
        handle = _handle_of(uuid)
        if time.monotonic() > until_s:  # After a stall, the lease behind it may be long over.
            return {"error": "NVML was too slow"}
        pynvml.nvmlDeviceSetPowerManagementLimit(handle, limit_w * 1000)
        return {"limit_w": round(pynvml.nvmlDeviceGetPowerManagementLimit(handle) / 1000)}
    except pynvml.NVMLError as error:
        return {"error": str(error)}


def _time_calls() -> list[Json]:
    """Time each query that a reading and an examination make, so that no list of our calls can go stale."""
    times_ms: dict[str, list[float]] = {}
    errors: dict[str, list[str]] = {}

    def timed(name: str, call: Callable[..., Any], *arguments: Any) -> Any:
        began_s = time.perf_counter()
        try:
            return call(*arguments)
        except pynvml.NVMLError as error:
            errors.setdefault(name, []).append(str(error))
            raise
        finally:
            times_ms.setdefault(name, []).append(round((time.perf_counter() - began_s) * 1000, 3))

    calls = {name: call for name, call in vars(pynvml).items() if name.startswith(("nvmlDeviceGet", "nvmlSystemGet"))}
    vars(pynvml).update({name: partial(timed, name, call) for name, call in calls.items()})
    try:
        for _ in range(5):
            _facts.clear()
            _identities.clear()
            _read_gpus(with_clocks=True)
            _examine_gpus()
    finally:
        vars(pynvml).update(calls)
    # Only a call that never worked has failed: some lists end with an error, as that of a GPU's links does.
    failed = {name: texts[0] for name, texts in errors.items() if len(texts) == len(times_ms[name])}
    return [
        {"name": name, "median_ms": sorted(ms)[len(ms) // 2], "max_ms": max(ms), "error": failed.get(name)}
        for name, ms in times_ms.items()
    ]


def _answer(request: Json) -> Json:
    if "time_calls" in request:
        return {"calls": _time_calls()}
    if "limits_w" not in request:
        return {"gpus": _read_gpus(request["with_clocks"])}
    return {"written": {uuid: _set_limit(uuid, w, request["until_s"]) for uuid, w in request["limits_w"].items()}}


def _nvlinks(handle: Any) -> int | None:
    count = 0
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        try:
            if pynvml.nvmlDeviceGetNvLinkState(handle, link):
                count += 1
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_INVALID_ARGUMENT:  # past this GPU's last link
                break
            if error.value != pynvml.NVML_ERROR_NOT_SUPPORTED:
                return None
    return count


def _is_sram_failing(handle: Any) -> bool:
    status = pynvml.c_nvmlEccSramErrorStatus_v1_t()
    pynvml.nvmlDeviceGetSramEccErrorStatus(handle, ctypes.byref(status))
    return bool(status.bThresholdExceeded)


def _bad_memory(handle: Any) -> Json:
    """Ampere and later remap rows; older GPUs retire pages."""
    if rows := _optional(pynvml.nvmlDeviceGetRemappedRows, handle):
        corrected, uncorrected, pending, failed = rows
        count = corrected + uncorrected
        return {"remapped_rows": count, "is_remap_pending": pending > 0, "has_remap_failed": failed > 0}
    if (pending := _optional(pynvml.nvmlDeviceGetRetiredPagesPendingStatus, handle)) is None:
        return {}
    causes = range(pynvml.NVML_PAGE_RETIREMENT_CAUSE_COUNT)
    pages = sum(len(_optional(pynvml.nvmlDeviceGetRetiredPages, handle, cause) or ()) for cause in causes)
    return {"retired_pages": pages, "is_remap_pending": pending > 0}


def _examine_gpu(index: int) -> Json:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)

    def errors(kind: int) -> int | None:
        return _optional(pynvml.nvmlDeviceGetTotalEccErrors, handle, kind, pynvml.NVML_VOLATILE_ECC)

    return {
        "uuid": pynvml.nvmlDeviceGetUUID(handle),
        "model": _optional(pynvml.nvmlDeviceGetName, handle),
        "vbios": _optional(pynvml.nvmlDeviceGetVbiosVersion, handle),
        "is_split": _is_split(handle),
        "uncorrected": errors(pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED),
        "corrected": errors(pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED),
        "is_sram_failing": _optional(_is_sram_failing, handle),
        **_bad_memory(handle),
        "nvlinks": _nvlinks(handle),
        "pcie_width": _optional(pynvml.nvmlDeviceGetCurrPcieLinkWidth, handle),
        "clock_reasons": _clock_reasons(handle),
        "temperature_c": _optional(pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU),
    }


def _examine_gpus() -> Json:
    gpus, version = [], None
    with contextlib.suppress(pynvml.NVMLError):  # The other thread's next reading tells what is wrong.
        version = _optional(pynvml.nvmlSystemGetDriverVersion)
        for index in range(pynvml.nvmlDeviceGetCount()):
            with contextlib.suppress(pynvml.NVMLError):
                gpus.append(_examine_gpu(index))
    return {"gpus": gpus, "driver_version": version}


def _file_identity(path: str) -> str:
    try:
        status = os.stat(path)
    except OSError:
        return "gone"
    return f"{status.st_ino} {status.st_mtime_ns}"


def _serve_health_queries(descriptor: int, library: str, loaded: str) -> None:
    with contextlib.suppress(OSError), open(descriptor, "wb") as replies:
        while os.read(descriptor, 1):
            identity = _file_identity(library)
            reply = {**_examine_gpus(), "new_library": "" if identity == loaded else identity}
            replies.write(json.dumps(reply).encode() + b"\n")
            replies.flush()


def main(health_descriptor: str, library: str | None = None) -> None:
    # Ctrl-C is the parent's to handle, and a hung call must not outlive the parent.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # A killed parent's pipe can close before that signal comes.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # The CUDA toolkit's stub of the library prints a warning, which must not pass for a reply.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    try:
        if library:
            ctypes.CDLL(library)  # pynvml asks for the library by its soname, and then finds this one.
        pynvml.nvmlInit()
        with open("/proc/self/maps", errors="surrogateescape") as maps:
            loaded = next((line[line.index("/") :] for line in maps if "/libnvidia-ml.so" in line), "")
        path = os.path.join(os.path.dirname(loaded), _LIBRARY)
        serve = partial(_serve_health_queries, int(health_descriptor), path, _file_identity(path))
        threading.Thread(target=serve, daemon=True).start()
        for line in sys.stdin:
            print(json.dumps(_answer(json.loads(line))), file=replies, flush=True)
    except (pynvml.NVMLError, OSError) as error:
        kind = _FAILURE_KINDS.get(getattr(error, "value", None), "other")
        print(json.dumps({"error": str(error), "failure": kind}), file=replies, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
