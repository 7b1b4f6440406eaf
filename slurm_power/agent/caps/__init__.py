"""Which jobs hold the node's GPUs, and the limits that follow."""
