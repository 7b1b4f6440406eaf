"""The probes, and what is made of their readings."""
