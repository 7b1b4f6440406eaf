"""A broadcast through the folder, for ranks that have no other way to talk.

Each rank asks under a random name, so that it can never read an answer that was meant for an earlier run.
"""

from __future__ import annotations

import contextlib
import json
import os
import uuid
from pathlib import Path
from typing import Any

from slurm_power.job.checkpoint import disk
from slurm_power.job.checkpoint.errors import CheckpointError
from slurm_power.job.checkpoint.launch import launch_key


def broadcast(value: Any, *, folder: Path, rank: int, ranks: int, patience_s: float) -> Any:
    if ranks == 1:
        return value
    room = folder / f".meeting-{launch_key()}"
    if rank:
        return _ask(room, rank, patience_s)
    _answer(room, value, ranks, patience_s)
    disk.throw_away(room)
    return value


def _ask(room: Path, rank: int, patience_s: float) -> Any:
    name = f"{rank}-{uuid.uuid4().hex}"
    for _ in disk.polls(patience_s):
        # Rank 0 may still be clearing away the meeting before.
        with contextlib.suppress(FileNotFoundError):
            with contextlib.suppress(FileExistsError):  # `exist_ok` looks again, and fails if it has gone by then.
                room.mkdir(parents=True)
            names = os.listdir(room)
            if f"{name}.answer" in names:
                value = json.loads((room / f"{name}.answer").read_bytes())
                with contextlib.suppress(FileNotFoundError):
                    disk.rename(room / f"{name}.ask", room / f"{name}.thanks")
                return value
            if f"{name}.ask" not in names:
                (room / f"{name}.ask").touch()
    raise CheckpointError(f"{room.parent}: rank 0 did not come in {patience_s:g} s; open this folder on every rank")


def _answer(room: Path, value: Any, ranks: int, patience_s: float) -> None:
    room.mkdir(exist_ok=True)
    missing = {str(rank) for rank in range(1, ranks)}
    answered: set[str] = set()
    for _ in disk.polls(patience_s):
        notes = [name.split(".", 1) for name in os.listdir(room) if "." in name]
        missing -= {name.partition("-")[0] for name, kind in notes if kind == "thanks" and name in answered}
        if not missing:
            return
        for name, kind in notes:
            if kind == "ask" and name not in answered and name.partition("-")[0] in missing:
                disk.write_json(room / f"{name}.answer", value)
                answered.add(name)
    raise CheckpointError(
        f"{room.parent}: {len(missing)} of {ranks} ranks did not come in {patience_s:g} s, first rank "
        f"{min(map(int, missing))}; open this folder on every rank, or pass rank=0 and ranks=1 if only one saves"
    )
