"""The simpler ways of capping that dimmerd is compared with."""

from collections import deque
from typing import Protocol

import numpy as np

from slurm_power.curves.curve import Floats
from slurm_power.sim.power.hall import Hall
from slurm_power.sim.power.hardware import Meters, SecondResult
from slurm_power.sim.power.jobs import JobsInSecond

_GAIN = 0.5  # With more, the lag of the meter and of the average makes the limits oscillate.


class Strategy(Protocol):
    held_node_s: int = 0  # for how long it has asked that nodes take no new job

    def limits_w(self, moment: JobsInSecond, last: SecondResult) -> Floats:
        """Each node's limit for the second that begins. It must not look at `moment.load`, which is the future."""


class FixedStrategy(Strategy):
    def __init__(self, limit_w: Floats) -> None:
        self._limit_w = limit_w

    def limits_w(self, moment: JobsInSecond, last: SecondResult) -> Floats:
        return self._limit_w


class PerNodeStrategy(Strategy):
    """Each rating steers one level for all its nodes by its own meter, and a node takes the lowest above it."""

    def __init__(self, hall: Hall, rng: np.random.Generator) -> None:
        self._hall = hall
        self._settings = settings = hall.config.dimmer
        self._meters = Meters(hall.budget_w.shape, settings.interval_s, rng)
        self._readings_w: deque[Floats] = deque(maxlen=max(1, round(settings.window_s)))
        self._full_w = np.maximum(hall.loads.of_nodes(hall.gpus * hall.max_w), 1)
        self._floor_w = np.array([settings.floor_w("normal", max_w) for max_w in hall.max_w])
        self._limit_w = hall.safe_cap_w
        self._level = np.ones(len(hall.ratings))  # as a share of a GPU's maximum
        self._due_s = 0.0

    def limits_w(self, moment: JobsInSecond, last: SecondResult) -> Floats:
        in_force_w = self._limit_w
        self._meters.step(self._hall.loads.total_w(last.node_w), moment.time_s)
        if np.isfinite(self._meters.taken_s).all():
            self._readings_w.append(self._meters.watts.copy())
            if moment.time_s >= self._due_s:
                self._due_s = moment.time_s + self._settings.interval_s
                self._limit_w = self._steer()
        return in_force_w

    def _steer(self) -> Floats:
        hall, loads, settings = self._hall, self._hall.loads, self._settings
        # From the highest limit in force, so that a level which binds no node cannot drift out of reach.
        highest = np.zeros(len(hall.ratings))
        np.maximum.at(highest, loads.rows, (self._limit_w / hall.max_w * (hall.gpus > 0))[loads.nodes])
        step = _GAIN * (hall.target_w - np.mean(self._readings_w, axis=0)) / self._full_w
        self._level = np.maximum(np.minimum(self._level, highest) + step, 0)
        lowest = np.ones(len(hall.nodes))
        np.minimum.at(lowest, loads.nodes, self._level[loads.rows])
        highest_w = self._limit_w + settings.raise_w_per_s * settings.interval_s
        limits_w: Floats = np.maximum(self._floor_w, np.minimum(lowest * hall.max_w, highest_w))
        return limits_w
