"""The watchdog drains a failing node, gets its jobs running again elsewhere, and returns the node once it is repaired.

A *finding* is an agent's report of one fault. An *incident* is one node's trouble, from its first finding until it is
back in service. A *recovery* is one job's way from that node to running again. `journal` defines and stores them.

    a finding becomes an incident     nodes.incident.add_finding
    an incident becomes a drain       nodes.incident.drain
    a silent node counts as dead      nodes.dead.find_dead_nodes, and mark_dead_nodes_down
    a job gets a recovery             jobs.affected.start_recoveries
    a recovery becomes a requeue      jobs.recovery.RecoveryStep._requeue_if_safe
    the node returns to service       nodes.return_to_service.advance

`daemon` is the loop. Each turn, `listener` receives the agents' messages, `observe` reads Slurm, `decide` calls the
functions above with no I/O, the journal is saved, and `apply` sends the commands to Slurm. The deciding functions
share a `cycle.Cycle`, and `rate_limits` holds them back when many nodes fail at once.

People see the results through `events` (also status and metrics) and `rpc` (`slurm-power node` and `release`).
"""
