"""A private, real Slurm cluster on loopback, with emulated GPUs, kernel logs, meters and BMCs.

`layout` describes a lab, its folder and what the host must have. `cluster` starts, uses and stops a lab: it has `build`
write the folder, and then starts `service_manager`, the parent of all the lab's `services`. The emulated hardware is
`gpu_board` (with nvml.c), `redfish` and network.c. `faults` breaks and repairs a node, and `hardware` says what each
fault does. `train` is a job to run in a lab, and `reset` stands in for `nvidia-smi --gpu-reset`.
"""
