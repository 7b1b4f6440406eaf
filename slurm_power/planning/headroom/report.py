"""Headroom, as the object that `--json` prints. No I/O."""

from dataclasses import asdict
from typing import Any

from slurm_power.config.schema import Config
from slurm_power.errors import SlurmPowerError
from slurm_power.inputs.series.names import listed
from slurm_power.planning.headroom.draws import Draws
from slurm_power.planning.headroom.moves import suggest_moves
from slurm_power.planning.headroom.rooms import Survey, peaks_w
from slurm_power.units import format_duration

_DAY_MINUTES = 1440


def headroom_report(config: Config, draws: Draws, moves: int, only: str | None = None) -> dict[str, Any]:
    """`only` keeps that device and those below it. The site's figures and the moves stay the whole tree's."""
    survey = Survey(config.tree)
    if not (site := survey.site(peaks_w(draws.peak_w))):
        step = "check that its names are the config's, and that it has all the nodes of some device at the same time"
        raise SlurmPowerError(f"{draws.source} gives the draw of no device; {step}")
    rooms, notes = survey.rooms(draws), list(draws.notes)
    minutes = max(room.minutes for room in rooms)
    if unknown := [room.device for room in rooms if not room.minutes and config.tree.nodes_under[room.device]]:
        notes.append(f"Too little is known of {listed(unknown)}, which may bind sooner than any shown.")
    if patchy := [room.device for room in rooms if 0 < room.minutes < 0.9 * minutes]:
        notes.append(f"Over a tenth of the minutes are missing for {listed(patchy)}.")
    if minutes < _DAY_MINUTES:
        notes.append(f"This covers only {format_duration(60 * minutes)}; look at a busy week before moving anything.")
    return {
        "source": draws.source,
        "since": float(draws.times_s[0]),
        "until": float(draws.times_s[-1] + 60),
        "minutes": minutes,
        "site": asdict(site),
        "devices": [asdict(room) for room in rooms if only in (None, *survey.paths[room.device])],
        "moves": list(map(asdict, suggest_moves(survey, draws, config.dimmer, moves))) if moves else [],
        "notes": notes,
    }
