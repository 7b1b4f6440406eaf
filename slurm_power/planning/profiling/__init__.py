"""`slurm-power profile`: measures a job's throughput and draw, by running it at several caps.

`sweep` submits a job for each cap, follows it as a `trial`, and keeps its records on disk, so that an interrupted
profile can go on. `curve` chooses the caps, and turns the trials into the result.
"""
