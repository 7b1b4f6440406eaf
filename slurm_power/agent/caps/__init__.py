"""Which jobs hold the node's GPUs, and the limits that follow.

A prolog makes a claim (`claims`), which is kept in the node's `state`. `node` takes the lock and runs one `reconcile`
pass for each change: that reads the GPUs, adds to the jobs' usage, asks `limits` what each should have, and sets it.
`unclaimed_jobs` makes the claims of jobs that had no prolog.
"""
