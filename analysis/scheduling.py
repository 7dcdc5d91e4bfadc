"""The shortest schedule for jobs whose time depends on their device count."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from factorbench.analysis import intervals, style
from factorbench.errors import BadInput

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Times = Mapping[str, Mapping[int, float]]
"""For each job, its seconds at each device count."""
Order = Sequence[tuple[str, int]]
"""Jobs with their device counts, in the order in which they start."""
_MOST_ORDERED = 10
_TICKS = 10**7
"""The solver needs whole numbers: this many make the time of all jobs in turn."""


def schedule(table: pd.DataFrame, devices: int, limit_seconds: float = 30) -> dict[str, pd.DataFrame]:
    """`table` has `job`, `devices` and `seconds`; repeats are averaged. A job keeps its devices until it ends.

    Gives `jobs`, `sequential` (each job in turn, on the most devices that it has a time for) and a one-row `summary`.
    With a `block` column the saving has an interval, from replaying both schedules on each block's times.
    """
    times = _times(table, devices)
    in_turn = [(job, max(options)) for job, options in times.items()]
    sequential = sum(times[job][count] for job, count in in_turn)
    order, optimal, bound = _solve(times, devices, sequential, limit_seconds)
    jobs = _placed(order or in_turn, times, devices)
    makespan = float(jobs.end.max())
    low, high = (
        _saving(table, order or in_turn, in_turn, devices).interval if "block" in table else (math.nan, math.nan)
    )
    summary = {"devices": devices, "makespan_seconds": makespan, "sequential_seconds": sequential, "optimal": optimal}
    summary |= {"gap": 0 if optimal else max(0, 1 - bound / makespan), "saving_seconds": sequential - makespan}
    return {
        "summary": pd.DataFrame([summary | {"saving_low": low, "saving_high": high}]),
        "jobs": jobs,
        "sequential": _placed(in_turn, times, devices, one_at_a_time=True),
    }


def _times(table: pd.DataFrame, devices: int) -> Times:
    if lacking := {"job", "devices", "seconds"} - set(table.columns):
        raise BadInput(f"the table has no column {min(lacking)!r}; it needs job, devices and seconds")
    table = table.dropna(subset=["devices", "seconds"])
    wrong = table[~table.seconds.between(0, math.inf, "neither") | (table.devices < 1) | (table.devices % 1 != 0)]
    if len(wrong) or table.empty:
        raise BadInput(
            f"{wrong.index[0] if len(wrong) else 'the table'}: a job needs whole devices, and seconds above zero"
        )
    times: dict[str, dict[int, float]] = {}
    for job, own in table.groupby("job", sort=False):
        means = own[own.devices <= devices].groupby("devices").seconds.mean()
        if means.empty:
            raise BadInput(f"job {job!r} needs {own.devices.min():.0f} devices or more, and there are {devices}")
        times[str(job)] = dict(zip(map(int, means.index), means, strict=True))
    return times


def _solve(times: Times, devices: int, sequential: float, limit_seconds: float) -> tuple[Order | None, bool, float]:
    """The best order found, whether it is proven, and a lower bound on any schedule's seconds."""
    from ortools.sat.python import cp_model

    model, horizon = cp_model.CpModel(), _TICKS + len(times)
    makespan = model.new_int_var(0, horizon, "")
    starts, ends, picks, spans, widths, area = {}, {}, {}, [], {}, []
    for job, options in times.items():
        # More devices for no less time never help.
        useful = {n: s for n, s in options.items() if all(s < other for fewer, other in options.items() if fewer < n)}
        ticks = {n: min(horizon + 1, max(1, round(seconds / sequential * _TICKS))) for n, seconds in useful.items()}
        starts[job], ends[job] = model.new_int_var(0, horizon, ""), model.new_int_var(0, horizon, "")
        widths[job], length = (
            model.new_int_var_from_domain(cp_model.Domain.from_values(list(each)), "")
            for each in (ticks, ticks.values())
        )
        for count in ticks:
            picks[job, count] = pick = model.new_bool_var("")
            model.add(widths[job] == count).only_enforce_if(pick)
            model.add(length == ticks[count]).only_enforce_if(pick)
            area.append(count * ticks[count] * pick)
        model.add_exactly_one(picks[job, count] for count in ticks)
        spans.append(model.new_interval_var(starts[job], length, ends[job], ""))
        model.add(makespan >= ends[job])
    if len(times) <= _MOST_ORDERED:
        _add_orders(model, starts, ends, widths, devices)
    else:
        model.add_cumulative(spans, list(widths.values()), devices)
    model.add(devices * makespan >= sum(area))
    model.minimize(makespan)

    solver = cp_model.CpSolver()
    # One worker gives the same schedule every time.
    solver.parameters.max_time_in_seconds, solver.parameters.num_workers = limit_seconds, 1
    # Jobs that scale perfectly tie in countless ways, which differ only in their rounding.
    solver.parameters.absolute_gap_limit = 2 * len(times)
    solver.parameters.linearization_level = 0  # The linear relaxation costs more than it prunes.
    status = solver.solve(model)
    least = sum(min(count * seconds for count, seconds in options.items()) for options in times.values()) / devices
    if status not in (cp_model.OPTIMAL, cp_model.FEASIBLE):
        return None, False, least
    chosen = sorted(
        (key for key, pick in picks.items() if solver.value(pick)), key=lambda key: solver.value(starts[key[0]])
    )
    return chosen, status == cp_model.OPTIMAL, max(least, solver.best_objective_bound * sequential / _TICKS)


def _add_orders(model: Any, starts: dict[str, Any], ends: dict[str, Any], widths: dict[str, Any], devices: int) -> None:
    """Has the solver branch on which job comes first. On times alone it can creep towards a proof tick by tick."""
    before = {pair: model.new_bool_var("") for pair in itertools.permutations(starts, 2)}
    for (first, second), holds in before.items():
        model.add(ends[first] <= starts[second]).only_enforce_if(holds)
    # Jobs of which no two are in order all run at one moment.
    for size in range(2, len(starts) + 1):
        for together in itertools.combinations(starts, size):
            unordered = [~before[pair] for pair in itertools.permutations(together, 2)]
            model.add(sum(widths[job] for job in together) <= devices).only_enforce_if(unordered)


def _placed(order: Order, times: Times, devices: int, one_at_a_time: bool = False) -> pd.DataFrame:
    """Each job starts as soon as it can after the one before it has, in the times as given and not as rounded."""
    free, start, rows = [0.0] * devices, 0.0, []
    for job, count in order:
        start = max(free) if one_at_a_time else max(start, sorted(free)[count - 1])
        taken = [device for device in range(devices) if free[device] <= start][:count]
        for device in taken:
            free[device] = start + times[job][count]
        rows.append((job, count, start, start + times[job][count], taken))
    return pd.DataFrame(rows, columns=["job", "devices", "start", "end", "on"])


def _saving(table: pd.DataFrame, order: Order, in_turn: Order, devices: int) -> intervals.Estimate:
    savings: dict[object, float] = {}
    for block, own in table.dropna(subset="seconds").groupby("block"):
        if {*order, *in_turn} <= set(zip(own.job.astype(str), own.devices, strict=True)):
            times = _times(own[own.devices <= devices], devices)
            savings[block] = sum(times[job][n] for job, n in in_turn) - float(_placed(order, times, devices).end.max())
    return intervals.over_blocks(savings or {None: math.nan})


def schedule_plot(found: Mapping[str, pd.DataFrame], source: str = "") -> "Figure":
    """Gantt charts of what `schedule` gives: each job in turn, above the shortest schedule."""
    from matplotlib.patches import Patch

    summary, names = found["summary"].iloc[0], found["sequential"].job.tolist()
    unit, size = (
        ("h", 3600)
        if summary.sequential_seconds > 7200
        else ("min", 60)
        if summary.sequential_seconds > 300
        else ("s", 1)
    )
    colours = style.COLOURS[:-1]
    looks = {
        job: (colours[at % len(colours)], ("", "///", "...", "xx")[at // len(colours) % 4])
        for at, job in enumerate(names)
    }

    def draw(axes: "Axes", jobs: pd.DataFrame, title: str) -> None:
        for row in jobs.to_dict("records"):
            colour, hatch = looks[row["job"]]
            axes.barh(
                row["on"],
                (row["end"] - row["start"]) / size,
                1,
                row["start"] / size,
                color=colour,
                hatch=hatch,
                edgecolor="white",
            )
        axes.axvline(summary.sequential_seconds / size, color=style.GREY, linestyle="--", linewidth=0.8)
        axes.set(
            title=f"{title}: {jobs.end.max() / size:,.3g} {unit}", ylabel="Device", ylim=(summary.devices - 0.5, -0.5)
        )
        axes.locator_params(axis="y", integer=True)

    with style.drawing(3.6 + 0.17 * math.ceil(len(names) / 5), source) as figure:
        above, below = figure.subplots(2, sharex=True)
        draw(above, found["sequential"], "Each job in turn")
        draw(
            below,
            found["jobs"],
            "Shortest, proven" if summary.optimal else f"Best found, within {summary.gap:.1%} of the shortest",
        )
        below.set_xlabel(f"Time ({unit})")
        patches = [
            Patch(facecolor=colour, hatch=hatch, edgecolor="white", label=job[:24])
            for job, (colour, hatch) in looks.items()
        ]
        figure.legend(handles=patches, loc="outside lower center", ncols=5)
    return figure
