"""The one table of job options reaches the plugin, the filter and the agent."""

import subprocess
import sys

from slurm_power.agent.caps import claims
from slurm_power.config.job_options import JOB_OPTIONS, JobOption
from slurm_power.config.schema import Config
from slurm_power.setup import hooks
from slurm_power.setup import hooks as lua

PROLOG = {"SLURM_JOB_ID": "7", "SLURM_JOB_UID": "1"}
FLOOR = JobOption(
    flag="power-floor",
    argument="FLOOR",
    help_text='Never dim below this "floor" (50%, or \\ 300W).',
    parse=str,
    claim_field="asked_floor",
    task_variable="SLURM_POWER_FLOOR_W",
)


def test_a_new_option_reaches_the_plugin_and_the_filter_from_the_table_alone(monkeypatch):
    for module in (hooks, lua):
        monkeypatch.setattr(module, "JOB_OPTIONS", (*JOB_OPTIONS, FLOOR))
    plugin = hooks.compile_plugin("-Werror")
    expected = (FLOOR.flag, FLOOR.help_text, FLOOR.task_variable, FLOOR.step_variable, "gpupower_power_floor")
    assert [text for text in expected if f"{text}\0".encode() not in plugin] == []
    assert "_SLURM_SPANK_OPTION_gpupower_power_floor" in lua.render_filter(Config())


def test_each_option_reaches_the_claim_under_either_name_and_through_a_step():
    for option in JOB_OPTIONS:
        from_step = claims.options_in_task(claims.options_for_task({option.hook_copy_variable: "text"}))
        for variables in ({option.hook_variable: "text"}, {option.hook_copy_variable: "text"}, from_step):
            claim = claims.claim_from(claims.prolog_variables(PROLOG | variables), "n1")
            assert getattr(claim, option.claim_field) == "text"


def test_the_names_and_the_order_that_an_installed_plugin_uses_stay():
    assert [(option.hook_variable, option.hook_copy_variable, option.task_variable) for option in JOB_OPTIONS[:2]] == [
        ("SPANK__SLURM_SPANK_OPTION_gpupower_gpu_power", "SPANK_gpupower_gpu_power", "SLURM_POWER_CAP_W"),
        ("SPANK__SLURM_SPANK_OPTION_gpupower_power_tier", "SPANK_gpupower_power_tier", "SLURM_POWER_TIER"),
    ]


def test_the_table_adds_no_import_to_the_prolog():
    code = "import sys; old = set(sys.modules); import slurm_power.config.job_options; print(*set(sys.modules) - old)"
    imported = subprocess.check_output([sys.executable, "-I", "-c", code], text=True).split()
    assert {name.split(".")[0] for name in imported} == {"slurm_power"}
