"""All that the suite asks of Slurm.

`client.Slurm` is the one client. It runs Slurm's commands, and for a few calls it can use `pyslurm_backend` instead.
It returns the types in `records`, which `parse_text` and `parse_json` build from each release's output.

`reservations`, `dependencies`, `accounting`, `node_summaries`, `own_job`, `slurmd` and `gres` each cover one
topic, and take the client as their first argument. `hostlist` and `plugin` need no client.
"""
