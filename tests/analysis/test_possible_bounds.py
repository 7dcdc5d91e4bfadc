"""Whatever the data, every estimate lies in its interval and every bound is a value that could be true."""

import itertools
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import factorbench
from factorbench import analysis
from factorbench.analysis import comparison
from factorbench.analysis.analyses import controls, costs
from factorbench.analysis.comparison import Side
from factorbench.analysis.estimating import intervals
from factorbench.analysis.predicting import predictions
from factorbench.readers import mlperf
from tests.support import RAW

ABOVE_ZERO = math.ulp(0)
pytestmark = pytest.mark.parametrize("seed", range(8))


def draw(seed, count):
    """Give times whose noise runs from slight to wild with the seed. Those of odd seeds are rounded."""
    times = 5 * np.random.default_rng(seed).lognormal(0, (0.01, 0.1, 0.5, 1.5)[seed // 2 % 4], count)
    return np.ceil(times) if seed % 2 else times


def grid(seed, **levels):
    table = pd.DataFrame(itertools.product(range(2 + seed % 3), *levels.values()), columns=["block", *levels])
    return table.assign(seconds=draw(seed, len(table)))


def check(table, value, low, high, least=-math.inf, most=math.inf):
    rows = pd.DataFrame(table)[[low, value, high]].astype(float).dropna()
    assert len(rows), f"no row has an interval for {value}"
    for row in rows.to_numpy().tolist():
        assert least <= row[0] <= row[1] <= row[2] <= most, value
        assert all(map(math.isfinite, row))


@pytest.mark.parametrize("estimator", [analysis.main_effects, analysis.interactions, analysis.simple_effects])
def test_effects(seed, estimator):
    table = grid(seed, a=range(3), b=range(2))[:-1]
    for options in ({"block": "block"}, {"higher_is_better": True}, {"order": 2}):
        estimates = estimator(table, response="seconds", factors=["a", "b"], **options)
        check(estimates, "ratio", "low", "high", least=ABOVE_ZERO)
        assert (estimates.low[estimates.verdict == "slower"] > 1).all()
        assert (estimates.high[estimates.verdict == "faster"] < 1).all()
    check(estimator(table, response="seconds", factors=["a", "b"], linear=True), "difference", "low", "high")


def test_scaling(seed):
    scaled = analysis.scaling(grid(seed, workload="w", devices=(1, 2, 8)), block="block")
    for name, least in (("speed_up", ABOVE_ZERO), ("efficiency", ABOVE_ZERO), ("serial_fraction", -1)):
        check(scaled, name, f"{name}_low", f"{name}_high", least)


def test_a_schedules_saving(seed):
    summary = analysis.schedule(grid(seed, job="abc", devices=(1, 2)), 2)["summary"]
    check(summary, "saving_seconds", "saving_low", "saving_high", most=summary.sequential_seconds[0])


def test_compile_time_and_its_saving(seed):
    trials = grid(seed, workload="w", compiler=("none", "xla")).rename(columns={"seconds": "step_seconds"})
    trials["first_steps_seconds"] = 2 * trials.step_seconds + draw(seed + 8, len(trials))
    compilation = costs.compilation(trials, ["compiler"])
    check(compilation, "compile_seconds", "compile_low", "compile_high", least=0)
    check(compilation, "saved_step_seconds", "saved_low", "saved_high", most=trials.step_seconds[::2].mean())


def test_time_that_a_rate_limit_adds(seed):
    trials = grid(seed, workload="w", interconnect=("shm", "socket@1gbit")).rename(columns={"seconds": "step_seconds"})
    bandwidth = costs.bandwidth(trials.assign(devices=2, gradient_bytes=1e6), ["interconnect"])
    check(bandwidth, "added_seconds", "low", "high", least=-trials.step_seconds[::2].mean())


def test_rates_gaps_and_mlperf_scores(seed):
    times = draw(seed, 3 + seed % 3).tolist()
    rate = dict(zip(("mean", "low", "high"), intervals.geometric_mean(times), strict=True))
    check([rate], "mean", "low", "high", least=ABOVE_ZERO)
    sides = [Side("side", "host", {}, {"copy": launches}) for launches in (times, draw(seed + 8, 2).tolist())]
    check(comparison.compare(*sides).gaps, "ratio", "low", "high", least=ABOVE_ZERO)
    logs = [mlperf.Log(Path("log"), seconds, True, "bert", None, 1, None) for seconds in times]
    check([mlperf.score(mlperf.ResultSet(Path("set"), logs))], "minutes", "low", "high", least=ABOVE_ZERO)


def with_drawn_times(run, seed):
    """Scale the times of each of a real run's trials by a factor of its own."""
    trials = run.trials
    timed = [name for name in ("seconds_per_unit", "step_seconds", "quality_seconds") if name in trials]
    run.trials = trials.assign(**{name: trials[name] * draw(seed, len(trials)) for name in timed})
    return run


def test_controls_and_time_to_quality(seed):
    run = with_drawn_times(factorbench.load(RAW / "scaling-cpu-001"), seed)
    check(controls.controls(run, analysis.main_effects(run), 0.02), "ratio", "low", "high", least=ABOVE_ZERO)
    run = with_drawn_times(factorbench.load(RAW / "quality-cpu-001"), seed)
    check(analysis.main_effects(run), "ratio", "low", "high", least=ABOVE_ZERO)


def test_exposed_communication(seed):
    rows = grid(seed, workload="w", cell="c", like="l").rename(columns={"seconds": "step_seconds"})
    rows = rows.assign(synced_step_seconds=rows.step_seconds, unsynced_step_seconds=draw(seed + 8, len(rows)))
    rows = rows.assign(devices=2, latency_seconds=0.001, largest_bucket_seconds=0.1, gradient_bytes=100)
    rows = rows.assign(bucket_bytes=[[100]] * len(rows), bucket_slack_seconds=[[0.0]] * len(rows))
    cells = [predictions._mechanism(rows)]
    check(cells, "exposed_seconds", "exposed_low", "exposed_high", least=0, most=rows.step_seconds.mean())
