"""The power twin: a model of a hall, for comparing dimmerd with other ways of capping it.

`hall` has the power tree and its jobs, whose load may follow a recorded `trace`. `twin` runs each of the `strategies`
on the `hardware`, one second at a time, and judges it against the `optimum`. `results` presents the outcome.
"""
