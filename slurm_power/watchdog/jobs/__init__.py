"""The jobs that a fault has hit, and their way to other nodes."""
