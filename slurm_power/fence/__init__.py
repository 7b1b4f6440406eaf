"""Powers a node off and reads that back, so that its jobs are known to have stopped."""
