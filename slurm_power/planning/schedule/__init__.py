"""Reads a facility's panel schedule into config tables."""
