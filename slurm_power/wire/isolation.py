"""The timing by which a cut-off agent has suspended its jobs before the watchdog relies on that.

An agent whose heartbeats get no reply starts to probe. It suspends its jobs after ROUNDS rounds in a row that reach
neither the watchdog's host nor most of its peers. Those peers probe it too, and report it as unreachable only after
SPAN_S. An agent is "armed" while it stands ready to do this.
"""

PROBE_TIMEOUT_S = 2.0  # It outlasts one lost SYN.
PROBE_EVERY_S = 1.0
ROUNDS = 2
# A round under way, one that finds the watchdog's host gone, those that count, and time for the signals.
SPAN_S = (ROUNDS + 2) * PROBE_TIMEOUT_S + 2

# With no reply for this long, an agent's heartbeats no longer say that it is armed.
PROMISED_S = 60.0
# From the start of a silence, the watchdog waits this long for the peers' reports.
EVIDENCE_S = 90.0
# Beyond `silent_s`, an agent stays armed this long after the last reply. It must not probe for ever if none comes.
ARMED_S = PROMISED_S + EVIDENCE_S + 60

# The watchdog counts on a suspension only while its own last probe is younger than this.
FRESH_S = 12.0
# So a node that has been back this long, with no reply from the watchdog, is no longer about to be marked DOWN.
ALONE_S = 30.0
