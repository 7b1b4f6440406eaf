"""Patterns of a job's load over time."""

from typing import Protocol

import numpy as np

from slurm_power.curves.curve import Floats


class LoadPattern(Protocol):
    """Gives a job's load: for each second, the share of the time in which its GPUs compute."""

    def __call__(self, rng: np.random.Generator, seconds: int, idle_share: float) -> Floats:
        """`idle_share` is what the job's nodes draw when idle, over what they draw at full load with no cap."""


def training_load(rng: np.random.Generator, seconds: int, idle_share: float) -> Floats:
    """The figures follow the MLPerf Training power logs; docs/simulate.md says which comes from where."""

    def dip(every_s: tuple[float, float], for_s: tuple[float, float], depth: tuple[float, float]) -> Floats:
        period_s, length_s = rng.uniform(*every_s), rng.uniform(*for_s)
        rounds, into_s = np.divmod(np.arange(seconds) + rng.uniform(0, period_s), period_s)
        return np.where(into_s < length_s, rng.uniform(*depth, int(rounds[-1]) + 1)[rounds.astype(int)], 0)

    gradient_exchanges = dip(every_s=(8, 14), for_s=(2, 3), depth=(0.06, 0.16))
    evaluations = dip(every_s=(100, 200), for_s=(10, 16), depth=(0.09, 0.16))
    checkpoints = dip(every_s=(300, 900), for_s=(10, 20), depth=(1, 1))
    power = 1 - np.maximum.reduce([gradient_exchanges, evaluations, checkpoints]) - abs(rng.normal(0, 0.01, seconds))
    return load_for(power, idle_share)


def load_for(power: Floats, idle_share: float) -> Floats:
    """The load at which a node with no cap draws this share of its most."""
    return np.clip((power - idle_share) / max(1 - idle_share, 1e-9), 0, 1)
