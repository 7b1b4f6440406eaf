from slurm_power.slurm.records import JobId, JobRequest

NOW = 100_000


def job(raw, minutes=60, gpus=1, state="PENDING", ids=None, **others):
    fields = {"name": "", "partitions": ("p",), "priority": 1, "submitted_at": NOW, "eligible_at": NOW}
    fields |= {"started_at": None, "time_limit_s": minutes and minutes * 60}
    return JobRequest(id=JobId(raw=raw, **ids or {}), state=state, gpus=gpus, **fields | others)
