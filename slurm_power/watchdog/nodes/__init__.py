"""From a fault or a silence to a drain, and back to service."""
