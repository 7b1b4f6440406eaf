"""Reads and writes an ended job's comments in the accounting database.

slurmctld refuses updates of a finished job, and `AdminComment+=` appends on no release that we support. That
leaves sacctmgr, which can only replace a comment, whatever it has become since it was read.
"""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from slurm_power.slurm.client import Slurm
from slurm_power.slurm.records import CRASHED, RAN, SlurmError

CommentField = Literal["AdminComment", "SystemComment"]
_FINAL = RAN | CRASHED | {"PREEMPTED", "DEADLINE", "BOOT_FAIL"}
_COLUMNS = {"AdminComment": "admin_comment", "SystemComment": "system_comment"}
_CLOCK_SKEW_S = 60
_SACCT = ("sacct", "--allocations", "--noheader", "--parsable2")


class NoAccountingError(SlurmError):
    pass


@dataclass(frozen=True)
class AccountedJob:
    """A job's latest record."""

    label: str  # A raw id can mean a whole array.
    uid: int
    ended_at: float | None  # None while it may run again


def keeps_case(slurm: Slurm) -> bool:
    """Before 23.02, sacctmgr makes a comment lower-case."""
    return slurm.version() >= (23, 2)


def jobs(slurm: Slurm, labels: Collection[str]) -> dict[int, AccountedJob]:
    """By raw id."""
    try:
        shown = slurm.text(*_SACCT, f"--jobs={','.join(labels)}", "--format=JobIDRaw,JobID,UID,End,State")
    except SlurmError as error:
        raise NoAccountingError(str(error)) if "storage is disabled" in str(error) else error from None
    rows = re.findall(r"(?m)^(\d+)\|(\d+(?:[_+]\d+)?)\|(\d+)\|(\w+)\|(\w+)", shown)
    return {
        int(raw_id): AccountedJob(label, int(uid), int(end) if end.isdigit() and state in _FINAL else None)
        for raw_id, label, uid, end, state in rows
    }


def read_comment(slurm: Slurm, label: str, field: CommentField) -> str:
    """It reads one field of one job, since a comment may hold any delimiter."""
    return slurm.text(*_SACCT, f"--jobs={label}", f"--format={field}").removesuffix("\n")


def overwritten_comment(slurm: Slurm, field: CommentField, ours: str, within_s: float) -> str | None:
    """The comment that another tool set within `within_s` before we wrote `ours`, from slurmdbd's transactions."""
    choice = ("Action=Modify Job", f"Start=now-{math.ceil(within_s) + _CLOCK_SKEW_S}")
    shown = slurm.text("sacctmgr", "-nP", "show", "transactions", *choice, "format=TimeStamp,Where,Info")
    parts = re.split(r"(?m)^(\d+)\|(job_db_inx=\d+)\|", shown)[1:]
    setting = re.compile(rf"(?s)(?:^|, ){_COLUMNS[field]}='(.*?)'(?:, \w+=|\n$)")
    writes = [
        (int(at), job, found[1])
        for at, job, info in zip(parts[::3], parts[1::3], parts[2::3], strict=True)
        if (found := setting.search(info))
    ]
    while writes and writes[-1][2].lower() != ours.lower():
        writes.pop()
    if not writes:
        return None
    *earlier, (our_at, our_job, _) = writes
    theirs = [text for at, job, text in earlier if job == our_job and our_at - at <= math.ceil(within_s)]
    return theirs[-1] if theirs else None


def write_comment(slurm: Slurm, label: str, field: CommentField, text: str) -> None:
    slurm.run("sacctmgr", "--immediate", "modify", "job", "where", f"JobID={label}", "set", f"{field}={text}")
    if read_comment(slurm, label, field).lower() != text.lower():
        raise SlurmError(f"job {label} has another {field} after the update; see slurmdbd's log")
