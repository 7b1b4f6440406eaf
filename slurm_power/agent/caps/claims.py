"""Claims: made from a prolog's environment, and checked against Slurm when an epilog may have been missed."""

import time
from collections.abc import Collection, Mapping
from pathlib import Path

from slurm_power.agent.caps.state import Claim
from slurm_power.agent.steps import find_steps
from slurm_power.config.schema import Config
from slurm_power.errors import SlurmPowerError
from slurm_power.history.records import Usage
from slurm_power.slurm.commands import Slurm
from slurm_power.slurm.parse import SlurmError
from slurm_power.text import quoted

_OPTION = "SPANK__SLURM_SPANK_OPTION_gpupower_"
# The plugin's copy, since slurmd hides the option itself where another plugin has a prolog or an epilog.
_COPY = "SPANK_gpupower_"
_OPTIONS = ("gpu_power", "power_tier")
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


def asked_in(environment: Mapping[str, str], option: str) -> str | None:
    text = environment.get(_OPTION + option, environment.get(_COPY + option))
    return None if text is None else text[:64].encode(errors="replace").decode()


def options_in_task(environment: Mapping[str, str]) -> dict[str, str]:
    """The job's options under the names that a prolog has for them."""
    names = (_OPTION + option for option in _OPTIONS)
    return {name: environment[f"SLURM_{name}"] for name in names if f"SLURM_{name}" in environment}


def options_for_task(environment: Mapping[str, str]) -> dict[str, str]:
    """The options in a hook's environment, under the names by which a step inherits them."""
    asked = {option: asked_in(environment, option) for option in _OPTIONS}
    return {f"SLURM_{_OPTION}{option}": text for option, text in asked.items() if text is not None}


def prolog_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """All that `claim_from` may read."""
    others = {"CUDA_VISIBLE_DEVICES", *(prefix + option for prefix in (_OPTION, _COPY) for option in _OPTIONS)}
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
    return Claim(
        usage=usage,
        het_id=_integer(environment, "SLURM_HET_JOB_ID", "0") or None,
        partition=environment.get("SLURM_JOB_PARTITION", ""),
        account=account,
        qos=environment.get("SLURM_JOB_QOS"),
        asked_power=asked_in(environment, "gpu_power"),
        asked_tier=asked_in(environment, "power_tier"),
        positions=environment.get("SLURM_JOB_GPUS", ""),
        visible_devices=environment.get("CUDA_VISIBLE_DEVICES", ""),
        slurm_conf=environment.get("SLURM_CONF", ""),
    )


def is_repeat(claim: Claim, earlier: Claim) -> bool:
    """Whether both come from one run of the prolog. The id alone does not tell: Slurm reuses ids."""

    def request(of: Claim) -> tuple[object, ...]:
        return of.usage.attempt, of.usage.uid, of.positions, of.asked_power, of.asked_tier, of.partition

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
        job = slurm_for(claim, config).statuses([claim.usage.job_id]).get(claim.usage.job_id)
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
            job = slurm_for(claim, config).statuses([usage.job_id]).get(usage.job_id)
        except SlurmError:
            break  # With no answer, a job counts as running.
        if not (job and job.is_on(usage.node)):
            over.append(claim)
    return over
