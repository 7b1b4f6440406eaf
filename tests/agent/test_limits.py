import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurm_power.agent.caps.limits import GpuRange, Limit, allowance, curve_name, target
from slurm_power.agent.caps.state import Claim, HeldLease
from slurm_power.config.load import parse_config
from slurm_power.history.records import Usage

GPU = GpuRange(min_w=200, max_w=700, original_limit_w=500)
QOS_RULES = (
    '[caps]\nmax = 700\n[[caps.rule]]\nqos = "low"\nmax = 300\n[[caps.rule]]\nqos = "high"\nmax_tier = "critical"'
)


def claim(power=None, job_id=1, qos="", **more):
    usage = Usage(job_id=job_id, attempt=0, node="n1", uid=1, started_at=0)
    return Claim(usage=usage, asked_power=power, qos=qos, **more)


def decided(claims, text="", allowed=None, mode="enforce"):
    return target(GPU, claims, allowed, parse_config(f'mode = "{mode}"\n{text}'), "n1")


@pytest.mark.parametrize(
    ("power", "text", "limit"),
    [
        (None, "", (500, "site")),
        ("300W", "", (300, "flag")),
        ("600W", "", (500, "bound")),  # With no max, the site's own limit is the ceiling.
        ("600W", "[caps]\nmax = 700", (600, "flag")),
        (None, "[caps]\nmax = 700", (500, "site")),
        (None, "[caps]\nmax = 400", (400, "bound")),  # Leaving the flag out evades nothing.
        (None, "[caps]\ndefault = 600", (600, "default")),
        ("80%", "[caps]\nmax = 1000", (560, "flag")),
        ("1W", "", (200, "bound")),
        ("250", "[caps]\nmin = 300", (300, "bound")),
        ("$(reboot)", '[caps]\nmax = 600\ndefault = "50%"', (300, "default")),
    ],
)
def test_a_jobs_cap(power, text, limit):
    assert decided([claim(power)], text).limit == Limit(*limit)


@given(st.text() | st.from_regex(r"\d{1,5}(W|kW|%)?", fullmatch=True), st.text())
def test_no_request_gets_past_the_bounds(power, tier):
    result = decided([claim(power, asked_tier=tier)], "[caps]\nmin = 250\nmax = 450")
    assert 250 <= result.limit.watts <= 450
    assert result.grants[1].tier != "critical"


@pytest.mark.parametrize(
    ("qos", "watts", "tier"), [("LOW", 300, "normal"), ("high", 650, "critical"), (None, 300, "normal")]
)
def test_an_unknown_qos_gets_the_least_that_any_would(qos, watts, tier):
    grant = decided([claim("650", qos=qos, asked_tier="critical")], QOS_RULES).grants[1]
    assert (grant.cap.watts, grant.tier) == (watts, tier)


def test_a_job_cannot_slow_another_on_the_same_gpu():
    assert decided([claim("200", 1), claim(None, 2)]).limit == Limit(500, "site")


@pytest.mark.parametrize(
    ("power", "lease_w", "limit"),
    [
        (None, 900, (700, "site")),
        (None, 600, (600, "dimmer")),
        ("300", 600, (300, "flag")),
        (None, 50, (200, "dimmer")),
    ],
)
def test_the_lowest_of_cap_lease_and_hardware_wins(power, lease_w, limit):
    assert decided([claim(power)], allowed=Limit(lease_w, "dimmer")).limit == Limit(*limit)


@pytest.mark.parametrize("mode", ["observe", "off"])
def test_other_modes_leave_the_gpu_to_the_site(mode):
    result = decided([claim("300")], allowed=Limit(250, "safe_cap"), mode=mode)
    assert (result.limit.watts, result.is_ours) == (500, False)


@pytest.mark.parametrize(
    ("lease_w", "now_s", "watts"), [(650, 8.9, 650), (650, 9, 450), (300, 9, 300), (300, 35, 300), (300, 36, 450)]
)
def test_an_expired_lease_falls_at_once_and_rises_late(lease_w, now_s, watts):
    assert allowance("a", [HeldLease({"a": lease_w}, 9, 9)], 450, now_s).watts == watts


def test_of_two_dimmers_the_lower_wins():
    assert allowance("a", [HeldLease({"a": 650}, 9, 9), HeldLease({"a": 600}, 9, 9)], 450, 0).watts == 600


def test_a_lower_lease_that_ends_holds_until_the_other_dimmerd_has_heard_of_that():
    gone = HeldLease({"a": 300}, 9, 9)
    held = allowance("a", [gone, HeldLease({"a": 650}, 17, 9)], 450, 10)
    assert (held.watts, held.is_leased) == (300, False)
    assert allowance("a", [gone, HeldLease({"a": 330}, 19, 9)], 450, 11) == Limit(330, "dimmer")


CURVES = "".join(
    f'[[dimmer.curve]]\nname = "{name}"\n{keys}\ncap_w = [300, {max_w}]\nthroughput = [1, 2]\n'
    for name, max_w, keys in [
        ("any", 700, ""),
        ("nlp", 700, 'account = "NLP"'),
        ("nlp-a100", 400, 'account = "nlp"'),
        ("nlp-h200", 700, 'account = "nlp"\nnodes = "h[1-2]"'),
        ("serving", 700, 'partition = "serve"\nqos = "live"'),
    ]
)


@pytest.mark.parametrize(
    ("claims", "node", "max_w", "name"),
    [
        ([], "n1", 700, ""),
        ([claim()], "n1", 700, "any"),
        ([claim()], "n1", 400, ""),
        ([claim(account="nlp")], "n1", 700, "nlp"),
        ([claim(account="nlp")], "n1", 400, "nlp-a100"),
        ([claim(account="nlp")], "h2", 700, "nlp-h200"),
        ([claim(partition="serve", qos="live")], "n1", 700, "serving"),
        ([claim(partition="serve", qos=None)], "n1", 700, ""),  # It could be either.
        ([claim(partition="gpu", qos=None)], "n1", 700, "any"),
        ([claim(account="nlp"), claim(account="nlp", job_id=2)], "n1", 700, "nlp"),
        ([claim(account="nlp"), claim(job_id=2)], "n1", 700, ""),
    ],
)
def test_a_gpus_curve_is_the_last_that_suits_it_and_matches_all_its_jobs(claims, node, max_w, name):
    assert curve_name(claims, parse_config(CURVES).dimmer.curve, node, max_w) == name
