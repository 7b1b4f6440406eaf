"""One page of the history for a report, within what PrivateData lets the caller see."""

import time
from typing import Any

from slurm_power.errors import SlurmPowerError
from slurm_power.history.power_series import series
from slurm_power.history.records import Usage
from slurm_power.history.store import Store
from slurm_power.recorder.roll import Roll
from slurm_power.service.access import Access
from slurm_power.wire.messages import PageQuery, PowerQuery, SeriesQuery
from slurm_power.wire.rpc import Caller

_MAX_SERIES_MINUTES = 1440  # The recorder does nothing else while it reads them.


def answer_page(store: Store, access: Access, liveness: Roll, uid: int, query: PageQuery) -> dict[str, Any]:
    """One page of the history for a report."""
    period = store.period(query.since, query.until)
    owner_uid = uid if access.hides("jobs", uid) or access.hides("usage", uid) else None
    hides_nodes = access.hides("events", uid) or access.hides("nodes", uid)
    if query.of == "scope":
        agents = [hello.host for hello, _ in liveness.hellos() if hello.part == "agent"]
        return {
            "now": time.time(),
            "first_record_at": period.first_record_at(),
            "agents": [] if hides_nodes else agents,
            "hides_jobs": owner_uid is not None,
            "hides_nodes": hides_nodes,
        }
    if query.of == "marks":
        events, next_cursor = period.fault_events(query.after, owner_uid, jobs_only=hides_nodes)
        return {"rows": events, "following": next_cursor}
    uids, accounts = set(query.uids), {account.lower() for account in query.accounts}

    def is_wanted(usage: Usage) -> bool:
        is_chosen = (not uids or usage.uid in uids) and (not accounts or usage.account.lower() in accounts)
        return is_chosen and owner_uid in (None, usage.uid)

    attempts, next_cursor = period.attempts(query.after, is_wanted)
    return {"rows": attempts, "following": next_cursor}


def answer_power(store: Store, access: Access, caller: Caller, query: PowerQuery) -> dict[str, Any]:
    if access.hides("nodes", caller.uid):
        raise SlurmPowerError(f"PrivateData keeps the nodes' power from {caller.name}; run this as root")
    return store.power.page(query.first, query.end)


def answer_series(store: Store, access: Access, caller: Caller, query: SeriesQuery) -> dict[str, Any]:
    if access.hides("nodes", caller.uid):
        raise SlurmPowerError(f"PrivateData keeps the nodes' power from {caller.name}")
    minutes = store.power.minutes(max(query.first, query.end - _MAX_SERIES_MINUTES), query.end)
    return {"points": series(minutes, query.device)}
