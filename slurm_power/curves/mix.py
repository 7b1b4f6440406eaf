"""Workloads that share a cluster, and how people name them: `FILE[:WORKLOAD][=SHARE%]`, or a built-in curve."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from slurm_power.curves.curve import Curve, Floats
from slurm_power.curves.measured import CREDITS
from slurm_power.curves.sheet import matching, read_curves
from slurm_power.errors import SlurmPowerError
from slurm_power.text import printable, quoted, some_of

MAX_CAP_W = 20_000
_BUILT_IN = {curve.name: curve for curve in CREDITS}
_SHARE = re.compile(r"(.+)=([0-9]{1,3}(?:\.[0-9]{1,6})?)%", re.DOTALL)


@dataclass(frozen=True)
class Mix:
    """Each workload has a share of the GPUs. Unlike a curve, it refuses a cap outside the measured range."""

    curves: tuple[Curve, ...]
    shares: tuple[float, ...]

    def __post_init__(self) -> None:
        if top := next((curve for curve in self.curves if curve.caps_w[-1] > MAX_CAP_W), None):
            raise SlurmPowerError(f"{quoted(top.name)} has a cap of {top.caps_w[-1]:g} W; give caps in W, for one GPU")
        if self.lowest_w > self.highest_w:
            spans = some_of(f"{curve.name} {curve.caps_w[0]:g}-{curve.caps_w[-1]:g} W" for curve in self.curves)
            raise SlurmPowerError(f"no whole cap is within every curve ({spans}); give curves of one GPU model")

    @property
    def lowest_w(self) -> int:
        return math.ceil(max(curve.caps_w[0] for curve in self.curves) - 1e-6)

    @property
    def highest_w(self) -> int:
        return math.floor(min(curve.caps_w[-1] for curve in self.curves) + 1e-6)

    @property
    def measured_caps_w(self) -> list[int]:
        caps_w = {round(cap_w) for curve in self.curves for cap_w in curve.caps_w}
        return sorted(cap_w for cap_w in caps_w if self.lowest_w <= cap_w <= self.highest_w)

    def throughput(self, cap_w: ArrayLike) -> Floats:
        """Of the average GPU, as a share of that at the highest cap."""
        shares = [curve.throughput(self._within(cap_w)) / curve.throughput(self.highest_w) for curve in self.curves]
        return np.asarray(np.average(shares, axis=0, weights=self.shares))

    def draw_w(self, cap_w: ArrayLike) -> Floats:
        return np.asarray(np.average([c.draw_w(self._within(cap_w)) for c in self.curves], axis=0, weights=self.shares))

    def _within(self, cap_w: ArrayLike) -> Floats:
        caps_w = np.asarray(cap_w, dtype=float)
        if caps_w.min() < self.lowest_w or caps_w.max() > self.highest_w:
            raise ValueError(f"the curves cover only {self.lowest_w} to {self.highest_w} W")
        return caps_w


def load_mix(names: Sequence[str], scale_to_w: float | None = None) -> tuple[Mix, list[str]]:
    """The mix, and notes for the user. Names with no share split what the others leave."""
    sources = [_split_share(name) for name in names]
    given = sum(share for _, share in sources if share is not None)
    unshared = sum(share is None for _, share in sources)
    if (given > 1 - 1e-9) if unshared else (abs(given - 1) > 0.0101):  # Three times 33% will do.
        step = "leave some for the curves that have none" if unshared else "make them add up to 100%"
        raise SlurmPowerError(f"the curves' shares add up to {given * 100:g}%; {step}")
    curves: list[Curve] = []
    shares: list[float] = []
    notes = []
    for source, share in sources:
        found = find_curves(source)
        if len(found) > 1:
            notes.append(f"the workloads of {printable(source)} get equal shares: {some_of(c.name for c in found)}")
        curves += found
        whole_share = (1 - given) / unshared if share is None else share
        shares += [whole_share / len(found) for _ in found]
    notes += [f"built-in curves measured by {credit}" for credit in dict.fromkeys(map(CREDITS.get, curves)) if credit]
    if scale_to_w:
        curves = [curve.scaled_to(scale_to_w) for curve in curves]
        notes.append(f"the curves are stretched to {scale_to_w:g} W, which is a guess; run `slurm-power profile`")
    mix = Mix(tuple(curves), tuple(share / sum(shares) for share in shares))
    if len({(curve.caps_w[0], curve.caps_w[-1]) for curve in curves}) > 1:
        notes.append(f"only {mix.lowest_w} to {mix.highest_w} W is within every curve, so no other cap is tried")
    return mix, notes


def _split_share(name: str) -> tuple[str, float | None]:
    if os.path.exists(name) or not (match := _SHARE.fullmatch(name)):
        return name, None
    if not float(match[2]):
        raise SlurmPowerError(f"{quoted(name)} has no share of the GPUs; leave it out")
    return match[1], float(match[2]) / 100


def find_curves(source: str) -> list[Curve]:
    """Those of a file, of a file's workloads as in `sweep.csv:pt_*`, or the built-in ones of that name."""
    if os.path.exists(source) or source == "-":
        return read_curves(Path(source))
    for colon in re.finditer(":", source):
        if os.path.exists(source[: colon.start()]):
            return read_curves(Path(source[: colon.start()]), source[colon.end() :])
    if names := matching(_BUILT_IN, source):
        return [_BUILT_IN[name] for name in names]
    step = "write a share like =60%" if "=" in source else "check the path, or see `slurm-power plan --list-curves`"
    raise SlurmPowerError(f"{quoted(source)} is neither a file nor a built-in curve; {step}")
