"""Replays a history of jobs under the prioritizer's own policies.

`workload` fits a recorded or generated trace to a cluster. `replay` plays the scheduler: it ranks the waiting jobs,
places them on `machines`, and fills gaps by `backfill`. `results` measures and draws each policy's replay.
"""
