from slurm_power.config.load import parse_config
from slurm_power.service.daemon import check_plugin


def test_an_upgrade_of_slurm_raises_one_alert_and_the_new_plugin_ends_it(tmp_path):
    config, events = parse_config(f'[slurm]\nconf = "{tmp_path}/slurm.conf"\nbin = "{tmp_path}"'), []
    (tmp_path / "slurm.conf").touch()
    (tmp_path / "plugstack.conf").write_text(f"# optional /old/gpupower.so\noptional {tmp_path}/gpupower.so a=b\n")

    def check(sinfo, built_for):
        (tmp_path / "sinfo").write_text(f"#!/bin/sh\n{sinfo}\n")
        (tmp_path / "sinfo").chmod(0o755)
        (tmp_path / "gpupower.so").write_text(f"gpupower built for Slurm {built_for}")
        return check_plugin(config, "n1", tmp_path, events.append), [event.kind for event in events]

    assert check("echo slurm 24.11.7", "0x180b05") == (False, [])
    for sinfo in ("echo slurm 25.05.0", "exit 1", "echo slurm 25.05.0"):
        assert check(sinfo, "0x180b05") == (True, ["plugin_outdated"])
    assert events[0].summary.endswith("run: slurm-power install")
    assert check("echo slurm 25.05.0", "0x190500") == (False, ["plugin_outdated", "plugin_outdated_ended"])
