"""How agents, daemons and commands communicate.

`messages` and `status` define what is sent, and `limits` and `isolation` the numbers that both ends rely on.
Agents and daemons use `sockets`: ZeroMQ, encrypted with the cluster `key`.
`spooled_sender` adds delivery that survives an outage.
Commands and jobs use `rpc`, and prove who they are with `munge` or `tokens`. `sealed` encrypts a secret response.
"""
