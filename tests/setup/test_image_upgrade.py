from slurm_power.config.schema import Config
from slurm_power.setup.bundle import IMAGE_VENV
from slurm_power.setup.files import PlannedFile, path_under, write_files
from slurm_power.setup.install import InstallPlan, apply_plan
from slurm_power.setup.layout import InstallLayout
from slurm_power.setup.site import Site


def test_a_library_that_leaves_an_image_leaves_no_folder_that_python_would_import(tmp_path):
    packages, layout = IMAGE_VENV / "lib/python3/site-packages", InstallLayout(root=tmp_path)
    gone = [packages / "scipy/special/__init__.py", packages / "numpy/old.py", layout.units / "old.service"]
    kept, compiled = packages / "numpy/__init__.py", packages / "scipy/__pycache__/__init__.pyc"
    write_files([PlannedFile(path, b"") for path in (*gone, kept, compiled)], tmp_path)
    site = Site(release=(25, 5), conf="/etc/slurm/slurm.conf", bin_dir="/usr/bin", settings={}, nodes={})
    apply_plan(InstallPlan(layout, ["node"], None, site, Config(), obsolete=gone))
    assert sorted(path.name for path in path_under(tmp_path, packages).rglob("*")) == ["__init__.py", "numpy"]
    assert path_under(tmp_path, layout.units).is_dir()
