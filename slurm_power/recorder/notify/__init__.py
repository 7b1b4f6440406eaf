"""Sends events to webhooks, Slack, PagerDuty and Alertmanager.

`senders` runs a thread for each target. The thread reads new events from the history into the target's `backlog`,
and sends each message with `post`.
"""
