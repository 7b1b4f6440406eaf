"""Makes the first controller's first config, from the cluster's real nodes."""

from collections import defaultdict

import tomlkit

from slurm_power.setup.site import Site
from slurm_power.slurm import hostlist

_USUAL_BIN_DIRS = ("/usr/bin", "/usr/local/bin", "/bin")


def _commented_out(tables: dict[str, object]) -> str:
    return "".join(f"# {line}".rstrip() + "\n" for line in tomlkit.dumps(tables).splitlines())


def _site_tables(site: Site) -> str:
    document = tomlkit.document()
    document["controller"] = {"hosts": ",".join(site.controllers)}
    if site.shared_folder:
        about = (
            "What a backup controller needs to take over. Every controller must mount it, and root must write there."
        )
        document["paths"] = tomlkit.table().add(tomlkit.comment(about)).add("shared", str(site.shared_folder))
    # Not slurm.conf's path, which differs on configless nodes. Each host's units and command carry that.
    slurm = {}
    if site.bin_dir and site.bin_dir not in _USUAL_BIN_DIRS:
        slurm["bin"] = site.bin_dir
    if site.munge_socket:
        slurm["munge_socket"] = str(site.munge_socket)
    if slurm:
        document["slurm"] = slurm
    return tomlkit.dumps(document)


def _example_tree(site: Site) -> dict[str, object]:
    nodes_by_gpus = defaultdict(list)
    for name, node in site.nodes.items():
        nodes_by_gpus[node.gpus].append(name)
    hardware = [
        {"nodes": hostlist.fold(names), "gpus": gpus, "gpu_max": "700W", "overhead": "2kW"}
        for gpus, names in sorted(nodes_by_gpus.items(), reverse=True)
    ]
    return {"hardware": hardware, "device": [{"name": "rpp1", "budget": "190kW", "nodes": hostlist.fold(site.nodes)}]}


def starter_config(site: Site) -> str:
    return f"""\
# slurm-power's config: the same on every host. Check edits with `slurm-power config check`, and copy them to
# the other hosts with `slurm-power config fetch` there.
version = 1

# off: change nothing. observe: decide and record, but change nothing. enforce: act.
mode = "observe"

{_site_tables(site)}
# What jobs may ask for with --gpu-power. With no max, no job can go above the limit that its GPUs had.
[caps]
# min = "200W"
# max = "700W"

# dimmerd needs the power tree. The nodes and GPU counts are Slurm's; the watts are examples, which only your
# panel schedule and data sheets can replace.
{_commented_out(_example_tree(site))}"""
