"""Which upsets come when: a function of the seed alone."""

import random
from collections.abc import Callable
from typing import NamedTuple

from slurm_power.lab.layout import DAEMONS
from tests.chaos import upsets
from tests.chaos.deeds import FATAL, OUTAGES, WATCHDOG_NEEDS
from tests.chaos.meters import LIES, LOW
from tests.chaos.world import SPEC

NODES, PANELS = SPEC.node_names, list(SPEC.panels)
AGENTS = [f"agent:{node}" for node in NODES]
_GAP_S, _LEAPS_S = (0.5, 3), (45, 3600, 86_400)
_STORM_S, _CALM_S = 130, 45  # in turn, so that the checker's time limits get to run out


class Upset(NamedTuple):
    act: Callable
    arguments: tuple
    lasts_s: tuple[float, float]
    # No two at once touch the same thing.
    touches: set[str]

    def __str__(self):
        return " ".join(map(str, (self.act.__name__, *self.arguments)))

    @property
    def hinders_watchdog(self):
        return not self.touches.isdisjoint(WATCHDOG_NEEDS)

    @property
    def counts(self):
        """What users do to their own jobs is no harm."""
        return self.act is not upsets.cancel


class Booking(NamedTuple):
    from_s: float
    until_s: float
    upset: Upset


def scripted(*rows):
    """Each row has from and until when, what, and to whom."""
    return [Booking(since, until, Upset(act, tuple(whom), (0, 0), set())) for since, until, act, *whom in rows]


def spared(seed):
    """These get no `kill -9` of their own, so that a leak has time to show."""
    return {DAEMONS[seed % len(DAEMONS)], AGENTS[seed % len(AGENTS)]}


def _to_nodes(chance):
    def to_node(act, lasts_s, *arguments, also=()):
        """One node of each panel at a time."""
        node = chance.choice(SPEC.panels[panel := chance.choice(PANELS)])
        return Upset(act, (node, *arguments), lasts_s, {f"nodes:{panel}", f"agent:{node}", *also})

    for kind in chance.sample(FATAL, 2):
        yield to_node(upsets.break_node, (6, 22), kind)
    yield to_node(upsets.break_node, (8, 40), chance.choice(("nvml-hang", "ib-down", "remap-failed")))
    first, second, third = chance.sample(OUTAGES, 3)
    yield to_node(upsets.lose_node, (25, 55), first)
    yield to_node(chance.choice((upsets.lose_node, upsets.lose_node_and_bmc)), (25, 45), second)
    yield to_node(upsets.lose_node, (3, 24), chance.choice(("freeze", third)))
    yield to_node(upsets.forget_drain, (8, 22), also=["slurmctld"])


def _jump(chance, host, sizes_s, touches):
    return Upset(upsets.jump_clock, (host, chance.choice((-1, 1)) * chance.choice(sizes_s)), (5, 25), touches)


def _deck(chance, seed):
    """One of every kind."""
    pick, safe = chance.choice, spared(seed)
    yield from _to_nodes(chance)
    for service in (*DAEMONS, pick(AGENTS), pick(AGENTS)):
        if service not in safe:
            yield Upset(upsets.kill, (service,), (1, pick((6, 25))), {service})
        yield Upset(upsets.stop, (service,), (2, 9 if service in AGENTS else pick((6, 20))), {service})
    yield Upset(upsets.kill_slurmctld, (), (1, 12), {"slurmctld"})
    yield Upset(upsets.stop_slurmctld, (), (2, 15), {"slurmctld"})
    for service in (pick(AGENTS), "dimmerd", pick(("watchdog", "recorder"))):
        yield Upset(upsets.cut_off, (service,), (3, 30), {service})
    for kind in ("xid13", "limit-reset"):
        yield Upset(upsets.tease_node, (node := pick(NODES), kind), (0, 0), {f"agent:{node}"})
    for how in ("hang", *chance.sample(list(LIES), 2), *chance.sample(list(LOW), 2)):
        yield Upset(upsets.upset_meter, (panel := pick(PANELS), how), (8, 35), {panel})
    for host in ("controller", pick(NODES)):
        yield Upset(upsets.fill_disk, (host,), (3, 15), {f"disk:{host}"})
    # A node whose clock is further out than MUNGE allows is lost to stock Slurm too, so it gets no other fault.
    yield _jump(chance, node := pick(NODES), (45, 280), {f"clock:{node}"})
    yield _jump(chance, node := pick(NODES), _LEAPS_S, {f"clock:{node}", f"agent:{node}"})
    yield _jump(chance, "dimmerd", _LEAPS_S, {"clock:controller"})
    yield Upset(upsets.pause, (), (2, 15), {"pause"})
    yield Upset(upsets.spoil_config, (pick(list(upsets.BAD_CONFIGS)),), (3, 12), {"config"})
    yield Upset(upsets.lock_history, (), (5, 20), {"recorder"})
    if "recorder" not in safe:
        yield Upset(upsets.damage_history, (), (5, 15), {"recorder"})
    for panel in PANELS:
        yield Upset(upsets.curtail, (panel, chance.randint(85, 94)), (15, 35), {f"budget:{panel}"})
    for how in ("plain", "plain", "signal", "signal"):
        yield Upset(upsets.cancel, (how,), (0, 0), set())


def _clashes(booking, others):
    return any(booking.upset.touches & other.upset.touches and booking.from_s < other.until_s + 3 for other in others)


def plan(seed, count):
    """So many upsets, and the cancellations between them."""
    chance, deck, bookings, at_s = random.Random(seed), [], [], 5.0
    while count:
        if len(deck) < 10:
            # With all that hinder the watchdog, it would seldom get as far as a dead node's restart.
            fresh = [each for each in _deck(chance, seed) if not each.hinders_watchdog or chance.random() < 0.5]
            deck += chance.sample(fresh, len(fresh))
        wishes = (Booking(at_s, at_s + chance.uniform(*upset.lasts_s), upset) for upset in deck)
        if booking := next((wish for wish in wishes if not _clashes(wish, bookings[-60:])), None):
            deck.remove(booking.upset)
            bookings.append(booking)
            count -= booking.upset.counts
        at_s += chance.uniform(*_GAP_S)
        if at_s % (_STORM_S + _CALM_S) > _STORM_S:
            at_s += _CALM_S
            if count:  # The watchdog has slurmctld's clock, and only ours can jump, so that is between faults.
                touches = {"clock:controller", *(f"nodes:{panel}" for panel in PANELS)}
                bookings.append(Booking(at_s, at_s + 5, _jump(chance, "controller", _LEAPS_S, touches)))
                count -= 1
    return bookings
