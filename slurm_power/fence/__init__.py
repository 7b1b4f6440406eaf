"""Powers a node off and reads that back, so that its jobs are known to have stopped.

`power` is the entry point. It chooses the node's switch: `redfish` for a BMC, or `commands` for a program.
"""
