"""`slurm-power plan`: finds the cap that gets the most throughput out of a power budget.

`site` turns the options into groups of nodes and the limits on them. `search` tries caps, and finds how many GPUs fit
at each. `summary` presents the plan as JSON and config lines.
"""
