"""Data that invite a confident wrong answer, and the answers that they can carry."""

import itertools
import json
import math

import numpy as np
import pandas as pd
import pytest

import factorbench
from benchmarks import hard_cases
from factorbench import analysis
from factorbench.analysis import findings
from factorbench.analysis.analyses import controls
from factorbench.analysis.estimating import intervals, measures
from factorbench.analysis.presenting import views, words
from factorbench.analysis.release import formats
from factorbench.analysis.report import exports
from factorbench.errors import BadInput
from factorbench.store.reader import main_trials
from tests import support
from tests.support import ROOT, command

RAW = ROOT / "data/raw"
PAIRED = {"response": "t", "factors": ["f"], "block": "block"}


def two_levels(base, new):
    rows = [(block, level, t) for level, times in (("base", base), ("new", new)) for block, t in enumerate(times)]
    return pd.DataFrame(rows, columns=["block", "f", "t"])


def effect_of(table, **options):
    return analysis.main_effects(table, **(PAIRED | options)).iloc[0]


@pytest.mark.parametrize("block", ["block", None])
@pytest.mark.parametrize(("value", "step"), [(25, 1), (2.5, 0.1), (1560, 60), (25_000, 1000), (np.float32(2.3), 0.1)])
def test_equal_rounded_times_leave_room_for_a_whole_step(value, step, block):
    effect = effect_of(two_levels([value] * 3, [value] * 3), block=block)
    widest = (value + step / 2) / (value - step / 2)
    assert (effect.verdict, effect.inconclusive_because, effect.resolution) == ("inconclusive", "rounding", step)
    assert widest <= effect.high == pytest.approx(1 / effect.low)
    assert effect.high < widest * 1.002


def test_a_difference_of_rounded_values_is_known_to_a_step_either_way():
    effect = effect_of(two_levels([25] * 30, [28] * 30), linear=True)
    assert (effect.low, effect.high, effect.verdict) == (pytest.approx(2), pytest.approx(4), "slower")


@pytest.mark.parametrize(
    ("base", "new"),
    [
        ([25 / 60] * 3, [25 / 60] * 3),
        ([50_000 / 26] * 3, [50_000 / 26] * 3),
        ([25, 28, 31], [25, 28, 31]),
        ([25 / 60, 28 / 60, 31 / 60], [25 / 60, 28 / 60, 31 / 60]),
    ],
)
def test_whole_seconds_are_not_equivalent_in_another_unit_or_under_drift(base, new):
    assert effect_of(two_levels(base, new)).verdict == "inconclusive"


def test_three_significant_digits_are_coarser_above_ten():
    effect = effect_of(two_levels([9.98] * 3, [10.1] * 3), linear=True)
    assert (effect.low, effect.high) == pytest.approx((10.05 - 9.985, 10.15 - 9.975))


@pytest.mark.parametrize(
    ("base", "new", "verdict"), [(1234, 1234, "equivalent"), (25, 50, "slower"), (100, 110, "slower")]
)
def test_rounded_times_still_get_the_verdicts_that_they_can_carry(base, new, verdict):
    assert effect_of(two_levels([base] * 3, [new] * 3)).verdict == verdict


def test_the_step_that_was_found_is_named_and_can_be_overruled(tmp_path):
    two_levels([600] * 3, [600] * 3).to_csv(tmp_path / "t.csv")
    line = ("effects", tmp_path / "t.csv", "--response", "t", "--factors", "f")
    outcome = command(*line)
    assert "rounded to steps of 60" in outcome.err
    assert "inconclusive at the data's resolution" in outcome.out
    assert "equivalent within 2%" in command(*line, "--resolution", 1).out


@pytest.mark.parametrize("case", [{}, {"blocks": 30}, {"step": 60}])
def test_a_slowdown_in_rounded_times_is_covered_and_never_equivalent(case):
    tally = hard_cases.rounded_times(40, **case)
    assert (tally.covered >= 0.95, tally.false_claims) == (True, 0)


def printing(tmp_path, factors, more="", controls="off"):
    arguments = json.dumps(["echo", "took 25 s", *(f"{{{name}}}" for name in factors)])
    design = f"workloads: [{{name: mine, command: {arguments}, pattern: 'took (\\d+)'{more}}}]\n"
    return support.run(
        design + f"factors: {json.dumps(factors)}\nblocks: 2\nplatform: cpu\ncontrols: {controls}", tmp_path
    )


def test_a_rounded_rate_that_a_command_prints_is_treated_as_rounded(tmp_path):
    run = printing(tmp_path, {"compiler": ["off", "on"]}, ", higher_is_better: true", controls="on")
    printed = command("effects", tmp_path, "--json").json
    (effect,), (twin,) = printed["effects"], printed["controls"]
    assert (effect["level"], effect["baseline"], effect["verdict"]) == ("on", "off", "inconclusive")
    assert effect["high"] == twin["high"] == pytest.approx(25.5 / 24.5, rel=0.001)
    assert twin["outcome"] == "uninformative"
    assert [gap["verdict"] for gap in command("diff", tmp_path, tmp_path, "--json").json["gaps"]] == [
        "inconclusive"
    ] * 2
    before = formats.main_effects_of_version(run, 1).iloc[0]
    assert (before.low, before.high, before.verdict) == (1, 1, "equivalent")


@pytest.mark.parametrize(
    "factors",
    [
        {"compiler": ["none", "on"], "interconnect": ["socket", "socket@fast"]},
        {"batch": ["small", "large"], "units_per_second": ["1", "2"]},
    ],
)
def test_a_commands_own_factor_may_share_a_name_with_anything(tmp_path, factors):
    results = findings.of_run(printing(tmp_path, factors))
    table = results.tables["effects"]
    assert table[["factor", "baseline", "level"]].values.tolist() == [
        [name, *levels] for name, levels in factors.items()
    ]
    assert not {view.key for view in views.non_empty_views(results)} & {"compilation", "bandwidth"}
    assert "same work" not in " ".join(words.headline(results))


def test_a_loop_without_units_is_compared_for_a_step_and_not_for_the_same_work():
    run = factorbench.load(ROOT / "tests/fixtures/format-1/runs/fixture")
    built_in, own_loop, _ = words.headline(findings.of_run(run))
    assert "as long as 8 for the same work (" in built_in
    assert "as long as 8 for a step (" in own_loop
    trials = main_trials(run)[main_trials(run).workload == "pause"]
    with_units = trials.assign(units=trials.steps * trials.batch.astype(int))
    assert (measures.per(run, with_units), measures.per(run, with_units.assign(unit="steps"))) == ("unit", "rank_step")


@pytest.mark.parametrize("options", [{"block": None}, {"block": None, "order": 1}, {}])
def test_one_row_at_a_level_gets_no_verdict_from_the_other_levels_spread(options):
    table = two_levels([10.013, 10.021, 10.008, 10.017], [13.002])
    other = table[table.f == "base"].assign(f="third", t=[11.013, 11.002, 11.024, 11.011])
    results = findings.of_table(pd.concat([table, other]), "t", [], **(PAIRED | options))
    single, repeated = results.as_json()["effects"]
    assert (single["ratio"], single["low"], single["verdict"]) == (pytest.approx(1.3, rel=0.01), None, "inconclusive")
    assert repeated["verdict"] == "slower"
    assert any("no verdict" in warning for warning in results.warnings)


def crossed(ratio_at, factors="ab"):
    random = np.random.default_rng(0)
    rows = [
        (block, a, *rest, ratio_at(*rest) ** a * random.lognormal(0, 0.003))
        for block, a, *rest in itertools.product(range(5), *[(0, 1)] * len(factors))
    ]
    table = pd.DataFrame(rows, columns=["block", *factors, "t"])
    return findings.of_table(table, "t", [], response="t", factors=list(factors), block="block")


def test_a_crossover_is_not_equivalent_and_its_sentence_gives_both_sides():
    results = crossed(lambda b: (0.5, 2)[b])
    effect = results.tables["effects"].iloc[0]
    assert (effect.verdict, effect.least_at, effect.most_at) == ("inconclusive", "b=0", "b=1")
    assert (effect.least, effect.most) == pytest.approx((0.5, 2), rel=0.01)
    assert f"it is {effect.least:.3f}× at b=0, and {effect.most:.3f}× at b=1" in words.headline(results)[0]


def test_a_crossover_that_shows_only_among_three_factors_is_found():
    effect = crossed(lambda b, c: (0.5, 2)[b ^ c], "abc").tables["effects"].iloc[0]
    assert (effect.verdict, effect.most) == ("inconclusive", pytest.approx(2, rel=0.01))


@pytest.mark.parametrize(("ratios", "verdict", "told"), [((1, 1), "equivalent", False), ((0.5, 8), "slower", True)])
def test_only_an_average_that_hides_its_parts_is_qualified(ratios, verdict, told):
    results = crossed(lambda b: ratios[b])
    assert (results.tables["effects"].verdict[0], "interaction" in words.headline(results)[0]) == (verdict, told)


@pytest.mark.parametrize(
    ("claimed", "effect_expected", "outcome"),
    [(1.1, False, "uninformative"), (1.3, False, "passed"), (1.1, True, "uninformative"), (1.3, True, "failed")],
)
def test_a_control_must_rule_out_the_effect_that_is_claimed(claimed, effect_expected, outcome):
    control = intervals.over_blocks(dict(enumerate(np.log([0.97, 1.02, 1.07]))))
    assert np.exp(control.interval) == pytest.approx([0.90, 1.15], abs=0.005)
    assert controls.judge(control, "inconclusive", claimed, effect_expected) == outcome


def test_an_imprecise_twin_is_uninformative_in_the_headline_and_the_figure():
    results = findings.of_run(factorbench.load(RAW / "compiler-cpu-001"))
    assert results.tables["controls"].passed.tolist() == [None]
    assert words.headline(results)[-1].startswith("The control is uninformative")
    assert "uninformative" in legend(results.tables["controls"])


def legend(table):
    return [text.get_text() for text in analysis.forest_plot(table).legends[0].get_texts()]


@pytest.fixture(scope="module")
def characterized():
    return factorbench.load(RAW / "characterize-cpu-001")


def test_a_verdict_that_the_correction_overrules_says_so(characterized):
    table = analysis.main_effects(characterized)
    row = findings.records(table[table.workload == "allreduce"])[0]
    assert "(95% interval 5.282 to 19.6, n=3): inconclusive after Holm's correction" in words.sentence(row, 0.02)
    overruled = (table.verdict == "inconclusive") & ((table.low > 1) | (table.high < 1))
    assert (overruled == (table.inconclusive_because == "correction")).all()
    assert "inconclusive after Holm's correction" in legend(table.tail(2))


def test_step_times_are_predicted_from_a_run_and_from_its_reports_csv(characterized, tmp_path):
    cells = analysis.predict_step_time(characterized)
    assert cells.predicted_step_seconds.tolist() == pytest.approx(cells.step_seconds.tolist())
    assert ((cells.exposed_low >= 0) & (cells.exposed_high <= cells.step_seconds)).all()
    exports.write_csv(cells, tmp_path / "mechanism.csv")
    from_csv, from_run = (
        analysis.predict_step_time(source, bytes_per_second=1e7).predicted_step_seconds
        for source in (pd.read_csv(tmp_path / "mechanism.csv"), characterized)
    )
    assert from_csv.tolist() == pytest.approx(from_run.tolist())
    assert (from_run > cells.step_seconds).all()
    with pytest.raises(BadInput, match="profile: on"):
        analysis.predict_step_time(factorbench.load(RAW / "scaling-cpu-001"))


def test_version_1_of_the_method_gives_the_effects_that_it_published():
    run = factorbench.load(RAW / "factorial-cpu-001")
    table = formats.main_effects_of_version(run, 1)
    # As the first release printed them. Its last row is a crossover, which version 2 marks.
    assert table.high.tolist() == pytest.approx([1.188, 4.850, 1.099, 1.088], abs=0.0005)
    assert table.blocks_needed.tolist()[2:] == [10, 49]
    assert "inconclusive_because" not in table
    assert formats.main_effects_of_version(run, 2).inconclusive_because[3] == "interaction"
    with pytest.raises(BadInput, match="upgrade"):
        formats.main_effects_of_version(run, 3)


def test_a_runs_saving_lies_inside_its_interval():
    printed = command("schedule", RAW / "scaling-cpu-001", "--devices", 2, "--json").json
    assert printed["saving_low"] < printed["saving_seconds"] == pytest.approx(1182.6, abs=0.05)
    assert printed["saving_seconds"] < printed["saving_high"] < printed["sequential_seconds"]


def plain_longest_first(jobs, devices):
    free = [0.0] * devices
    for count, seconds in sorted(jobs, key=lambda job: -job[1]):
        free.sort()
        free[:count] = [free[count - 1] + seconds] * count
    return max(free)


@pytest.mark.parametrize("count", [60, 800])
@pytest.mark.parametrize("widths", [(1,), (1, 2, 4)])
def test_a_schedule_is_never_longer_than_longest_first(count, widths):
    random = np.random.default_rng(count)
    jobs = list(zip(random.choice(widths, count).tolist(), random.uniform(10, 1000, count).tolist(), strict=True))
    table = pd.DataFrame(jobs, columns=["devices", "seconds"]).rename_axis("job").reset_index()
    tables = analysis.schedule(table, 8, limit_seconds=0.01)
    assert tables["summary"].makespan_seconds[0] <= plain_longest_first(jobs, 8) + 1e-6
    for _, on_device in tables["jobs"].explode("on").sort_values("start").groupby("on"):
        assert (on_device.start.to_numpy()[1:] >= on_device.end.to_numpy()[:-1]).all()
    assert len(tables["jobs"]) == count


def test_doctor_gives_a_rate_its_interval_on_the_log_scale(monkeypatch):
    monkeypatch.setattr(
        "factorbench.conductor.preparing.preflight.probe_host", lambda *_: {"copy": [1.0, 1.0, 100.0, 100.0]}
    )
    (probe,) = command("doctor", "--probe", "--json").json["probes"]
    # t(0.975, 3) = 3.182446, and the logs' standard error is ln(10)/√3.
    factor = math.exp(3.182446 * math.log(10) / math.sqrt(3))
    assert [probe["low"], probe["mean"], probe["high"]] == pytest.approx([10 / factor, 10, 10 * factor], rel=1e-5)
