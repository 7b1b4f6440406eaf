"""The one process on a node that sets GPU limits and watches health, and the hooks that call it.

`daemon` starts the threads. `caps` decides and sets each GPU's limit. `health` reports faults to the watchdog, from the
kernel log and from `probes`; to follow a GPU fault, start at health/__init__.py.

Slurm's prolog and epilog run `hook`, which asks the agent over its socket, or with no agent does the work in
`standalone`. `run_notes` and `late_prolog` make up for a prolog that Slurm 22.05 skips. The helpers are `steps` (the
jobs' processes), `last_good` (a copy of the config) and `reset_helper`.
"""
