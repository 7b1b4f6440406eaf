"""Makes a job's claim from its prolog's environment, and checks claims against Slurm when an epilog may be missed."""

import time
from collections.abc import Collection, Mapping
from pathlib import Path

from msgspec.structs import replace

from slurm_power.agent import run_notes
from slurm_power.agent.caps.state import Claim
from slurm_power.agent.steps import find_steps
from slurm_power.config.job_options import HOOK_VARIABLES, JOB_OPTIONS, JobOption
from slurm_power.config.schema import Config
from slurm_power.errors import SlurmPowerError
from slurm_power.files import make_folder, write_atomically
from slurm_power.history.records import Usage
from slurm_power.slurm.client import Slurm
from slurm_power.slurm.records import SlurmError
from slurm_power.text import quoted

# A hook may be waiting, and slurmctld is often busiest when many jobs start.
_LOOKUP_TIMEOUT_S = 1.5
_HOOK_LASTS_S = 10


def job_id_in(environment: Mapping[str, str]) -> int:
    return _integer(environment, "SLURM_JOB_ID")


def _integer(environment: Mapping[str, str], name: str, default: str = "") -> int:
    text = environment.get(name, default)
    if not (text.isascii() and text.isdigit()):
        raise SlurmPowerError(f"{name} is {quoted(text)}; this script is for slurmd's Prolog= and Epilog=")
    return int(text)


def _option_text(environment: Mapping[str, str], option: JobOption) -> str | None:
    text = environment.get(option.hook_variable, environment.get(option.hook_copy_variable))
    return None if text is None else text[:64].encode(errors="replace").decode()


def options_for_task(environment: Mapping[str, str]) -> dict[str, str]:
    """The options in a hook's environment, under the names by which a step inherits them."""
    texts = {option.step_variable: _option_text(environment, option) for option in JOB_OPTIONS}
    return {name: text for name, text in texts.items() if text is not None}


def options_in_task(environment: Mapping[str, str]) -> dict[str, str]:
    """The options in a task's environment, under the names that a prolog has for them."""
    given = [option for option in JOB_OPTIONS if option.step_variable in environment]
    return {option.hook_variable: environment[option.step_variable] for option in given}


def prolog_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that `claim_from` may read."""
    others = {"CUDA_VISIBLE_DEVICES", *HOOK_VARIABLES}
    return {name: value for name, value in environment.items() if name.startswith("SLURM_") or name in others}


def claim_from(environment: Mapping[str, str], node: str) -> Claim:
    # Without accounting, Slurm takes any bytes as an account.
    account = environment.get("SLURM_JOB_ACCOUNT", "").encode(errors="replace").decode()
    usage = Usage(
        job_id=job_id_in(environment),
        attempt=_integer(environment, "SLURM_JOB_RESTART_COUNT", "0"),
        node=node,
        uid=_integer(environment, "SLURM_JOB_UID"),
        started_at=time.time(),
        account=account[:128],
    )
    claim = Claim(
        usage=usage,
        het_id=_integer(environment, "SLURM_HET_JOB_ID", "0") or None,
        partition=environment.get("SLURM_JOB_PARTITION", ""),
        account=account,
        qos=environment.get("SLURM_JOB_QOS"),
        positions=environment.get("SLURM_JOB_GPUS", ""),
        visible_devices=environment.get("CUDA_VISIBLE_DEVICES", ""),
        slurm_conf=environment.get("SLURM_CONF", ""),
    )
    return replace(claim, **{option.claim_field: _option_text(environment, option) for option in JOB_OPTIONS})


def is_repeat(claim: Claim, earlier: Claim) -> bool:
    """Whether both come from one run of the prolog. The id alone does not tell: Slurm reuses ids."""

    def request(of: Claim) -> tuple[object, ...]:
        options = [getattr(of, option.claim_field) for option in JOB_OPTIONS]
        return of.usage.attempt, of.usage.uid, of.positions, of.partition, options

    return request(claim) == request(earlier) and claim.usage.started_at - earlier.usage.started_at < _HOOK_LASTS_S


def slurm_for(claim: Claim, config: Config) -> Slurm:
    """slurmd's own config comes first: on a configless node there is no other."""
    conf = Path(claim.slurm_conf) if claim.slurm_conf else config.slurm.conf
    return Slurm(conf, config.slurm.bin, _LOOKUP_TIMEOUT_S)


def look_up_qos(claim: Claim, config: Config) -> str | None:
    """Slurm is asked only if it did not say and a rule or a curve depends on it."""
    if claim.qos is not None or not (config.caps.qos_names or any(curve.qos for curve in config.dimmer.curve)):
        return claim.qos
    try:
        job = slurm_for(claim, config).jobs([claim.usage.job_id]).get(claim.usage.job_id)
    except SlurmError:
        return None
    return job.qos if job else None


def finished(claims: Collection[Claim], config: Config) -> list[Claim]:
    """The claims that Slurm says are over. Jobs with a step on this host are not worth asking about."""
    with_steps = {step.job_id for step in find_steps()} if claims else set()
    over = []
    for claim in claims:
        usage = claim.usage
        if usage.job_id in with_steps:
            continue
        try:
            job = slurm_for(claim, config).jobs([usage.job_id]).get(usage.job_id)
        except SlurmError:
            break  # With no answer, a job counts as running.
        if not (job and job.is_on(usage.node)):
            over.append(claim)
    return over


class Announcements:
    """Files that say that a job is on this node: one for each job, until its epilog.

    The SPANK plugin writes one as a job's first step starts, with the job's options. The prolog writes one under
    `mode = "off"`, with all that Slurm told it. A file holds a version and then variables, separated by NULs.
    """

    def __init__(self, run_dir: Path) -> None:
        self.folder = run_dir / "announced"

    def written_at(self) -> dict[int, float]:
        """By job id. The time tells a job's announcement from that of its earlier run."""
        return run_notes.written_at(str(self.folder))

    def read(self, job_id: int) -> dict[str, str]:
        return run_notes.read_variables(f"{self.folder}/{job_id}")

    def write(self, job_id: int, variables: Mapping[str, str]) -> None:
        write_atomically(make_folder(self.folder, 0o700) / str(job_id), run_notes.encode(list(variables.items())))

    def remove(self, job_id: int) -> None:
        (self.folder / str(job_id)).unlink(missing_ok=True)
