"""The rendered filter under each Lua that Slurm may be built with."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slurm_power.agent.caps.limits import GpuRange, grant
from slurm_power.agent.caps.state import Claim
from slurm_power.config.load import parse_config
from slurm_power.history.records import Usage
from slurm_power.setup.hooks import render_filter

LUAS = ["lua5.1", "lua5.2", "lua5.3", "lua5.4"]
RULES = """mode = "enforce"
[caps]
min = 200
max = 700
[[caps.rule]]
partition = "debug"
max = 400
default = "75%"
[[caps.rule]]
qos = ["Low", "idle"]
min = 450
default_tier = "flexible"
[[caps.rule]]
account = "big"
partition = "gpu"
default_tier = "critical"
"""
HARNESS = """
local function say(...) print(string.format(...)) end
slurm = { SUCCESS = 0, log_user = say, log_info = say }
function slurm_job_submit(job) %s end
function slurm_job_modify() return 0 end
assert(pcall(dofile, "%s"))
io, os, dofile, loadfile, require = nil -- A job must cost no I/O and no process.
local job = { spank_job_env = {}, spank_job_env_size = 0, tres_per_node = "gres:gpu:1" }
for i = 1, #arg, 2 do
    if arg[i]:find("power") then
        job.spank_job_env[job.spank_job_env_size] = "_SLURM_SPANK_OPTION_gpupower_" .. arg[i] .. "=" .. arg[i + 1]
        job.spank_job_env_size = job.spank_job_env_size + 1
    else
        job[arg[i]] = arg[i + 1]
    end
end
print(slurm_job_submit(job, { debug = { flag_default = 0 }, gpu = { flag_default = 1 } }, 1000), job.admin_comment)
"""


def submit(folder, lua, config=RULES, site="return 0", **job):
    (folder / "filter.lua").write_text(render_filter(parse_config(config)))
    (folder / "main.lua").write_text(HARNESS % (site, folder / "filter.lua"))
    words = [word for pair in job.items() if pair[1] is not None for word in pair]
    done = subprocess.run([lua, folder / "main.lua", *words], capture_output=True, text=True, check=True)
    *said, last = done.stdout.splitlines()
    status, comment = last.split("\t")
    return int(status), "".join(said), comment


@pytest.mark.parametrize("lua", LUAS)
class TestEachLua:
    @pytest.mark.parametrize(
        ("job", "message"),
        [
            ({"gpu_power": "9000W"}, "--gpu-power=9000W is above the maximum; ask for 200W to 700W"),
            ({"gpu_power": "10%"}, "--gpu-power=10% (70W) is below the minimum; ask for 200W to 700W"),
            (
                {"gpu_power": "\x1b%d"},
                "--gpu-power=?%d is not a power; ask for 200W to 700W, or a percentage up to 100%",
            ),
            (
                {"gpu_power": "500", "partition": "gpu,debug"},
                "--gpu-power=500 is above the maximum for partition debug; ask for 200W to 400W",
            ),
            (
                {"gpu_power": "300", "default_qos": "low"},
                "--gpu-power=300 is below the minimum for QOS low; ask for 450W to 700W",
            ),
            ({"power_tier": "critical"}, "--power-tier=critical is not allowed; ask for flexible or normal"),
        ],
    )
    def test_refusals(self, tmp_path, lua, job, message):
        assert submit(tmp_path, lua, **job)[:2] == (2072, f"slurm-power: {message}")

    def test_defaults_are_noted_but_never_over_a_comment(self, tmp_path, lua):
        assert submit(tmp_path, lua, partition="debug") == (0, "", "gpu-power=75% power-tier=normal")
        assert submit(tmp_path, lua, partition="debug", admin_comment="theirs") == (0, "", "theirs")
        elsewhere = RULES + '[recorder]\nsacct_field = "SystemComment"'
        assert submit(tmp_path, lua, elsewhere, partition="debug") == (0, "", "nil")
        assert submit(tmp_path, lua, power_tier="Critical", default_account="BIG") == (0, "", "power-tier=critical")

    def test_the_sites_filter_goes_first(self, tmp_path, lua):
        assert submit(tmp_path, lua, site="return 2002", gpu_power="300") == (2002, "", "nil")
        assert submit(tmp_path, lua, site="job.partition = 'debug' return 0", gpu_power="500")[0] == 2072

    def test_our_own_error_accepts_the_job(self, tmp_path, lua):
        status, said, _ = submit(tmp_path, lua, site="job.spank_job_env = nil return 0", gpu_power="9000")
        assert (status, "the filter failed" in said) == (0, True)

    def test_options_that_would_stop_the_prolog_are_refused_in_observe_mode_too(self, tmp_path, lua):
        status, said, _ = submit(tmp_path, lua, 'mode = "observe"', gpu_power="9" * 70_000, power_tier="x" * 70_000)
        assert (status, "over 128 kB" in said) == (2072, True)

    def test_a_partition_in_observe_mode_only_logs(self, tmp_path, lua):
        config = RULES + '[[override]]\nmode = "observe"\npartitions = "debug"'
        status, said, _ = submit(tmp_path, lua, config, gpu_power="9000", partition="debug")
        assert (status, "would refuse" in said) == (0, True)


@settings(max_examples=300)
@given(
    lua=st.sampled_from(LUAS),
    power=st.none()
    | st.from_regex(r" ?[0-9]{0,3}(\.[0-9]?)? ?(W|w|kW|MW|mW|%|x)?", fullmatch=True)
    | st.integers(190, 710).map(str),
    tier=st.sampled_from([None, "flexible", "NORMAL", "critical", "top"]),
    partition=st.sampled_from(["gpu", "debug"]),
    qos=st.sampled_from(["", "low", "normal"]),
    account=st.sampled_from(["", "big"]),
)
def test_the_filter_accepts_just_what_the_node_grants_unchanged(tmp_path, lua, power, tier, partition, qos, account):
    usage = Usage(job_id=1, attempt=0, node="n1", uid=1, started_at=0)
    claim = Claim(usage=usage, partition=partition, qos=qos, account=account, asked_power=power, asked_tier=tier)
    granted = grant(claim, parse_config(RULES).caps, GpuRange(100, 1000, 1000), 1000)
    status, _, _ = submit(
        tmp_path, lua, gpu_power=power, power_tier=tier, partition=partition, qos=qos, account=account
    )
    assert (status == 0) == (granted.correction is None)
