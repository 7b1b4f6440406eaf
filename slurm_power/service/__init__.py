"""What the daemons share.

`daemon` is the main loop, with signals, config reloads and systemd's notifications; `logs` sets up its log. `leader`
chooses which controller acts, with the help of `hosts`. `pause` and `queue_positions` are state that several daemons
read, in the `shared` folder. `access` says who may see and change what. `metrics` describes a metric, and `exporter`
serves them over `wsgi`. `job_relay` and `plugin_watch` are tasks that run in more than one daemon.
"""
