"""`slurm-power profile`: measures a job's throughput and draw, by running it at several caps.

`options` chooses the caps. `sweep` submits a job for each and follows it as a `trial`. `curve` turns the trials into
the result, and `run_store` keeps both on disk, so that an interrupted profile can go on.
"""
