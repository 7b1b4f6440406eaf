"""Packs and unpacks a `PowerMinute`, which has 33 bits of draw for each rating and its compressed limits. No I/O."""

import contextlib
import math
import zlib
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slurm_power.history.records import PowerMinute

# In this unit, a 16-bit float holds 1 W to 1 GW to within 0.05%.
_UNIT_W = 2**14
_FLOAT16 = np.dtype("<f2")
_MAX_NAMES_BYTES = 2**25
_LIMITS_VERSION = b"\x01"


class MinuteDraws(NamedTuple):
    """By rating, with NaN where nothing is known."""

    p70_w: NDArray[Any]
    peak_w: NDArray[Any]
    is_estimate: NDArray[Any]


class MinuteLimits(NamedTuple):
    """By rating, each at its lowest in the minute."""

    budget_w: NDArray[Any]
    cap_w: NDArray[Any]  # the mean limit of the GPUs that have jobs; NaN with none


def _as_float16(*rows_w: NDArray[Any]) -> bytes:
    return bytes(np.minimum(np.array(rows_w) / _UNIT_W, float(np.finfo(_FLOAT16).max)).astype(_FLOAT16).tobytes())


def pack_names(names: Sequence[str]) -> bytes:
    return zlib.compress("\n".join(names).encode())


def _decompress(data: bytes, max_bytes: int) -> bytes:
    """Like every unpacking here, it raises ValueError if the data is damaged."""
    try:
        return zlib.decompressobj().decompress(data, max_bytes)
    except zlib.error as error:
        raise ValueError(str(error)) from None


def unpack_names(data: bytes) -> list[str]:
    return _decompress(data, _MAX_NAMES_BYTES).decode().split("\n")


def pack_draws(figures: MinuteDraws) -> bytes:
    return b"".join([_as_float16(figures.p70_w, figures.peak_w), np.packbits(figures.is_estimate).tobytes()])


def unpack_draws(data: bytes, count: int) -> MinuteDraws:
    if len(data) != 4 * count + (count + 7) // 8:
        raise ValueError(f"{len(data)} bytes for {count} ratings")
    watts = np.frombuffer(data, _FLOAT16, 2 * count).astype(np.float32) * _UNIT_W
    flags = np.unpackbits(np.frombuffer(data, np.uint8, offset=4 * count), count=count)
    return MinuteDraws(watts[:count], watts[count:], flags > 0)


def pack_limits(limits: MinuteLimits) -> bytes:
    """Devices share a few budgets and caps, so these shrink well."""
    return _LIMITS_VERSION + zlib.compress(_as_float16(*limits))


def _unpack_limits(data: bytes, count: int, position: int) -> tuple[int | None, int | None]:
    """One rating's budget and cap. Unknown if there are none, or they are damaged or from a newer release."""
    with contextlib.suppress(ValueError):
        if data[:1] == _LIMITS_VERSION:
            rows = np.frombuffer(_decompress(data[1:], 4 * count + 1), _FLOAT16).reshape(2, count)
            return whole_w(float(rows[0, position]) * _UNIT_W), whole_w(float(rows[1, position]) * _UNIT_W)
    return None, None


class SeriesPoint(NamedTuple):
    """One device in one minute. None is unknown."""

    time: float  # since the epoch
    draw_w: int | None
    peak_w: int | None
    budget_w: int | None
    cap_w: int | None


def whole_w(watts: float) -> int | None:
    return round(float(watts)) if math.isfinite(watts) else None


def device_series(minutes: Iterable[PowerMinute], device: str) -> list[SeriesPoint]:
    """One device's points. A minute that is damaged, or from before the device was in the tree, leaves a gap."""

    @cache
    def locate(packed: bytes) -> tuple[list[int], int]:
        """The indices of its total watts, one for each feed that may be lost, and the number of all ratings."""
        names = unpack_names(packed)
        return [at for at, name in enumerate(names) if name.partition(" without ")[0] == device], len(names)

    points = []
    for minute in minutes:
        with contextlib.suppress(ValueError):
            positions, count = locate(minute.names)
            if positions:
                p70_w, peak_w, _ = unpack_draws(minute.figures, count)
                worst = max(positions, key=lambda at: whole_w(peak_w[at]) or 0)
                limits = _unpack_limits(minute.limits, count, worst)
                points.append(SeriesPoint(60 * minute.minute, whole_w(p70_w[worst]), whole_w(peak_w[worst]), *limits))
    return points
