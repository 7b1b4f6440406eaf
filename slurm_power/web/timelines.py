"""Events as the page gets them, and incidents as timelines. No I/O."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

EventJson = Mapping[str, Any]  # as `events --json` has it

# Details are never passed on whole: for root they hold lines of the kernel log.
_PUBLIC_FIELDS = ("time", "kind", "severity", "node", "job", "event", "summary")


def public_fields(event: EventJson) -> dict[str, Any]:
    return {key: event.get(key) for key in _PUBLIC_FIELDS}


def _report(events: Sequence[EventJson]) -> EventJson | None:
    """The event that the watchdog keeps up to date with the whole incident."""
    return next((event for event in reversed(events) if "stages" in event["details"]), None)


def headline(events: Sequence[EventJson]) -> dict[str, Any]:
    """Summarise one incident from its events, which come oldest first."""
    first, report = events[0], _report(events)
    details = report["details"] if report else {}
    stages = details.get("stages", {})
    subject = details.get("subject") if details.get("gpu_index") is None else f"gpu{details['gpu_index']}"
    what = " ".join(filter(None, (details.get("code"), subject, details.get("meaning"))))
    return {
        "event": first["event"],
        "node": first["node"],
        "what": what or first["details"].get("cause") or first["summary"],
        "since": min(first["time"], report["time"] - (stages.get("drained_s") or 0)) if report else first["time"],
        "returned_at": next((event["time"] for event in events if event["kind"] == "undrain"), None),
        "restarted_s": stages.get("restarted_s"),
    }


def headlines(events: Iterable[EventJson]) -> list[dict[str, Any]]:
    """One for each incident, newest first."""
    by_number = defaultdict(list)
    for event in events:
        by_number[event["event"]].append(event)
    return [headline(by_number[number]) for number in sorted(by_number, reverse=True)]


def timeline(events: Sequence[EventJson]) -> dict[str, Any]:
    head, report = headline(events), _report(events)
    steps = [public_fields(event) for event in events]
    details = report["details"] if report else {}
    if report:
        # The fault has no event of its own.
        seen_s = details["stages"].get("detected_s")
        seen = "" if seen_s is None else f"; the watchdog knew after {seen_s:g} s"
        fault = {"time": head["since"], "kind": "fault", "severity": "warning", "summary": head["what"] + seen}
        steps.insert(0, public_fields(fault))
    return head | {"steps": steps, **{key: details.get(key) for key in ("advice", "next", "gpu_serial", "pci")}}
