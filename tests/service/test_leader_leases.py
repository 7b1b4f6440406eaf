from hypothesis import given, settings
from hypothesis import strategies as st

from slurm_power.service.leader import LeaderLease, LeaderLeases, next_role

HOSTS = ("a", "b", "c")


class Controllers:
    """Each host's turn is a write and then a read, and anything may come between the two."""

    def __init__(self):
        self.own = dict.fromkeys(HOSTS, LeaderLease())
        self.written = {}
        self.must_read = set()
        self.should_lead = dict.fromkeys(HOSTS)
        self.in_cycle = set()

    def step(self, host):
        if host not in self.must_read:
            self.written[host] = self.own[host]
        else:
            rivals = {name: lease for name, lease in self.written.items() if name != host}
            role = next_role(
                host, self.own[host], rivals, should_lead=self.should_lead[host], is_in_cycle=host in self.in_cycle
            )
            self.own[host] = LeaderLease(role=role)
        self.must_read ^= {host}

    def ask(self, host):
        (self.in_cycle.add if self.own[host].role == "acting" else self.in_cycle.discard)(host)

    def settle(self, **should_lead):
        self.should_lead |= should_lead
        for host in HOSTS * 20:
            self.step(host)
            self.ask(host)
        return self.in_cycle


@settings(max_examples=500)
@given(
    st.lists(
        st.tuples(st.sampled_from(HOSTS), st.sampled_from([*["step"] * 6, "ask", "ask", True, False, None])),
        min_size=60,
        max_size=200,
    ),
    st.sampled_from(HOSTS),
)
def test_whatever_each_believes_two_never_act_and_the_right_one_ends_up_acting(moves, active):
    world = Controllers()
    world.should_lead = dict.fromkeys(HOSTS, True)
    for host, move in moves:
        if isinstance(move, str):
            getattr(world, move)(host)
        else:
            world.should_lead[host] = move
        assert len(world.in_cycle) <= 1
    assert world.settle(**{host: host == active for host in HOSTS}) == {active}


def test_a_silent_slurmctld_changes_nothing_until_another_host_has_one():
    world = Controllers()
    assert world.settle() == set()
    assert world.settle(a=True) == world.settle(a=None) == {"a"}
    assert world.settle(b=True) == {"b"}


def test_of_two_that_both_should_lead_the_one_that_acts_stays():
    world = Controllers()
    assert world.settle(b=True) == world.settle(a=True) == {"b"}


def test_a_lease_expires_when_it_stops_changing():
    leases = LeaderLeases()
    for now_s, nonce in ((0, "x"), (10, "y"), (29, "y")):
        leases.update({"a": LeaderLease(role="acting", term=3, nonce=nonce)}, now_s)
    assert (list(leases.live(29, 20)), leases.live(31, 20), leases.latest()) == (["a"], {}, (3, "a"))
