"""The probes, which read the node's hardware and return the symptoms that they see.

`symptoms` has what a probe returns. `runner` builds the probes that the config asks for, and runs each in a
thread. The probes are `gpu_health` (which keeps `gpu_history`), `host`,
and the site's commands, which `program` runs. health/monitor.py collects their results.
"""
