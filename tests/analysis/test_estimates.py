import itertools
import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from benchmarks import coverage
from factorbench import analysis
from factorbench.analysis import findings
from factorbench.analysis.analyses import costs
from factorbench.analysis.estimating import diagnostics, verdicts
from factorbench.errors import BadInput

PAIRED = {"response": "t", "factors": ["f"], "block": "block"}
CROSSED = {"response": "t", "factors": ["a", "b"], "block": "block"}


def paired(ratios, unit=1):
    rows = [
        (block, f, unit * (block + 1) * t)
        for block, ratio in enumerate(ratios)
        for f, t in (("base", 1), ("new", ratio))
    ]
    return pd.DataFrame(rows, columns=["block", "f", "t"])


def crossed(blocks=4):
    """a doubles the time, b halves it, and together they cost 1.21 more."""
    cells = itertools.product(range(blocks), (0, 1), (0, 1))
    return pd.DataFrame(
        [(k, a, b, (k + 1) * 2**a * 0.5**b * 1.21 ** (a * b)) for k, a, b in cells], columns=["block", "a", "b", "t"]
    )


@pytest.mark.parametrize("blocks", [5, 10])
@pytest.mark.parametrize("interaction", [False, True])
@pytest.mark.slow
def test_intervals_cover_under_drift_unequal_noise_and_missing_cells(blocks, interaction):
    estimates = coverage.estimates(coverage.simulate(coverage.Scenario(blocks, missing=0.1)), interaction)
    assert 0.93 <= coverage.covered(estimates, coverage.TRUE_INTERACTION if interaction else coverage.TRUE_MAIN) <= 0.97


def test_the_interval_is_the_paired_t_interval_of_the_logs():
    ratios = [1.31, 1.22, 1.4, 1.28]
    (effect,) = analysis.main_effects(paired(ratios), **PAIRED).to_dict("records")
    test = stats.ttest_1samp(np.log(ratios), 0)
    assert [effect["low"], effect["high"]] == pytest.approx(np.exp(test.confidence_interval()))
    assert (effect["ratio"], effect["p"]) == pytest.approx((stats.gmean(ratios), test.pvalue))


def test_without_blocks_the_interval_is_welchs():
    base, new = [1.0, 1.02, 0.99], [1.5, 1.1, 1.9, 1.3, 1.4]
    table = pd.DataFrame({"f": ["base"] * 3 + ["new"] * 5, "t": base + new})
    effect = analysis.main_effects(table, response="t", factors=["f"]).iloc[0]
    expected = stats.ttest_ind(np.log(new), np.log(base), equal_var=False).confidence_interval()
    assert [effect.low, effect.high] == pytest.approx(np.exp(expected))


def test_main_effects_interactions_and_simple_effects_by_hand():
    assert analysis.main_effects(crossed(), **CROSSED).ratio.tolist() == pytest.approx([2 * 1.1, 0.5 * 1.1])
    assert analysis.interactions(crossed(), **CROSSED).ratio.tolist() == pytest.approx([1.21])
    assert analysis.simple_effects(crossed(), **CROSSED).ratio.tolist() == pytest.approx([2, 2.42, 0.5, 0.605])


def test_a_cell_that_never_ran_leaves_the_other_estimates_right():
    effects = analysis.main_effects(crossed().query("a + b < 2"), **CROSSED)
    assert effects.ratio.tolist() == pytest.approx([2, 0.5])
    assert effects.over.tolist() == ["b=0", "a=0"]


def test_a_block_that_lacks_a_cell_is_left_out_and_not_averaged_over_fewer_cells():
    effects = analysis.main_effects(crossed().iloc[:-1], **CROSSED)
    assert (effects.ratio.tolist(), effects.n.tolist()) == (pytest.approx([2.2, 0.55]), [3, 3])


def test_repeats_inside_a_block_are_not_taken_for_more_blocks():
    table = paired([1.1, 1.3, 1.2])
    pd.testing.assert_frame_equal(
        analysis.main_effects(pd.concat([table] * 50), **PAIRED), analysis.main_effects(table, **PAIRED)
    )


def test_a_factor_confounded_with_the_blocks_gets_no_estimate():
    table = pd.DataFrame({"block": [1, 2, 3, 4], "f": ["base", "base", "new", "new"], "t": [1, 1.1, 2, 2.1]})
    results = findings.of_table(table, "t", [], **PAIRED)
    assert results.tables["effects"].empty
    assert "f=new has no estimate: no block holds both levels." in results.warnings


@pytest.mark.parametrize(
    ("ratios", "verdict"),
    [
        ([1.30, 1.31, 1.29], "slower"),
        ([0.70, 0.71, 0.69], "faster"),
        ([1.0100, 1.0101, 1.0099], "equivalent"),
        ([1, 1, 1], "equivalent"),
        ([2, 2, 2], "slower"),
        ([0.9, 1.2, 1.0], "inconclusive"),
        ([3.0], "inconclusive"),
    ],
)
def test_verdicts(ratios, verdict):
    assert analysis.main_effects(paired(ratios, unit=1.0137), **PAIRED).verdict.tolist() == [verdict]


def test_one_block_gives_no_interval_and_says_so():
    results = findings.of_table(paired([1.5]), "t", [], **PAIRED)
    (effect,) = results.as_json()["effects"]
    assert (effect["ratio"], effect["low"], effect["high"], effect["p_adjusted"]) == (
        pytest.approx(1.5),
        None,
        None,
        None,
    )
    assert results.warnings == ["One block gives no interval, and so no verdict: run two or more."]


def test_holm_by_hand():
    assert verdicts.holm([0.01, math.nan, 0.04, 0.03]) == pytest.approx([0.03, math.nan, 0.06, 0.06], nan_ok=True)


def test_the_correction_spans_workloads_and_leaves_the_intervals_alone():
    one = paired([1.10, 1.20, 1.06, 1.15])
    alone = analysis.main_effects(one, **PAIRED).iloc[0]
    among = analysis.main_effects(pd.concat([one.assign(w=w) for w in "vwxyz"]), by="w", **PAIRED).iloc[0]
    assert (alone.verdict, among.verdict) == ("slower", "inconclusive")
    assert (among.p_adjusted, among.low) == pytest.approx((5 * alone.p_adjusted, alone.low))


@pytest.mark.parametrize("linear", [False, True])
def test_a_lower_throughput_is_slower(linear):
    effect = analysis.main_effects(paired([0.5] * 8), higher_is_better=True, linear=linear, **PAIRED).iloc[0]
    assert effect.verdict == "slower"
    assert effect["difference" if linear else "ratio"] == pytest.approx(-2.25 if linear else 2)


def test_the_blocks_needed_match_a_power_table():
    # An effect of half a standard deviation needs 34 pairs for 80% power (Cohen).
    logs = 0.1 + 0.2 * stats.zscore([-1, 0, 1, 2], ddof=1)
    assert analysis.main_effects(paired(np.exp(logs)), **PAIRED).blocks_needed.tolist() == [34]


@given(st.lists(st.floats(0.5, 2), min_size=2, max_size=8), st.floats(1e-6, 1e6), st.randoms(use_true_random=False))
def test_unit_and_row_order_change_nothing_and_swapping_the_baseline_inverts(ratios, unit, random):
    table = paired(ratios)
    plain = analysis.main_effects(table, resolution=0.001, **PAIRED).iloc[0]
    mixed = table.assign(t=table.t * unit).iloc[random.sample(range(len(table)), len(table))]
    swapped = analysis.main_effects(mixed, baselines={"f": "new"}, resolution=0.001 * unit, **PAIRED).iloc[0]
    assert [1 / swapped.ratio, 1 / swapped.high, 1 / swapped.low] == pytest.approx([plain.ratio, plain.low, plain.high])


def test_an_outlying_block_is_flagged_and_kept():
    results = findings.of_table(paired([1.20, 1.21, 1.19, 2.4, 1.2, 1.22, 1.18, 1.21]), "t", [], **PAIRED)
    assert (results.tables["outliers"].block.tolist(), results.tables["effects"].n.tolist()) == ([3], [8])


def test_sound_blocks_are_flagged_about_one_time_in_twenty():
    samples = np.random.default_rng(0).normal(size=(2000, 10))
    assert 0.03 < np.mean([bool(diagnostics.outliers(sample)) for sample in samples]) < 0.1


@pytest.mark.parametrize(("slope", "warned"), [(0, 0), (-0.01, 1)])
def test_steps_that_never_settle_are_warned_of(slope, warned):
    launch, turn = (indices.ravel() for indices in np.indices((5, 24)))
    y = slope * turn + np.random.default_rng(0).normal(0, 0.02, len(turn))
    logs = pd.DataFrame({"workload": "w", "cell": "c", "launch": launch, "turn": turn + 1, "y": y})
    assert len(list(diagnostics.unsettled(logs))) == warned


@pytest.mark.parametrize(("compiled_step", "repay"), [(0.08, 1500), (0.12, math.nan)])
def test_compile_time_is_repaid_only_by_a_real_saving(compiled_step, repay):
    levels = (("none", 0.1, 1), ("xla", compiled_step, 31))
    rows = [("w", block, level, step, extra + 2 * step) for block in range(3) for level, step, extra in levels]
    trials = pd.DataFrame(rows, columns=["workload", "block", "compiler", "step_seconds", "first_steps_seconds"])
    row = costs.compilation(trials, ["compiler"]).iloc[0]
    assert [row.compile_seconds, row.repay_steps] == pytest.approx([30, repay], nan_ok=True)


def test_a_time_of_zero_is_an_error_and_no_infinite_ratio():
    with pytest.raises(BadInput, match=r"row 3: t is 0\.0, and a ratio needs values above zero"):
        analysis.main_effects(paired([1.5, 0]), **PAIRED)
