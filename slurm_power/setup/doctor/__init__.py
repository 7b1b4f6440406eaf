"""`slurm-power doctor`: finds what would silently break an installation, and gives the fix for each problem.

`run` lists the checks and runs them. Each takes a `CheckContext` and yields a `CheckResult` (both in `results`) for
whatever it finds. They are grouped by what they look at: `host`, `cluster` and `endpoints`.
`hardware` is the separate `doctor --hardware`. Only its `--try-cap` changes anything.
"""
