"""Fault codes: what each one means, what is done about it, and how the kernel log shows it.

`rules` is the one table of codes. `log_parser` strips each kernel log line of its prefix and hands it to `nvidia` or
`linux`, which return a LogMatch; `rule_for` gives the Rule for that. `log_parser` also sums up a saved log.
On a node, agent/health/findings.py turns a Rule into the Finding that the watchdog gets.
"""
