"""The prioritizer orders Slurm's pending queue by giving each job a site factor, which Slurm adds to its priority.

`daemon` is the loop, and makes the passes over the queue. In a pass, `observe` turns Slurm's jobs into the
arrays that `policies` score. `decide` turns the scores into updates, and leaves alone
the factors that are somebody else's, which it knows from `state` and the filter. The pass then writes the updates.

`first_factors` lets the job-submit filter give a new job its factor at once.
"""
