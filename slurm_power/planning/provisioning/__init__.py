"""`slurm-power plan`: finds the cap that gets the most throughput out of a power budget.

`options` turns the command line into a problem, which holds a model of the `site`. `search` tries caps, and asks
`packing` how many GPUs fit at each. `summary` and `config_lines` present the plan.
"""
