"""What the ending of a site's own command means. No I/O."""

from slurm_power.agent.probes.codes import COMMAND_FAILED, COMMAND_WARNED
from slurm_power.agent.probes.process import Ending
from slurm_power.agent.probes.symptoms import Outcome, Symptom, doubt
from slurm_power.config.checks import Command
from slurm_power.faults.verdict import Verdict

_WARNING = 1  # as with Nagios plugins


def judge_command(command: Command, ending: Ending) -> Outcome:
    name = command.name
    notes = {f"command-{name}.txt": f"{ending.output}\n[{ending.how}]\n"}
    if ending.status == 0:
        return Outcome(notes=notes)
    if ending.status in command.fault_exits:
        verdict = Verdict("check-failed", *COMMAND_FAILED._replace(action=command.action))
    elif ending.status == _WARNING:
        verdict = Verdict("check-warned", *COMMAND_WARNED)
    else:
        return Outcome([doubt(name, ending.summary)], is_conclusive=False, notes=notes)
    return Outcome([Symptom(name, verdict, ending.summary, name)], notes=notes)
