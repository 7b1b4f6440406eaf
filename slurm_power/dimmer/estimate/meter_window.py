"""The meters' recent readings by rating, and whether a meter is frozen. No I/O."""

import math
from collections import deque
from collections.abc import Mapping
from operator import itemgetter

import numpy as np

from slurm_power.config.power import Dimmer
from slurm_power.config.tree import Rating
from slurm_power.dimmer.estimate.tree_arrays import TreeArrays
from slurm_power.dimmer.model import Array
from slurm_power.meters.reading import Reading

# A meter whose figure stays exactly the same while its GPUs move by this share of its budget is frozen.
_MISSED = 0.05
# A reading this many times what the device could draw is a fault of the meter, such as a register full of ones.
_IMPOSSIBLE = 2
_WATTS = itemgetter(1)


def _watts(rating: Rating, reading: Reading) -> float:
    """NaN if the reading says nothing of this rating."""
    if rating.line is not None:
        return reading.amps[rating.line] * rating.w_per_amp if reading.amps else math.nan  # One may well be empty.
    watts = sum(reading.amps or ()) * rating.w_per_amp if reading.watts is None else reading.watts
    return watts or math.nan


class MeterWindows:
    def __init__(self, grid: TreeArrays, old: "MeterWindows | None" = None) -> None:
        """What `old` knew of the ratings that are still there is kept."""
        self._grid = grid
        self.metered = {name: at for name, at in grid.panels_of.items() if grid.ratings[at[0]].device.meter}
        self._most_w = _IMPOSSIBLE * np.maximum(
            grid.budgets_w({}), grid.overhead_w + grid.total(grid.gpus * grid.gpu_max_w)
        )
        self._other_load_w = grid.other_load_w.tolist()
        self._newest: dict[str, Reading] = old._newest if old else {}
        self._windows: dict[str, deque[tuple[float, float]]] = {
            rating.name: (old._windows if old else {}).get(rating.name, deque(maxlen=256))
            for rating in grid.ratings
            if rating.device.meter
        }
        self._panel_windows = [(p, self._windows[grid.ratings[p].name]) for at in self.metered.values() for p in at]
        if old:
            has_other_meter = grid.has_other_meter(old._grid)
            for panel, window in self._panel_windows:
                if has_other_meter[panel]:
                    window.clear()
        self._state: Array = grid.carried(old._grid, old._state, 0) if old else np.zeros((6, len(grid.ratings)))
        rows: list[Array] = list(self._state)
        self._figure_w, self._moved_s, self._gpus_then_w, self._unknown_w, self._agreed_s, self.is_frozen = rows

    def take(self, readings: Mapping[str, Reading], budget_w: Array) -> bool:
        """Return whether a new reading is over its budget."""
        is_over = False
        for device, reading in readings.items():
            if self._newest.get(device) != reading and device in self.metered:
                self._newest[device] = reading
                for panel in self.metered[device]:
                    rating = self._grid.ratings[panel]
                    if 0 <= (watts := _watts(rating, reading)) < self._most_w[panel]:
                        if rating.device.meter_sums_nodes:
                            watts = watts * self._grid.corrections[device] + self._other_load_w[panel]
                        self._windows[rating.name].append((reading.taken_s, watts))
                        is_over |= watts > budget_w[panel] and not self.is_frozen[panel]
        return is_over

    def read(self, since_s: float) -> Array:
        """A row of averages and one of latest readings, with NaN where there are none."""
        found = []
        for panel, window in self._panel_windows:
            while window and window[0][0] < since_s:
                window.popleft()
            if window:
                found.append((panel, sum(map(_WATTS, window)) / len(window), window[-1][1]))
        rows, columns = np.full((2, len(self._grid.ratings)), math.nan), np.array(found).reshape(-1, 3).T
        rows[:, columns[0].astype(int)] = columns[1:]
        return rows

    def notice_frozen(self, latest_w: Array, known_w: Array, unknown_w: Array, settings: Dimmer, now_s: float) -> None:
        has_moved = ~np.isnan(latest_w) & (latest_w != self._figure_w)
        self._figure_w[has_moved], self._moved_s[has_moved] = latest_w[has_moved], now_s
        # The agents may report a step after the meter has. A node that comes or goes changes our sum alone.
        is_catching_up = now_s - self._moved_s <= max(settings.window_s, 2 * settings.interval_s)
        np.copyto(self._gpus_then_w, known_w, where=is_catching_up | (unknown_w != self._unknown_w))
        self._unknown_w[:] = unknown_w
        agrees = np.abs(known_w - self._gpus_then_w) < _MISSED * self._grid.budgets_w({})
        self._agreed_s[agrees | np.isnan(latest_w)] = now_s
        self.is_frozen[:] = ((self.is_frozen > 0) | (now_s - self._agreed_s > settings.window_s)) & ~has_moved

    def frozen_w(self) -> dict[str, float]:
        """By rating, the figure at which its meter is frozen."""
        at = np.flatnonzero(self.is_frozen).tolist()
        return {self._grid.ratings[panel].name: self._figure_w.item(panel) for panel in at}

    def recall(self, frozen_w: Mapping[str, float]) -> None:
        """To a new dimmerd, a figure that froze at a high load would look like overhead."""
        for panel, rating in enumerate(self._grid.ratings):
            if rating.device.meter and rating.name in frozen_w:
                self._figure_w[panel], self.is_frozen[panel] = frozen_w[rating.name], True
