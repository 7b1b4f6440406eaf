"""Warns of settings that would let GPUs run above a static cap that was worked out for all of them. No I/O."""

from collections.abc import Collection, Iterator

from slurm_power.config.schema import Config
from slurm_power.slurm import hostlist


def find_uncapped_warnings(config: Config, nodes: Collection[str], cap_w: int) -> Iterator[str]:
    nodes = [node for node in nodes if (kind := config.tree.hardware[node]).gpus and kind.gpu_max > cap_w]
    partition_sets = [(), *(override.partitions for override in config.override if override.partitions)]
    unenforced = [
        node
        for node in nodes
        if any(config.mode_of("caps", node, partitions) != "enforce" for partitions in partition_sets)
    ]
    # A site that enforces nothing yet knows that.
    if unenforced and "enforce" in (config.mode, *(override.mode for override in config.override)):
        names = hostlist.fold(unenforced)
        yield f"{cap_w} W counts on every GPU being capped, but caps are not always enforced on {names}"
    if higher_w := [rule.max for rule in config.caps.rule if nodes and rule.max and rule.max > cap_w]:
        yield f"a [[caps.rule]] lets some jobs ask for {max(higher_w):g} W; for a static cap, lower it to {cap_w} W too"
