import io

from slurm_power.inputs.jobs import sacct
from slurm_power.inputs.jobs.attempts import AttemptReader
from slurm_power.inputs.source import Source
from tests.traces.test_sacct import JOB, export


def test_an_export_with_no_node_list_gives_each_run_nodes_of_its_own():
    fields = [field.removesuffix("Raw") for field in sacct.FIELDS.split(",") if field != "NodeList"]
    pending = {"JobID": "3", "Start": JOB["End"], "AllocTRES": ""}
    text = export({}, {"JobID": "2", "State": "NODE_FAIL"}, pending, fields=fields)
    reader = AttemptReader(Source(io.BytesIO(text.encode()), "jobs", 0, None))
    first, second = reader.attempts()
    assert (second.state, second.gpus, len({*first.nodes, *second.nodes})) == ("NODE_FAIL", 16, 4)
    assert "has no NodeList" in reader.notes()[0]
