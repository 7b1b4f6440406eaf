"""The lab's part of one host of the Docker cluster: the emulated hardware, and a service manager.

Usage: python -m slurm_power.lab.container hardware | controller | NODE
"""

import sys

from slurm_power.lab.build import build_hardware
from slurm_power.lab.layout import Lab, LabSpec
from slurm_power.lab.service_manager import ServiceManager

METER_PORT = 8000


def main(host: str) -> None:
    lab = Lab()
    if host == "hardware":
        spec = LabSpec(
            in_containers=True, has_fence=False, ports={"meters": METER_PORT}, run_dir=str(lab.folder / "run")
        )
        build_hardware(lab, spec)
    else:
        ServiceManager(lab, node=None if host == "controller" else host).run()


if __name__ == "__main__":
    main(sys.argv[1])
