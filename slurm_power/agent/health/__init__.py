"""The node's side of the watchdog."""
