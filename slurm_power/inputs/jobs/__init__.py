"""Job histories as sites and researchers keep them.

`sacct` turns Slurm's accounting into a table. `layouts` finds a file's layout, and reads its columns into batches.
`read` keeps the finished GPU jobs, as the trace that the queue simulator replays. `attempts` reads sacct's batches for
the reliability report, which needs every run with its nodes.
"""
