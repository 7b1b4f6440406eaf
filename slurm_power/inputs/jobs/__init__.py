"""Job histories as sites and researchers keep them.

`sacct` and `sacct_json` turn Slurm's accounting into tables. `layouts` finds a file's layout, and reads its columns
into batches. `read` keeps the finished GPU jobs, as the `trace` that the queue simulator replays. `attempts` reads
the same batches for the reliability report, which needs every run with its nodes.
"""
