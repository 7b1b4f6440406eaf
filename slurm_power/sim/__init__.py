"""Simulators that run the daemons' own decision code: `power` runs dimmerd, and `queue` the prioritizer."""
