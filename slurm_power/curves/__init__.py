"""Throughput against power cap.

`curve` is one workload's. `measured` has the built-in curves, `sheet` reads them from CSV files, and `mix` finds the
curves that a user names and weighs them.
"""
