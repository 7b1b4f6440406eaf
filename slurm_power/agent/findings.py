"""From a verdict to the finding that the watchdog gets. No I/O."""

from slurm_power.agent.caps.node import View
from slurm_power.faults.log_parser import MAX_EVIDENCE_CHARS
from slurm_power.faults.verdict import Verdict
from slurm_power.gpu.records import Gpu
from slurm_power.wire.messages import Finding


def finding_of(node: str, verdict: Verdict, gpu: Gpu | None, evidence: str, view: View, now: float) -> Finding:
    return Finding(
        node=node,
        time=now,
        code=verdict.code,
        meaning=verdict.meaning,
        action=verdict.action,
        remedy=verdict.remedy,
        advice=verdict.advice,
        evidence=evidence[:MAX_EVIDENCE_CHARS],
        # With no telling which GPU it was, any job may be on it.
        is_node_wide=verdict.is_node_wide or gpu is None,
        gpu_index=gpu.index if gpu else None,
        gpu_uuid=gpu.uuid if gpu else None,
        gpu_serial=gpu.serial if gpu else None,
        pci=gpu.pci if gpu else None,
        attempts={c.usage.job_id: c.usage.attempt for c in view.claims if gpu and gpu.uuid in c.usage.gpus},
        node_attempts={c.usage.job_id: c.usage.attempt for c in view.claims if c.usage.gpus},
    )
