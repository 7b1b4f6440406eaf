"""The overview that `status`, `top` and `web` show.

`model` defines it. `liveness` tracks which agents and daemons are alive. `cache` keeps the latest data from the
daemons and Slurm, and turns it into an overview for one caller. `problems` words what is wrong.
"""
