"""Submits a user's own job as sbatch would at their prompt: with their environment and their folder."""

import os
import re
import subprocess
from collections.abc import Mapping, Sequence

from slurm_power.slurm.client import Slurm, conf_variables
from slurm_power.slurm.records import SlurmError
from slurm_power.text import printable, quoted

_TIMEOUT_S = 120  # sbatch itself retries for a minute, and one that is killed may leave a job that nobody knows.


def submit(slurm: Slurm, arguments: Sequence[str], variables: Mapping[str, str | None]) -> int:
    """Return the job's id. A variable whose value is None is removed from the environment."""
    done = _sbatch(slurm, ["--parsable", *arguments], variables)
    if done.returncode:
        lines = (line.removeprefix("sbatch: ").removeprefix("error: ") for line in done.stderr.strip().splitlines())
        raise SlurmError(f"sbatch refused the job: {printable('; '.join(lines), 400)}")
    if not (match := re.search(r"(?m)^([0-9]+)(;\S+)?$", done.stdout)):
        raise SlurmError(f"sbatch printed no job id but {quoted(done.stdout or done.stderr)}; check its options")
    return int(match[1])


def filter_refusal(slurm: Slurm, arguments: Sequence[str]) -> str | None:
    """Why our job-submit filter would refuse the job. `--test-only` also fails for a job that would merely wait."""
    done = _sbatch(slurm, ["--test-only", *arguments], {})
    found = re.search(r"slurm-power: (.*)", done.stderr) if done.returncode else None
    return printable(found[1], 300) if found else None


def _sbatch(
    slurm: Slurm, arguments: Sequence[str], variables: Mapping[str, str | None]
) -> subprocess.CompletedProcess[str]:
    # With SBATCH_WAIT, sbatch would not return until the job had ended.
    merged = {**os.environ, **variables, **conf_variables(slurm.configured_conf), "SBATCH_WAIT": None}
    try:
        return subprocess.run(
            [slurm.program("sbatch"), *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env={name: value for name, value in merged.items() if value is not None},
            timeout=_TIMEOUT_S,
            start_new_session=True,  # Ctrl-C must not come between a job's submission and its id.
        )
    except subprocess.TimeoutExpired:
        raise SlurmError(f"sbatch gave no answer in {_TIMEOUT_S} s; see `squeue --me` for a stray job") from None
    except OSError as error:
        raise SlurmError(f"cannot run {slurm.program('sbatch')}: {error.strerror}; set bin under [slurm]") from None
