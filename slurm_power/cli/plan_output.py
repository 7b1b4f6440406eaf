"""Shows a plan as tables and sentences, and draws it."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from slurm_power.cli.output import Table, print_json
from slurm_power.curves.measured import CREDITS
from slurm_power.planning.provisioning.search import Candidate, CapPlan
from slurm_power.text import printable
from slurm_power.units import format_power

_MAX_DEVICES = 10
_COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9")


def print_curves(*, as_json: bool, noheader: bool, parsable: bool) -> None:
    if as_json:
        keys = ("name", "caps_w", "throughputs", "draws_w")
        print_json({"curves": [{k: getattr(c, k) for k in keys} | {"credit": by} for c, by in CREDITS.items()]})
    else:
        rows = ((curve.name, f"{curve.caps_w[0]:g}-{curve.caps_w[-1]:g}W", by) for curve, by in CREDITS.items())
        Table(("NAME", "CAPS", "MEASURED_BY"), noheader=noheader, parsable=parsable).print(rows)


def print_plan(summary: dict[str, Any], *, has_tree: bool) -> None:
    print_caps(summary, noheader=False, parsable=False)
    if summary["generations"]:
        click.echo()
        Table(("GENERATION", "BEST_CAP", "GPUS", "THROUGHPUT", "AGAINST_FIRST")).print(
            (
                g["name"],
                f"{g['best']['cap_w']}W",
                g["best"]["gpus"],
                f"{g['best']['throughput']:.1f}",
                f"{g['against_first']:.2f}x",
            )
            for g in summary["generations"]
        )
    if has_tree:
        click.echo()
        devices = summary["devices"]
        Table(("LIMIT", "NODES", "LOAD", "BUDGET", "FULL")).print(
            (
                d["name"],
                d["nodes"],
                _cell(d["load_w"]),
                _cell(d["budget_w"]),
                f"{d['load_w'] / max(1, d['budget_w']):.1%}",
            )
            for d in devices[:_MAX_DEVICES]
        )
        if len(devices) > _MAX_DEVICES:
            click.echo(f"and {len(devices) - _MAX_DEVICES:,} that are less full; --json has them all")
    click.echo("\n" + "\n".join(_conclusion(summary)))
    lines = summary["config"].splitlines()
    if len(lines) > 60:
        click.echo(f"\nThe config lines are {len(lines):,}; print them with --toml.")
    else:
        click.echo("\n# For slurm-power.toml:\n" + "\n".join(lines))


def _cell(watts: float) -> str:
    return format_power(watts).replace(" ", "")


def print_caps(summary: dict[str, Any], *, noheader: bool, parsable: bool) -> None:
    plans = summary["generations"] or [summary]
    rows = [
        {
            "GENERATION": plan.get("name"),
            "CAP": f"{row['cap_w']}W",
            "GPUS": row["gpus"],
            "NODES": row["nodes"],
            "IDLE": row["idle_nodes"],
            "RACKS": row["racks"],
            "PER_GPU": f"{row['per_gpu']:.3f}",
            "THROUGHPUT": f"{row['throughput']:.1f}",
            "GAIN": f"{row['gain']:+z.1%}",
            "NOTE": ",".join(role for role in ("best", "baseline") if plan[role]["cap_w"] == row["cap_w"]) or None,
            "BOUND_BY": row["bound_by"],
        }
        for plan in plans
        for row in plan["caps"]
    ]
    # A script gets the same columns every time.
    header = [title for title in rows[0] if noheader or parsable or any(row[title] for row in rows)]
    Table(header, noheader=noheader, parsable=parsable).print([row[title] for title in header] for row in rows)


def _conclusion(summary: dict[str, Any]) -> Iterator[str]:
    best, baseline = summary["best"], summary["baseline"]
    model = f"{printable(summary['generation'])} " if summary["generation"] else ""
    idle = ""
    if count := best["idle_nodes"]:
        idle = ", with 1 node idle" if count == 1 else f", with {count:,} nodes idle"
    yield f"Best: {best['gpus']:,} {model}GPUs at {best['cap_w']} W{idle}."
    yield (
        f"Gain: {best['gain']:+z.1%} over {baseline['gpus']:,} GPUs at {baseline['cap_w']} W ({baseline['why']}), "
        "within the same limits."
    )
    names = {"gpus": "GPUs", "hosts": "their overhead", "idle_nodes": "idle nodes", "other": "other load"}
    parts = [f"{names.get(name, name)} {format_power(watts)}" for name, watts in best["power_w"].items() if watts]
    reserve = f"; {summary['reserve'] * 100:.3g}% of each limit is left in reserve" if summary["reserve"] else ""
    yield f"Power: {', '.join(parts)}{reserve}."


def _plot_text(text: str) -> str:
    """matplotlib takes text between dollar signs for a formula."""
    return printable(text).replace("$", r"\$")


def draw_plans(plans: Sequence[CapPlan], samples: Sequence[Sequence[Candidate]], path: Path) -> None:
    """Plot throughput against cap, and the two factors that make it. The first plan's baseline is 100%."""
    from matplotlib.figure import Figure  # It is slow to import.

    figure = Figure(figsize=(10, 8), layout="constrained")
    axes = figure.subplot_mosaic([["total", "total"], ["gpus", "each"]], height_ratios=(3, 2), sharex=True)
    first = plans[0].baseline
    for i, (plan, sample) in enumerate(zip(plans, samples, strict=True)):
        color, best, problem = _COLORS[i % len(_COLORS)], plan.best, plan.problem
        candidates = sorted((*sample, *plan.candidates), key=lambda candidate: candidate.cap_w)
        caps_w = [candidate.cap_w for candidate in candidates]
        name = f"{_plot_text(problem.name)}: " if problem.name else ""
        label = f"{name}best at {best.cap_w} W, {best.packing.gpus:,} GPUs, {plan.gain(best):+.1%}"
        label += f" over {plan.baseline.cap_w} W"
        if plan.edge:
            label += " (at the curve's edge)"
        totals = [100 * candidate.throughput / first.throughput for candidate in candidates]
        must_all_run = problem.site.is_installed and problem.idle_w is None
        allowed = sum(not (must_all_run and candidate.packing.idle_nodes) for candidate in candidates)
        axes["total"].plot(caps_w[:allowed], totals[:allowed], color=color)
        if allowed < len(candidates):
            rest = slice(allowed - 1, None)
            axes["total"].plot(caps_w[rest], totals[rest], ":", color=color, label="with some nodes switched off")
        height = 100 * best.throughput / first.throughput
        axes["total"].plot(best.cap_w, height, "*", color=color, markersize=16, markeredgecolor="black", label=label)
        axes["gpus"].plot(caps_w, [candidate.packing.gpus for candidate in candidates], color=color)
        measured = set(problem.mix.measured_caps_w)
        marks = [at for at, cap_w in enumerate(caps_w) if cap_w in measured]
        axes["each"].plot(caps_w, [candidate.per_gpu for candidate in candidates], "o-", markevery=marks, color=color)
    whose = f"{_plot_text(plans[0].problem.name)} " if plans[0].problem.name else ""
    axes["total"].axhline(100, color="black", linestyle="--", linewidth=0.8)
    axes["total"].set_title("The cluster's throughput", loc="left")
    axes["total"].set_ylabel(f"% of {first.packing.gpus:,} {whose}GPUs at {first.cap_w} W")
    axes["total"].legend(frameon=False)
    axes["gpus"].set_title("GPUs that fit", loc="left")
    axes["gpus"].yaxis.set_major_formatter("{x:,.0f}")
    axes["each"].set_title("Throughput of one GPU (dots: the curve's points)", loc="left")
    for panel in axes.values():
        panel.set_xlabel("cap per GPU (W)")
        panel.tick_params(labelbottom=True)
        panel.grid(alpha=0.3)
    figure.savefig(path, dpi=100)
