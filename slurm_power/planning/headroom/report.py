"""Headroom, as the object that `--json` prints. No I/O."""

from itertools import islice
from typing import Any

from slurm_power.config.schema import Config
from slurm_power.errors import SlurmPowerError
from slurm_power.inputs.series.labels import listed
from slurm_power.planning.headroom.devices import MinuteDraws, TreeIndex, peaks_w
from slurm_power.planning.headroom.moves import MovePlanner
from slurm_power.units import format_duration

_DAY_MINUTES = 1440


def headroom_report(config: Config, draws: MinuteDraws, moves: int, only: str | None = None) -> dict[str, Any]:
    """`only` keeps that device and those below it. The site's figures and the moves stay the whole tree's."""
    index = TreeIndex(config.tree)
    if not (site := index.site(peaks_w(draws.peak_w))):
        step = "check that its names are the config's, and that it has all the nodes of some device at the same time"
        raise SlurmPowerError("\n".join([*draws.notes, f"{draws.source} gives the draw of no device; {step}"]))
    devices, notes = index.headrooms(draws), list(draws.notes)
    minutes = max(row["minutes"] for row in devices)
    if unknown := [row["device"] for row in devices if not row["minutes"] and config.tree.nodes_under[row["device"]]]:
        notes.append(f"Too little is known of {listed(unknown)}, which may bind sooner than any shown.")
    if incomplete := [row["device"] for row in devices if 0 < row["minutes"] < 0.9 * minutes]:
        notes.append(f"Over a tenth of the minutes are missing for {listed(incomplete)}.")
    if minutes < _DAY_MINUTES:
        notes.append(f"This covers only {format_duration(60 * minutes)}; look at a busy week before moving anything.")
    return {
        "source": draws.source,
        "since": float(draws.times_s[0]),
        "until": float(draws.times_s[-1] + 60),
        "minutes": minutes,
        "site": site,
        "devices": [row for row in devices if only in (None, *index.paths[row["device"]])],
        "moves": list(islice(iter(MovePlanner(index, draws, config.dimmer).next_move, None), moves)) if moves else [],
        "notes": notes,
    }
