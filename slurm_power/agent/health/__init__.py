"""The node's side of the watchdog: it reports faults, and stops a job's old run once it restarts elsewhere.

From a GPU fault to the watchdog, in reading order:

    monitor      the loop, which calls the rest and collects the results of the probes in agent/probes
    kernel_log   reads new lines, which slurm_power/faults parses
    findings     turns a line or a symptom into a Finding, and holds back repeats
    heartbeat    sends findings, diagnostics and heartbeats, and keeps the watchdog's replies

`reset` resets GPUs. When the node is cut off: `isolation` suspends its jobs, and
`old_runs` kills or resumes them afterwards. `missed_jobs` gets a restarted job its prolog.
"""
