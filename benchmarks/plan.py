"""How long `plan` takes on a hall of 83,000 GPUs, beside packing the hall at every cap."""

import sys
import time

from big_hall import NODES, tree_toml

from slurm_power.config.load import parse_config
from slurm_power.planning.provisioning.search import CapPlan
from slurm_power.planning.provisioning.site import PlanOptions, Site
from slurm_power.planning.provisioning.summary import summarize

TARGET_S = 10
CURVES = {"curves": ("pt_*", "ft_*"), "scale_to_w": 700}
CASES = {
    "new nodes": PlanOptions(**CURVES),
    "installed nodes, some idle": PlanOptions(**CURVES, is_installed=True, idle_w=900),
}


def main() -> bool:
    config, is_met = parse_config(tree_toml(NODES)), True
    for name, options in CASES.items():
        began_s = time.perf_counter()
        plan = CapPlan(Site(options, config))
        summarize([plan])
        plan_s = time.perf_counter() - began_s
        began_s = time.perf_counter()
        most = max(plan.at(cap_w).throughput for cap_w in plan.caps_w)
        every_s = time.perf_counter() - began_s
        agrees = abs(most - plan.best.throughput) < 1e-6
        print(
            f"{name}: {plan.best.cap_w} W in {plan_s:.1f} s; the other caps take {every_s:.1f} s; they agree: {agrees}"
        )
        is_met &= agrees and plan_s < TARGET_S
    return is_met


if __name__ == "__main__":
    sys.exit(not main())
