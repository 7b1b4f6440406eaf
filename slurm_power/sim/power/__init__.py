"""The power twin: a model of a hall, for comparing dimmerd with other ways of capping it.

`hall` is the power tree, and `jobs` schedules jobs on it, whose load may follow a recorded `trace`. `twin` then
runs each strategy on those jobs, one second at a time: the real controller in `dimmer`, and the `baselines`. They act
on the GPUs and meters in `hardware`, and are judged by `breakers` and against the `optimum`. `summary` and `plot`
present the results.
"""
