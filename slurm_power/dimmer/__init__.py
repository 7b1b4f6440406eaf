"""dimmerd: keeps every device of the power tree under its budget, by leasing power caps to the GPUs.

`Controller.tick` is where a meter reading becomes a cap:

1. `estimate` turns the meters' readings and the agents' reports into a `Snapshot`.
2. `decide` turns that into a `Plan`, which has a cap for each job. The caps go to the agents as leases.
3. `load_shedding` holds nodes and requeues jobs where the lowest caps are not enough.
4. `events` and `reporting` show the decision as events, status, metrics and history.

Read `model` first, for the types that these steps exchange, and then `controller`. `arrays` and `curve_tables` hold
the config as arrays. `daemon` adds the sockets, the clocks and Slurm, and `curtail` the budgets that an admin lowers.

Five words recur:

- A *lease* lets a GPU run at some cap for a few seconds. On the node, agent/caps/limits.py applies it.
- A *rating* is one limit of a device: its watts or one phase's amps, perhaps with another feed lost.
- *Overhead* is all of a rating's draw that is not a GPU.
- A *load* is a set of GPUs that must get the same cap. It is usually one job.
- A *dry run* is the decision that would be made if the nodes in observe mode were enforced.
"""
