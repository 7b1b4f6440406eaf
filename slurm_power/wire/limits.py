"""Limits that commands need at start-up. They are not in `messages`, which is slow to import."""

MAX_EVENTS = 10_000  # in one response
REQUEUE_REQUEST_LASTS_S = 30.0  # A request to requeue a job that still runs lapses unless it is repeated.
