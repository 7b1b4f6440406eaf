"""What runs inside a user's job: the wrapper `slurm-power run`, its Python `api`, `checkpoint` and `smoother`.

The wrapper does three things in turn:

1. Start the command. `run` reads the `environment`, creates the `folder` that it shares with the program's `api`,
   and starts the `child` under a `subreaper`. The command waits for these modules, so they import nothing slow.
2. Supervise it. `supervisor` follows Slurm and our daemons through `slurm_link`, and asks for
   checkpoints when `policy` says so. `hang` looks for a hang in the readings that `probe` takes.
3. Decide at its end. `ending` finds out why the command ended, records that in `attempts`, and requeues the job if
   `policy` allows. `folder` also sweeps up after wrappers that were killed before they could do so.
"""
