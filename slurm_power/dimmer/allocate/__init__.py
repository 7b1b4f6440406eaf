"""Decides how the available watts are shared among jobs."""
