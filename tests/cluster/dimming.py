"""Steps that the tests of dimmerd share."""

from slurm_power.dimmer.controller import SavedState
from slurm_power.files import StateFile
from slurm_power.lab.layout import NODE_DRAW_W
from tests.cluster.site import TRAIN


def save_proof(site, state="slurm-power"):
    """As an earlier run of dimmerd leaves it. Proving a meter takes a minute, which one slow test spends."""
    path = site.lab.folder / "state" / state / "dimmerd/keepsake.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    proven_w = {panel: NODE_DRAW_W * len(nodes) for panel, nodes in site.lab.spec.panels.items()}
    StateFile(path, SavedState, SavedState).save(SavedState(proven_overhead_w=proven_w))


def prove_meters(site):
    site.cli("lab", "kill", "dimmerd")
    save_proof(site)
    site.start_dimmerd()


def curtail(site, to="70%", *more):
    (curtailment,) = site.json("curtail", "rpp1", "--to", to, *more)["curtailments"]
    return curtailment


def even_cap_w(site, *nodes):
    limits_w = set(site.limits_w(*nodes))
    return max(limits_w) if len(limits_w) == 1 and max(limits_w) < 700 else None


def training(site, *options):
    job_id = site.start("--gres=gpu:4", *options, script=TRAIN)
    site.wait_output(job_id, "step 10:")
    return job_id


def limits_during(site, job_id, checkpoints, *nodes):
    """Every limit seen while the job writes that many more. One takes a second or more."""
    seen_w, last = set(), site.output(job_id).count("checkpoint") + checkpoints
    site.until(
        "more checkpoints",
        lambda: seen_w.update(site.limits_w(*nodes)) or site.output(job_id).count("checkpoint") > last,
    )
    return seen_w
