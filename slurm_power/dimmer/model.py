"""What dimmerd decides from, and what it decides.

Each class is a table with an array for each column, since a decision may cover 83,000 GPUs. Watts are per GPU,
except in `Panels`.
"""

from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from slurm_power.dimmer.allocate.marginal_throughput import Worths

Array = NDArray[Any]

NO_CAUSE = -1
SILENT_PEER = -2  # The job has a node that dimmerd cannot reach.
NO_CURVE = -1


def draw_at(limit_w: Array, now_limit_w: Array, peak_w: Array, rise: Array, fall: Array) -> Array:
    """What GPUs that peak at `peak_w` under their present limit would draw under another.

    `rise` is how much of a raise they would take. `fall`, which is no more, is how much of a cut they would save
    until the limit is below the draw.
    """
    change_w = np.subtract(limit_w, now_limit_w, dtype=float)
    # In place, since a decision spends more time here than anywhere else.
    drawn_w: Array = fall * change_w
    np.maximum(drawn_w, rise * change_w, out=drawn_w)
    drawn_w += peak_w
    change_w += np.maximum(peak_w, now_limit_w)
    np.minimum(drawn_w, change_w, out=drawn_w)
    return drawn_w


@dataclass(frozen=True, kw_only=True)
class Panels:
    """A row for each rating of the power tree."""

    budget_w: Array
    usable_w: Array  # the trigger's share of the budget
    fixed_w: Array  # all that no lease changes: overhead, idle GPUs, and uncontrolled ones at their most
    sag_w: Array  # how far its jobs are below their peaks on average, checkpoints aside
    idle_draw_w: Array  # the idle GPUs' part of `fixed_w`
    ending_w: Array  # how much of that is above their floors, where a job has only just ended
    waking_w: Array  # how far the overhead may rise if they all start
    average_w: Array  # over the window
    latest_w: Array
    is_estimate: Array  # The last two are not, or not only, a meter's.
    shown_w: Array  # the latest, with nothing for silent nodes; NaN until a meter's first reading
    # The GPUs' readings plus the least overhead that counts. A meter that reads low cannot hide these.
    least_average_w: Array
    least_latest_w: Array
    test_w: Array  # to take from the jobs for now, to see whether the meter follows
    contested_w: Array  # what another dimmerd may have lent, unknown to this one
    has_silent: Array  # A node under it may be on its way to the safe cap.

    @property
    def is_hot(self) -> Array:
        average_w, latest_w = np.fmax(self.average_w, self.least_average_w), np.fmax(self.latest_w, self.least_latest_w)
        hot: Array = (average_w >= self.usable_w) | (latest_w > self.budget_w)
        return hot


@dataclass(frozen=True, kw_only=True)
class Loads:
    """A row for the GPUs that get one cap: a job's, or those of several jobs that share a GPU."""

    job_id: Array  # the lowest
    gpus: Array
    tier: Array  # a position in TIERS, by its size too
    is_flexible: Array  # by its own tier
    curve: Array  # a position in the config's, where all its GPUs have the same one
    min_w: Array
    floor_w: Array
    cap_w: Array  # the job's own cap, above which a lease changes nothing
    max_w: Array
    safe_w: Array
    lease_w: Array  # the lowest that any of its GPUs holds
    has_silent: Array
    is_dipping: Array
    is_new: Array  # It has not had its share yet.


@dataclass(frozen=True, kw_only=True)
class Demand:
    """A row for each rating above each node of each load."""

    load: Array
    panel: Array
    gpus: Array  # a fraction, where the node has other feeds or phases
    cap_w: Array
    limit_w: Array
    held_w: Array  # the highest limit that they may have: a reduction counts only once it is acknowledged
    peak_w: Array
    rise: Array
    fall: Array
    least_w: Array  # what GPUs that ignore their limit keep on drawing

    def only(self, chosen: Array) -> Self:
        rows = np.flatnonzero(chosen)
        if len(rows) == len(chosen):
            return self
        return type(self)(**{column.name: getattr(self, column.name).take(rows) for column in fields(self)})

    def draw_w(self, lease_w: Array) -> Array:
        """Each row's watts, given each row's lease."""
        obeying_w = draw_at(np.minimum(lease_w, self.cap_w), self.limit_w, self.peak_w, self.rise, self.fall)
        np.maximum(obeying_w, self.least_w, out=obeying_w)
        obeying_w *= self.gpus
        return obeying_w

    def by_panel(self, values: Array, panels: int) -> Array:
        return np.bincount(self.panel, values, panels).astype(float, copy=False)

    def mean_limit_w(self, panels: int) -> Array:
        """Of each panel's GPUs that have jobs, as read back; NaN with none."""
        gpus = self.by_panel(self.gpus, panels)
        mean_w: Array = self.by_panel(self.gpus * self.limit_w, panels) / np.where(gpus > 0, gpus, np.nan)
        return mean_w

    def total_w(self, lease_w: Array, panels: int) -> Array:
        """Each panel's watts, given each load's lease."""
        return self.by_panel(self.draw_w(lease_w.take(self.load)), panels)


@dataclass(frozen=True, kw_only=True)
class Idle:
    """The GPUs that no job holds. `node`, `panel` and `gpus` have a row for each rating above each node."""

    node: Array
    panel: Array
    gpus: Array
    # A row for each node.
    floor_w: Array
    max_w: Array
    lease_w: Array


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    panels: Panels
    loads: Loads
    demand: Demand
    idle: Idle
    worths: Worths
    is_starting: bool = False  # Within a lease period of its start, dimmerd does not know what is lent out.
    is_early: bool = False  # An extra decision between two intervals, which must not speed up a restore.


@dataclass(frozen=True, kw_only=True)
class Plan:
    # A row for each load.
    lease_w: Array
    target_w: Array  # where the lease is heading
    even_w: Array  # where it would be heading if no curve were known
    cause: Array  # the panel that holds the target below the job's own cap
    # A row for each node.
    idle_w: Array
    idle_cause: Array
    # A row for each panel.
    spare_w: Array  # what is left with every job at its floor
    short_w: Array  # what is still too much with every job at its floor
    stuck_w: Array  # what is too much with every job as low as the site allows
