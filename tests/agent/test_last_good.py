import pytest

from slurm_power.agent import last_good
from slurm_power.config.load import ConfigError


def broken_config(tmp_path, form):
    path = tmp_path / "slurm-power.toml"
    path.write_text(form.format(state=tmp_path / "state"))
    return path


@pytest.mark.parametrize(
    "form",
    [
        '[paths]\nstate = "{state}"\nrunn = "/x"',
        "[ paths ]\r\n  state='{state}'  # here\r\ncaps]",
        'paths.state = "{state}"\nmode = "enfroce"',
    ],
)
def test_the_copy_that_outlives_a_reboot_is_found_and_given_to_the_hooks(tmp_path, form):
    last_good.keep(tmp_path / "state/node/only-here", f'mode = "enforce"\n[paths]\nrun = "{tmp_path}/run"\n')
    path = broken_config(tmp_path, form)
    assert last_good.load_at_boot(path, "only-here").mode == "enforce"
    assert last_good.load_for_hook(path, tmp_path / "run/node/only-here").mode == "enforce"


def test_with_no_copy_the_slip_itself_is_reported(tmp_path):
    with pytest.raises(ConfigError, match=r"slurm-power\.toml:3: not TOML"):
        last_good.load_at_boot(broken_config(tmp_path, '[paths]\nstate = "{state}"\ncaps]'), "only-here")
