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
        self.is_beside = dict.fromkeys(HOSTS)
        self.at_work = set()

    def step(self, host):
        if host not in self.must_read:
            self.written[host] = self.own[host]
        else:
            rivals = {name: seat for name, seat in self.written.items() if name != host}
            role = next_role(
                host, self.own[host], rivals, is_beside=self.is_beside[host], is_at_work=host in self.at_work
            )
            self.own[host] = LeaderLease(role=role)
        self.must_read ^= {host}

    def ask(self, host):
        (self.at_work.add if self.own[host].role == "acting" else self.at_work.discard)(host)

    def settle(self, **is_beside):
        self.is_beside |= is_beside
        for host in HOSTS * 20:
            self.step(host)
            self.ask(host)
        return self.at_work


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
    world.is_beside = dict.fromkeys(HOSTS, True)
    for host, move in moves:
        if isinstance(move, str):
            getattr(world, move)(host)
        else:
            world.is_beside[host] = move
        assert len(world.at_work) <= 1
    assert world.settle(**{host: host == active for host in HOSTS}) == {active}


def test_a_silent_slurmctld_changes_nothing_until_another_host_has_one():
    world = Controllers()
    assert world.settle() == set()
    assert world.settle(a=True) == world.settle(a=None) == {"a"}
    assert world.settle(b=True) == {"b"}


def test_of_two_that_both_seem_to_be_beside_it_the_one_that_acts_stays():
    world = Controllers()
    assert world.settle(b=True) == world.settle(a=True) == {"b"}


def test_a_seat_expires_when_it_stops_changing():
    bench = LeaderLeases()
    for now_s, beat in ((0, "x"), (10, "y"), (29, "y")):
        bench.note({"a": LeaderLease(role="acting", term=3, beat=beat)}, now_s)
    assert (list(bench.live(29, 20)), bench.live(31, 20), bench.latest()) == (["a"], {}, (3, "a"))
