"""The node's side of the watchdog: it reports faults, and keeps the node's jobs from running twice.

From a GPU fault to the watchdog, in reading order:

    monitor      the loop; `Monitor.update` calls the rest
    kernel_log   reads new lines, which slurm_power/faults parses
    checks       collects the results of the probes in agent/probes
    findings     turns a line or a symptom into a Finding, and holds back repeats
    heartbeat    sends findings and heartbeats, and keeps the watchdog's replies

`ended_scripts` spares the jobs that ended before a fault, `diagnostics` collects evidence, and `reset` resets GPUs.

Around a node that is cut off or DOWN: `isolation` decides to suspend its jobs, `suspension` sends the signals, and
`old_runs` kills or resumes them afterwards. `stranded_steps`, `missed_jobs` and `skipped_prologs` each work around
one way in which Slurm mishandles a job that is restarted.
"""
