"""Makes all ranks resume from the same checkpoint: the latest whose files are as they were saved.

Rank 0 chooses, and broadcasts its choice. A large checkpoint is checked by all ranks together, a share each.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import uuid
from pathlib import Path
from typing import Any

from slurm_power.job import api
from slurm_power.job.checkpoint import storage
from slurm_power.job.checkpoint.save import RankInRun
from slurm_power.job.checkpoint.storage import CheckpointError, claim_name, describe_error

_MAX_BYTES_FOR_ONE_RANK = 2**30  # Rank 0 reads this much in a second or two.
# Together they are the same for all ranks of one step, and different after a requeue.
_STEP_VARIABLES = ("SLURM_JOB_ID", "SLURM_RESTART_COUNT", "SLURM_STEP_ID")


def broadcast(value: Any, *, folder: Path, rank: int, ranks: int, patience_s: float) -> Any:
    """Return rank 0's value on every rank, through files, for ranks that have no other way to talk.

    Each rank asks under a random name, so that it can never read an answer that was meant for an earlier run.
    """
    if ranks == 1:
        return value
    step = "-".join(re.sub(r"\W", "", os.environ.get(name, "0")) for name in _STEP_VARIABLES)
    meeting = folder / f".meeting-{step}"
    if rank:
        return _ask(meeting, rank, patience_s)
    _answer(meeting, value, ranks, patience_s)
    storage.move_to_trash(meeting)
    return value


def _ask(meeting: Path, rank: int, patience_s: float) -> Any:
    name = f"{rank}-{uuid.uuid4().hex}"
    for _ in storage.polls(patience_s):
        # Rank 0 may still be clearing away the meeting before.
        with contextlib.suppress(FileNotFoundError):
            with contextlib.suppress(FileExistsError):  # `exist_ok` looks again, and fails if it has gone by then.
                meeting.mkdir(parents=True)
            names = os.listdir(meeting)
            if f"{name}.answer" in names:
                value = json.loads((meeting / f"{name}.answer").read_bytes())
                with contextlib.suppress(FileNotFoundError):
                    storage.rename(meeting / f"{name}.ask", meeting / f"{name}.thanks")
                return value
            if f"{name}.ask" not in names:
                (meeting / f"{name}.ask").touch()
    raise CheckpointError(f"{meeting.parent}: rank 0 did not come in {patience_s:g} s; open this folder on every rank")


def _answer(meeting: Path, value: Any, ranks: int, patience_s: float) -> None:
    meeting.mkdir(exist_ok=True)
    missing = {str(rank) for rank in range(1, ranks)}
    answered: set[str] = set()
    for _ in storage.polls(patience_s):
        messages = [name.split(".", 1) for name in os.listdir(meeting) if "." in name]
        missing -= {name.partition("-")[0] for name, kind in messages if kind == "thanks" and name in answered}
        if not missing:
            return
        for name, kind in messages:
            if kind == "ask" and name not in answered and name.partition("-")[0] in missing:
                storage.write_json(meeting / f"{name}.answer", value)
                answered.add(name)
    raise CheckpointError(
        f"{meeting.parent}: {len(missing)} of {ranks} ranks did not come in {patience_s:g} s, first rank "
        f"{min(map(int, missing))}; open this folder on every rank, or pass rank=0 and ranks=1 if only one saves"
    )


def choose_on_rank_0(folder: Path, names: list[str], ranks: int) -> tuple[str | None, list[str]]:
    """Return the chosen checkpoint, or else those among which all ranks must choose together."""
    for index, name in enumerate(names):
        if api.is_intact(folder / name, None):
            manifest = json.loads((folder / name / api.MANIFEST).read_bytes())
            if ranks > 1 and "crc32" in manifest and sum(manifest["files"].values()) > _MAX_BYTES_FOR_ONE_RANK:
                return None, names[index:]
            if api.is_intact(folder / name, slice(None)):
                return name, []
    return None, []


def choose_with_all_ranks(context: RankInRun, names: list[str]) -> str | None:
    """Each rank reads a share of the files, and leaves what it found in the run's claim. Rank 0 sums that up."""
    for name in names:
        meeting = context.folder / claim_name(context.run) / f"check-{name}"
        meeting.mkdir(exist_ok=True)
        try:
            found = (
                "whole" if api.is_intact(context.folder / name, slice(context.rank, None, context.ranks)) else "damaged"
            )
        except (OSError, RuntimeError) as error:
            found = f"{context.folder / name} cannot be checked: rank {context.rank}: {describe_error(error)}"
        storage.write_json(meeting / str(context.rank), found)
        verdict_path = meeting.with_name(f"verdict-{name}")
        if context.rank == 0:
            findings = _gather(meeting, {str(rank) for rank in range(context.ranks)}, context.patience_s)
            storage.write_json(verdict_path, min(findings - {"whole"}, default="whole"))
        (verdict,) = _gather(meeting.parent, {verdict_path.name}, context.patience_s)
        if verdict == "whole":
            return name
        if verdict != "damaged":
            raise CheckpointError(verdict)
    return None


def _gather(meeting: Path, names: set[str], patience_s: float) -> set[str]:
    for _ in storage.polls(patience_s):
        if names.issubset(os.listdir(meeting)):
            return {json.loads((meeting / name).read_bytes()) for name in names}
    raise CheckpointError(f"{meeting}: not every rank checked its share in {patience_s:g} s; raise patience_s")
