"""A private, real Slurm cluster on loopback, with emulated GPUs, kernel logs, meters and BMCs.

`layout` describes a lab and its folder, and `machine` what the host must have. `cluster` starts and stops a lab: it has
`build` write the folder (with `configs`), and then starts `service_manager`, the parent of all the lab's `services`.
The emulated hardware is `gpu_board` (with nvml.c), `sysfs`, `redfish` and `network` (with network.c). `faults` breaks
and repairs a node, and `hardware` says what each fault does. `user` runs commands in a lab, `train` is a job to run
there, and `reset` stands in for `nvidia-smi --gpu-reset`.
"""
