"""Offline tools for planning and checking a power budget, a package for each command.

`profiling` measures a job's curve, and `provisioning` finds the best cap from it. `schedule` imports a power tree,
`calibration` checks its readings against a meter, and `headroom` finds its spare power.
"""
