"""The only access to NVML.

`driver` is what callers use: it runs `nvml` as a child process, with a deadline for each request. `records` has the
readings that come back, and `numbering` finds the GPUs that Slurm means by a job's GPU numbers.
"""
