"""What the daemons share.

`daemon` is the main loop, with its log, signals, config reloads, systemd's notifications and check of the SPANK plugin.
`leader` chooses which controller acts, with the help of `hosts`. `shared` and `pause` are state in the shared folder.
`access` says who may see and change what. `metrics` describes a metric, and `exporter` serves them over `wsgi`.
`job_relay` calls Slurm for wrapped jobs.
"""
