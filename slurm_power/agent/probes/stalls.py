"""Tells a driver that hangs from one that a job is holding up. No I/O.

While a job pins host memory, the driver answers nobody: 700 GB have taken 12 minutes.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from slurm_power.agent.caps.state import Claim
from slurm_power.agent.probes.symptoms import Outcome

_CODE = "nvml-hang"


@dataclass
class _Silence:
    began_at: float
    suspects: set[tuple[int, int]]  # jobs' runs
    excused_s: float = 0


class Stalls:
    def __init__(self) -> None:
        self._silences: dict[str, _Silence] = {}  # by the probe that NVML does not answer

    def allow_for(
        self, probe: str, outcome: Outcome, claims: Iterable[Claim], asked_at: float, stall_s: float
    ) -> Outcome:
        """Only the jobs that were there when the silence began excuse it, or a stream of new ones would for ever.

        The usual time follows their end: a job that is cancelled ends with its stall, before NVML has answered.
        """
        if not any(symptom.verdict.code == _CODE for symptom in outcome.symptoms):
            self._silences.pop(probe, None)
            return outcome
        started_at = {(claim.usage.job_id, claim.usage.attempt): claim.usage.started_at for claim in claims}
        present = {run for run, at in started_at.items() if at <= asked_at}
        silence = self._silences.setdefault(probe, _Silence(asked_at, present))
        excused_s = silence.excused_s
        if not silence.suspects.isdisjoint(started_at):
            excused_s, silence.excused_s = stall_s, asked_at - silence.began_at
        symptoms = [
            s.lasting(max(s.confirm_s, min(stall_s, excused_s + s.confirm_s))) if s.verdict.code == _CODE else s
            for s in outcome.symptoms
        ]
        return outcome._replace(symptoms=symptoms)
