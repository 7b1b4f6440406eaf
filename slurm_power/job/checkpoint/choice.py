"""Which checkpoint a run resumes from: the latest whose files are as they were saved."""

from __future__ import annotations

import json
import os
from pathlib import Path

from slurm_power.job import api
from slurm_power.job.checkpoint import disk
from slurm_power.job.checkpoint.draft import Seat
from slurm_power.job.checkpoint.errors import CheckpointError, reason
from slurm_power.job.checkpoint.layout import MANIFEST, claim_name

_ALONE_BYTES = 2**30  # Rank 0 reads this much in a second or two.


def check_alone(folder: Path, names: list[str], ranks: int) -> tuple[str | None, list[str]]:
    """On rank 0. Return the choice, or else those among which all ranks must choose together."""
    for place, name in enumerate(names):
        if api.is_whole(folder / name, None):
            manifest = json.loads((folder / name / MANIFEST).read_bytes())
            if ranks > 1 and "crc32" in manifest and sum(manifest["files"].values()) > _ALONE_BYTES:
                return None, names[place:]
            if api.is_whole(folder / name, slice(None)):
                return name, []
    return None, []


def check_together(seat: Seat, names: list[str]) -> str | None:
    """Each rank reads a share of the files, and leaves what it found in the run's claim. Rank 0 sums that up."""
    for name in names:
        room = seat.folder / claim_name(seat.run) / f"check-{name}"
        room.mkdir(exist_ok=True)
        try:
            found = "whole" if api.is_whole(seat.folder / name, slice(seat.rank, None, seat.ranks)) else "damaged"
        except (OSError, RuntimeError) as error:
            found = f"{seat.folder / name} cannot be checked: rank {seat.rank}: {reason(error)}"
        disk.write_json(room / str(seat.rank), found)
        verdict_path = room.with_name(f"verdict-{name}")
        if seat.rank == 0:
            findings = _gather(room, {str(rank) for rank in range(seat.ranks)}, seat.patience_s)
            disk.write_json(verdict_path, min(findings - {"whole"}, default="whole"))
        (verdict,) = _gather(room.parent, {verdict_path.name}, seat.patience_s)
        if verdict == "whole":
            return name
        if verdict != "damaged":
            raise CheckpointError(verdict)
    return None


def _gather(room: Path, names: set[str], patience_s: float) -> set[str]:
    for _ in disk.polls(patience_s):
        if names.issubset(os.listdir(room)):
            return {json.loads((room / name).read_bytes()) for name in names}
    raise CheckpointError(f"{room}: not every rank checked its share in {patience_s:g} s; raise patience_s")
