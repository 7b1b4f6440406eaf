"""A test message, sent the way that the recorder sends."""

import time

from msgspec.structs import replace

from slurm_power.config.notify import Notify
from slurm_power.history.records import Event
from slurm_power.recorder.notify.backlog import Message
from slurm_power.recorder.notify.post import Failure, post


def send_test(target: Notify) -> Failure | None:
    """Where it opens an alert, it also resolves it."""
    event, now = Event(kind="test", summary=f"a test of the target {target.name}; nothing is wrong"), time.time()
    message = Message(
        status="firing" if target.can_page else "notice",
        key=f"test/{event.id}",
        severity=target.lowest_severity,
        event=event,
        opened_at=now,
        queued_at=now,
    )
    if (failure := post(target, [message])) or not target.can_page:
        return failure
    failure = post(target, [replace(message, status="resolved", ended_by=event)])
    return failure and Failure(f"the test alert is still open, since its resolve failed: {failure.cause}")
