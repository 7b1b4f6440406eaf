"""Turns a `Snapshot` into a `Plan`, which has a cap for each job.

`decide` works out how many watts each rating has for its jobs, and how fast caps may move. `fair_share` shares those
watts evenly within each tier. Among jobs that have throughput curves, `curves` then moves watts to those that gain
most, by the tables in `marginal_throughput`.
"""
