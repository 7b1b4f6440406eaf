"""The prioritizer orders Slurm's pending queue by giving each job a site factor, which Slurm adds to its priority.

`daemon` is the loop, and `passes` makes one pass over the queue. In a pass, `observe` turns Slurm's jobs into the
arrays that `policies` score, with run times from `predict`. `decide` turns the scores into updates, and leaves alone
the factors that are somebody else's, which it knows from `state` and `filter_notes`. The pass then writes the updates.

`first_factors` lets the job-submit filter give a new job its factor at once.
"""
