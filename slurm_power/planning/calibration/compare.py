"""From two recordings to the fit between them, or to the reason why there is none. No I/O."""

import math
from dataclasses import dataclass

import numpy as np

from slurm_power.config.power import LEAST_CORRECTION, MOST_CORRECTION
from slurm_power.inputs.series.series import Recording, Series
from slurm_power.planning.calibration import RefusedError
from slurm_power.planning.calibration.minutes import (
    INSTANT,
    STATISTICS,
    Fit,
    NodeSum,
    PairedMinutes,
    add_up,
    best_of,
    fit_all,
    pair_up,
    window_s,
)
from slurm_power.planning.calibration.offset import MAX_OFFSET_S, MIN_CORRELATION, Offset, estimate_offset
from slurm_power.units import format_duration, format_power

MIN_MINUTES = 30
MAX_ERROR = 0.03
MIN_VARIATION = 0.005  # the standard deviation of the nodes' load, as a share of its mean
_BUSIEST_PERCENT = 75


@dataclass(frozen=True, eq=False)
class Comparison:
    offset: Offset
    minutes: PairedMinutes
    fits: list[Fit]
    notes: list[str]

    @property
    def best(self) -> Fit:
        return best_of(self.fits)

    @property
    def peak_w(self) -> float:
        """The nodes' highest minute, by their own samples. Training dips often, so its mean is below its level."""
        return float(max(self.minutes.mean_w.max(), self.minutes.nodes_w[STATISTICS.index("P70")].max()))

    def factor(self, declared_other_w: float, *, with_margin: bool) -> float:
        """True watts per watt that the nodes report on average, in their busiest minutes.

        Other load that the config does not declare is attributed to the nodes, since otherwise nothing would count it.
        """
        minutes, fit = self.minutes, self.best
        is_busy = minutes.mean_w >= np.percentile(minutes.mean_w, _BUSIEST_PERCENT)
        true_w = float(fit.meter_w(minutes)[is_busy].mean())
        if with_margin:
            true_w *= 1 + fit.shortfall
        # Instants fall into dips by chance, so they are compared with instants.
        reported_w = minutes.nodes_w[-1] if fit.statistic == INSTANT else minutes.mean_w
        return (true_w - min(max(0, fit.fixed_w), declared_other_w)) / float(reported_w[is_busy].mean())


def compare(nodes: Recording, meter: Recording, offset_s: float | None, other_w: float | None) -> Comparison:
    """`meter` has one series. Raises RefusedError."""
    (reference,) = meter.series
    for recording in (nodes, meter):
        _check_length(recording, window_s(reference))
    total = add_up(nodes)
    if total.known_s < MIN_MINUTES * window_s(reference):
        raise _gaps(total, f"all nodes report together for only {format_duration(total.known_s)}")
    _check_variation(total, reference)
    offset = _estimated(nodes, meter, total) if offset_s is None else Offset(offset_s)
    _check_overlap(nodes, meter, offset.seconds, 0)
    minutes = pair_up(total, reference, offset.seconds)
    _check_minutes(minutes, total)
    comparison = Comparison(offset, minutes, fit_all(minutes, other_w), _notes(nodes, meter, total, offset, minutes))
    if other_w and (found_w := comparison.best.fixed_w) < other_w:
        shown = format_power(max(0, found_w))
        comparison.notes.append(f"The meter shows {shown} of other load, less than --other-load, so that counts.")
    _check_fit(comparison)
    return comparison


def _estimated(nodes: Recording, meter: Recording, total: NodeSum) -> Offset:
    # Times that count from a start of their own say nothing about where to look.
    reach_s = MAX_OFFSET_S if nodes.is_dated == meter.is_dated else math.inf
    _check_overlap(nodes, meter, 0, reach_s)
    try:
        return estimate_offset(total, meter.series[0], reach_s)
    except RefusedError:
        if nodes.is_dated == meter.is_dated:
            _check_overlap(nodes, meter, 0, 0)  # the likelier cause
        raise


def _check_length(recording: Recording, length_s: float) -> None:
    first_s, last_s = recording.span_s
    if last_s - first_s + length_s < MIN_MINUTES * length_s:
        why = f"{recording.source} covers {format_duration(last_s - first_s)}"
        why += f", and {format_duration(MIN_MINUTES * length_s)} are needed"
        if length_s > 90:
            why += f" with a meter reading every {format_duration(length_s)}"
        raise RefusedError("too_short", why, "record for longer")


def _check_variation(total: NodeSum, meter: Series) -> None:
    watts = total.watts[:: max(1, len(total.watts) // 2**20) | 1]
    if (variation := np.nanstd(watts) / np.nanmean(watts)) < MIN_VARIATION:
        why = f"the nodes' load varies by only {variation:.2%}, so nothing shows that the meter sees these nodes"
        raise RefusedError("flat_load", why, "record while jobs start and end")
    if meter.watts.min() == meter.watts.max():
        why = f"the meter reads {format_power(float(meter.watts[0]))} throughout"
        raise RefusedError("flat_meter", why, "check that it is not frozen")


def _check_overlap(nodes: Recording, meter: Recording, offset_s: float, reach_s: float) -> None:
    times_s = meter.series[0].times_s
    low, high = np.searchsorted(times_s, np.add(nodes.span_s, (offset_s - reach_s, offset_s + reach_s)))
    if high - low < 2:
        why = f"{nodes.describe_span()}, but {meter.describe_span()}"
        raise RefusedError("no_overlap", why, "export the same period, or check --timezone and --offset")


def _gaps(total: NodeSum, what: str) -> RefusedError:
    step = f"{total.dropouts} dropped out, so leave that out with --exclude, or record for longer"
    return RefusedError("gaps", what, step if total.dropouts else "record for longer, with fewer gaps")


def _check_minutes(minutes: PairedMinutes, total: NodeSum) -> None:
    if len(minutes) < MIN_MINUTES:
        unit = "minutes" if minutes.length_s < 90 else "of the meter's intervals"
        what = f"the nodes and the meter have only {len(minutes)} {unit} in common, and {MIN_MINUTES} are needed"
        if minutes.possible >= MIN_MINUTES:
            raise _gaps(total, what)
        raise RefusedError("too_short", what, "record both for longer, over the same period")


def _check_fit(comparison: Comparison) -> None:
    best, minutes = comparison.best, comparison.minutes
    correlation = comparison.offset.correlation or max(fit.correlation for fit in comparison.fits)
    step = "check that the samples have every node on the meter and no others"
    if correlation < MIN_CORRELATION:
        why = f"the meter does not follow the nodes at that offset (correlation {correlation:.2f})"
        raise RefusedError("poor_fit", why, f"leave --offset out, or {step}")
    if best.held_out_error > MAX_ERROR:
        why = f"even {best.statistic} is off by {best.held_out_error:.1%} on held-out minutes (at most {MAX_ERROR:.0%})"
        raise RefusedError("poor_fit", why, f"{step}, and that its other load is steady")
    if not LEAST_CORRECTION <= comparison.factor(math.inf, with_margin=False) <= MOST_CORRECTION:
        meter, nodes = (format_power(float(watts.mean())) for watts in (minutes.meter_w, minutes.mean_w))
        why = f"the meter averages {meter} and the nodes {nodes}, too far apart for a sensor's bias"
        raise RefusedError("implausible", why, f"check the units in the headings, give --other-load, or {step}")


def _notes(nodes: Recording, meter: Recording, total: NodeSum, offset: Offset, minutes: PairedMinutes) -> list[str]:
    notes, period_s = [], meter.series[0].period_s
    if lost := minutes.possible - len(minutes):
        notes.append(f"{lost:,} of {minutes.possible:,} minutes are left out for gaps in the nodes' samples.")
    if total.dropouts:
        notes.append(f"{total.dropouts} dropped out for over a tenth of the time.")
    if offset.uncertainty_s is not None and nodes.is_dated and meter.is_dated:
        halves = round(offset.seconds / 1800)
        if halves and abs(offset.seconds - 1800 * halves) < 300:
            notes.append(f"The offset is close to {halves / 2:+g} h, so one file's time zone is probably wrong.")
    if offset.uncertainty_s is not None and period_s >= 30:
        notes.append(f"A meter that stamps its interval's start or end adds {period_s / 2:g} s to the offset, - or +.")
    return notes
