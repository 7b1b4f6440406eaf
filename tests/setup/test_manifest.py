import json

from slurm_power.setup.layout import InstallLayout


def test_the_first_releases_manifest_opens_whole(tmp_path):
    stored = {"roles": ["node"], "build": "abc", "files": ["/a"], "made_for_site": {"/etc/slurm/power-prolog.sh": "d1"}}
    (tmp_path / "manifest.json").write_text(json.dumps({"version": 1, "data": stored}))
    manifest = InstallLayout(lib=tmp_path).load_manifest()
    assert (manifest.roles, manifest.files, manifest.site_script_digests) == (["node"], ["/a"], stored["made_for_site"])
