from slurm_power.config.schema import Paths
from slurm_power.prioritizer.state import FactorLedger


def test_factors_move_to_a_new_shared_folder_where_a_standby_finds_them(tmp_path):
    FactorLedger(Paths(state=tmp_path / "first")).save({"7": [500]})
    paths = Paths(state=tmp_path / "first", shared=tmp_path / "shared")
    moved = FactorLedger(paths)
    moved.save(moved.owned)
    standby = FactorLedger(Paths(state=tmp_path / "second", shared=paths.shared))
    assert standby.owned == {"7": [500]}
    standby.save({})
    assert FactorLedger(paths).owned == {}
