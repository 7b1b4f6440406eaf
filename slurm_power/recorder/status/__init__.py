"""The overview that `status`, `top` and `web` show.

`model` defines it. `cache` keeps the latest data from the daemons and Slurm in memory, and `liveness` tracks which
agents and daemons are alive. `build` turns those into an overview for one caller, and `problems` words what is wrong.
"""
