"""Fetches the draws that dimmerd recorded for each minute from the recorder, page by page."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from slurm_power.config.tree import PowerTree
from slurm_power.errors import SlurmPowerError
from slurm_power.history.power_packing import unpack_draws, unpack_names
from slurm_power.planning.headroom.devices import MinuteDraws
from slurm_power.units import format_instant
from slurm_power.wire.messages import PowerQuery


def fetch_draws(
    request: Callable[[PowerQuery], dict[str, Any]], tree: PowerTree, since: float, until: float
) -> MinuteDraws:
    end = math.ceil(until / 60)
    page = request(PowerQuery(first=int(max(0, since) // 60), end=end))
    if not page["rows"]:
        raise SlurmPowerError(
            f"the history has no power from {format_instant(since)} to {format_instant(until)}; dimmerd records it "
            "in observe and enforce mode, so check that it runs, give an earlier -S, or give --csv"
        )
    draws = MinuteDraws.blank("the history", len(tree.ratings), page["minutes"])
    rows = {rating.name: row for row, rating in enumerate(tree.ratings)}
    filled = _fill(draws, rows, page, 0)
    while page["following"] is not None:
        page = request(PowerQuery(first=page["following"], end=end))
        filled = _fill(draws, rows, page, filled)
    kept = slice(filled)
    return replace(draws, times_s=draws.times_s[kept], p70_w=draws.p70_w[:, kept], peak_w=draws.peak_w[:, kept])


def _fill(draws: MinuteDraws, rows: dict[str, int], page: dict[str, Any], first: int) -> int:
    """Copies a page into `draws`, and returns the next free column. Minutes newer than the first page are dropped."""
    if not (minutes := page["rows"][: len(draws.times_s) - first]):
        return first
    if any(version != 1 for _, version, _ in minutes):
        raise SlurmPowerError("the history's minutes are from a newer slurm-power; upgrade this host")
    try:
        names = unpack_names(page["names"])
        p70_w, peak_w, is_estimate = zip(*(unpack_draws(data, len(names)) for *_, data in minutes), strict=True)
    except ValueError as error:
        at = format_instant(60 * minutes[-1][0])
        raise SlurmPowerError(f"the history's minutes up to {at} are damaged ({error}); give a later -S") from None
    stored_rows = [position for position, name in enumerate(names) if name in rows]
    tree_rows, columns = [rows[names[position]] for position in stored_rows], slice(first, first + len(minutes))
    draws.times_s[columns] = [60 * minute for minute, *_ in minutes]
    draws.p70_w[tree_rows, columns] = np.array(p70_w).T[stored_rows]
    draws.peak_w[tree_rows, columns] = np.array(peak_w).T[stored_rows]
    draws.estimated[tree_rows] += (np.array(is_estimate) & ~np.isnan(peak_w)).sum(axis=0)[stored_rows]
    return columns.stop
