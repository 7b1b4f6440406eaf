"""The watchdog's dealings with the jobs on a failed node.

`affected` starts a recovery for each job that a fault has affected. `blame` holds one that causes its own faults or
has restarted too often. `recovery` requeues the job and follows it until it runs, while `placement` reserves its
healthy nodes and boosts it.

`slurm_workarounds` has all that only old Slurm releases need.
"""
