"""The watchdog's dealings with nodes.

`incident` turns findings into incidents and drains. `return_to_service` tries remedies, and resumes a repaired node.

A node that falls silent sends no finding. `liveness` notices the silence, `probes` has slurmd tried by us and by other
nodes, and `dead` makes a finding of the result. It marks the node DOWN once the node's jobs cannot write any more,
which may take a fence to power it off.
"""
