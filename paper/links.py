"""The topics that rest on our own experiments with a link, and the checks of the method."""

from collections.abc import Sequence

import pandas as pd

from factorbench import analysis
from factorbench.analysis.analyses.controls import controls_sentence
from factorbench.analysis.release import formats
from factorbench.links.curve import ring_share
from paper import plots
from paper.material import RAW, AnalysedRun, Topic, best, extent, listed, name, with_interval


def own_ablation(runs: Sequence[AnalysedRun]) -> Topic | None:
    """Return the link's effect in a run on GPUs, if there is one. Real links come before emulated ones."""
    candidates = [each for each in runs if each.on_gpus and len(each.effects_of("interconnect"))]
    if not candidates:
        return None
    real = [each for each in candidates if not each.run.design.links]
    chosen = best(real or candidates, bool, "a link")
    effects = chosen.effects_of("interconnect")
    sentences = []
    for (level, baseline), rows in effects.groupby(["level", "baseline"], sort=False):
        ratios = listed(f"{with_interval(row)} for {name(row.workload)}" for row in rows.itertuples())
        sentences.append(f"The time of a step on {level}, over that on {baseline}, is {ratios}.")
    counts = listed(f"{count} {verdict}" for verdict, count in effects.verdict.value_counts().items())
    sentences.append(f"The verdicts are {counts}.")
    if waiting := list(effects.workload[effects.limited_by == "host"].unique()):
        sentences.append(f"The host limits the steps of {listed(map(name, waiting))}, which hides part of the cost.")
    if (effects.evidence == "unknown").any():
        sentences.append("Some of these trials have no evidence that the link was switched.")
    if len(controls := chosen.table("controls")):
        sentences.append(controls_sentence(controls.outcome.tolist()))
    values = {
        "sentences": sentences,
        "ratios": extent(effects.ratio),
        "emulated": not real,
        "blocks": extent(effects.n, "d"),
        "nvlink_trials": formats.nvlink_trials(chosen.run),
    }
    figure = analysis.forest_plot(effects, chosen.findings.study.margin, chosen.findings.source)
    return Topic(values, run=chosen, figure=figure)


def _link_effects_at(analysed: AnalysedRun, factor: str) -> pd.DataFrame:
    """Return the first workload's effect of the last link, at each level of another factor."""
    if not {"interconnect", factor} <= set(analysed.run.design.factors):
        return pd.DataFrame()
    rows = analysed.findings.tables["simple_effects"].query("factor == 'interconnect'")
    rows = rows[rows.given_factor == factor]
    return rows[(rows.workload == rows.workload.iloc[0]) & (rows.level == rows.level.iloc[-1])] if len(rows) else rows


def _loader_effects(runs: Sequence[AnalysedRun]) -> tuple[AnalysedRun, pd.DataFrame]:
    chosen = best(runs, lambda each: each.bundled and each.run.design.name == "slow-input", "a slow loader")
    return chosen, _link_effects_at(chosen, "env.LOADER_SECONDS")


def batch(runs: Sequence[AnalysedRun]) -> Topic:
    chosen = best(runs, lambda each: len(_link_effects_at(each, "batch")) > 1, "a link at several batches")
    rows = _link_effects_at(chosen, "batch").sort_values(
        "given_level", key=lambda levels: pd.to_numeric(levels, "coerce")
    )
    smallest, *_, largest = rows.itertuples()
    values = {
        "workload": name(smallest.workload),
        "link": name(smallest.level),
        "baseline": name(smallest.baseline),
        "smallest_batch": smallest.given_level,
        "largest_batch": largest.given_level,
        "at_smallest": with_interval(smallest),
        "at_largest": with_interval(largest),
        "smallest_ratio": f"{smallest.ratio:.2f}",
        "largest_ratio": f"{largest.ratio:.2f}",
        "blocks": extent(rows.n, "d"),
    }
    falls = rows.ratio.is_monotonic_decreasing and rows.high.iloc[-1] - 1 < (rows.low.iloc[0] - 1) / 2
    loader_run, loader_rows = _loader_effects(runs)
    figure = plots.batch_and_loader((rows, chosen.hardware), (loader_rows, loader_run.hardware))
    return Topic(values, {"cost_falls": falls}, chosen, figure)


def loader(runs: Sequence[AnalysedRun]) -> Topic:
    chosen, rows = _loader_effects(runs)
    fast, slow = rows.itertuples()
    values = {"fast": with_interval(fast), "slow": with_interval(slow), "seconds": slow.given_level}
    values |= {"fast_ratio": f"{rows.ratio.iloc[0]:.2f}", "slow_ratio": f"{rows.ratio.iloc[1]:.2f}"}
    return Topic(
        values,
        {"cost_hides": (fast.verdict, slow.verdict, slow.limited_by) == ("slower", "equivalent", "input")},
        chosen,
    )


def prototype() -> Topic:
    """Return the steps of one H200 beside a prototype of the emulated link, each measured once."""
    table = pd.read_csv(RAW / "h200_link_prototype.csv")
    table["ratio"] = table.step_ms / table.free_link_step_ms
    table["link_ms"] = ring_share(devices=4) * table.gradient_bytes / table.bus_gb_per_s / 1e6
    rates = (20, 10, 3)
    shown = (
        table[table.bus_gb_per_s.isin(rates)]
        .sort_values("blocks")
        .drop_duplicates(["workload", "bus_gb_per_s"], keep="last")
    )
    shown = shown.assign(added_ms=shown.step_ms - shown.free_link_step_ms).sort_index()
    rows = [
        [name(workload), f"{steps.free_link_step_ms.iloc[0]:.0f}"]
        + [f"{milliseconds:.0f}" for milliseconds in steps[["link_ms", "added_ms"]].to_numpy().ravel()]
        for workload, steps in shown.groupby("workload", sort=False)
    ]
    paid = (shown.added_ms / shown.link_ms).groupby(shown.bus_gb_per_s)
    values = {
        "rows": rows,
        "noise": extent(table.ratio[table.bus_gb_per_s >= 100]),
        "paid_at_20": f"{paid.median()[20]:.0%}",
        "paid_at_3": f"{paid.median()[3]:.0%}",
    }
    return Topic(values, {"slack_hides_it": paid.max()[20] < 0.5 < paid.min()[3]})


def remedies(runs: Sequence[AnalysedRun]) -> Topic:
    chosen = best(runs, lambda each: each.bundled and len(each.table("remedies")), "the remedies")
    rows = chosen.table("remedies").set_index("remedy").loc[["gradients=bf16", "accumulate=4"]]
    shares = [
        f"{row.added_share:.2f} ({row.added_share_low:.2f} to {row.added_share_high:.2f})" for row in rows.itertuples()
    ]
    follows_bytes = ((rows.added_share / rows.bytes_share - 1).abs() < 0.1).all()
    return Topic({"bf16": shares[0], "accumulate": shares[1]}, {"follows_bytes": follows_bytes}, chosen)


def sittings(runs: Sequence[AnalysedRun]) -> Topic:
    """Return the bundled runs of the main design on the CPU, which were made at different times."""
    repeats = [each for each in runs if each.bundled and each.run.design.name == "interconnect" and not each.on_gpus]
    effects = pd.concat(each.effects_of("interconnect").assign(sitting=n) for n, each in enumerate(repeats, 1))
    controls = pd.concat(each.table("controls") for each in repeats)
    ncf = effects[effects.workload == "ncf"]
    values = {
        "count": len(repeats),
        "ratios": extent(effects.ratio),
        "ncf": listed(with_interval(row) for row in ncf.itertuples()),
        "controls": len(controls),
        "passed": int((controls.outcome == "passed").sum()),
        "uninformative": int((controls.outcome == "uninformative").sum()),
        "twins": extent(controls.ratio[controls.control == "twin"], ".3f"),
        "all_reduce": extent(controls.ratio[controls.control == "all_reduce"], ".1f"),
        "blocks": extent(effects.n, "d"),
    }
    by_workload = effects.groupby("workload")
    slowest = effects.sort_values("ratio").groupby("sitting").workload.last()
    claims = {
        "no_control_failed": (controls.outcome != "failed").all(),
        "verdicts_agree": (effects.verdict == "slower").all() and (slowest == "ncf").all(),
        "sizes_agree": (by_workload.low.max() <= by_workload.high.min()).all(),
    }
    return Topic(values, claims, repeats[-1], plots.sittings(effects, repeats[-1].findings.source))


def physics(runs: Sequence[AnalysedRun]) -> Topic:
    """Return how well rate-limited links agree with bytes over rate, and emulated links with real ones."""
    on_cpu = [each for each in runs if each.bundled and not each.on_gpus]
    chosen = best(on_cpu, lambda each: each.run.design.name == "bandwidth", "rate-limited links")
    rows = chosen.table("bandwidth").query("bits_per_second <= 1e9")
    emulation = best(on_cpu, lambda each: len(each.table("emulation_check")), "emulation").table("emulation_check")
    emulated = emulation.ratio[~emulation.level.str.contains("like:")]
    values = {"measured": extent(rows.measured_over_predicted), "emulated": extent(emulated)}
    claims = {
        "agrees": (rows.measured_over_predicted - 1).abs().max() < 0.1,
        "emulation_is_optimistic": emulated.max() < 1,
    }
    return Topic(values, claims, chosen)
