"""How checkpoints fail, and how that is put into words."""

import errno

from slurm_power.errors import SlurmPowerError

_NEXT_STEPS = {
    errno.ENOSPC: "free some space, or lower keep",
    errno.EDQUOT: "free some of your quota, or lower keep",
    errno.ENOMEM: "ask Slurm for memory for one more copy of the state",
    errno.EACCES: "choose a folder that you may write to",
    errno.EROFS: "choose a folder that you may write to",
    errno.ENOTDIR: "choose a folder, not a file",
    errno.EEXIST: "choose a folder, not a file",
}


class CheckpointError(SlurmPowerError):
    """A save or a load failed. Every checkpoint that was published before is intact."""


class SupersededError(CheckpointError):
    """Another run has the folder, so this one should end."""


def reason(error: BaseException) -> str:
    if isinstance(error, CheckpointError):
        return str(error)
    # `torch.save` hides a full disk behind an error of its own that says only "unexpected pos".
    cause = error if isinstance(error, OSError) else error.__context__
    if isinstance(cause, OSError) and cause.errno:
        place = f" ({cause.filename})" if cause.filename else ""
        return f"{cause.strerror}{place}; {_NEXT_STEPS.get(cause.errno, 'check that storage')}"
    return f"{type(error).__name__}: {error}"
