"""Reads a facility's panel schedule into config tables.

`rows` reads each row's cells, and turns ratings into continuous limits. `tables` joins the rows into devices, checks
the tree, and writes it as TOML.
"""
