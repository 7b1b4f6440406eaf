"""Changes to a lab's prolog and epilog that last for one block."""

from contextlib import contextmanager

from slurm_power.lab import cluster
from slurm_power.setup.files import build_library


@contextmanager
def hook_beginning_with(site, kind, line):
    hook = site.lab.etc / "slurm-power" / kind
    real = hook.read_text()
    hook.write_text(real.replace("\n", f"\n{line}\n", 1))
    try:
        yield
    finally:
        hook.write_text(real)


def no_hook(site, kind):
    return hook_beginning_with(site, kind, "exit 0")


def logging_hook(site, kind, log):
    return hook_beginning_with(site, kind, f"echo {kind} $SLURM_JOB_ID >> {log}")


def _restart_slurmds(site):
    """slurmd looks at its plugins only when it starts."""
    for node in site.lab.spec.node_names:
        site.cli("lab", "kill", f"slurmd:{node}")
        cluster.start(site.lab, f"slurmd:{node}")


@contextmanager
def other_plugin_with(site, kind):
    """A SPANK plugin with a prolog or an epilog of its own. slurmd then hides all options from that kind of script."""
    source, plugstack = site.folder / "other.c", site.lab.etc / "plugstack.conf"
    source.write_text(
        "#include <slurm/spank.h>\nSPANK_PLUGIN(other, 1)\n"
        f"int slurm_spank_job_{kind}(spank_t spank, int argc, char **argv) {{ return 0; }}\n"
    )
    build_library(source, source.with_suffix(".so"))
    plain = plugstack.read_text()
    plugstack.write_text(f"{plain}required {source.with_suffix('.so')}\n")
    try:
        _restart_slurmds(site)
        yield
    finally:
        plugstack.write_text(plain)
        _restart_slurmds(site)
