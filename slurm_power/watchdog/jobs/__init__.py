"""The watchdog's dealings with the jobs on a failed node.

`evidence` tells whether a fault has affected a job, and `affected` starts a recovery for each such job. `blame` holds
one that causes its own faults or has restarted too often. `recovery` requeues the job and follows it until it runs,
while `placement` reserves its healthy nodes and boosts it, and `dependents` looks after the jobs that wait for it.

`slurm_workarounds` has all that only old Slurm releases need. `self_requeues` stands apart from faults: it spares a
job that requeues itself Slurm's delay.
"""
