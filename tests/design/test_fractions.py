"""Fractional designs and excluded cells, from the plan to the effects."""

import itertools

import numpy as np
import pandas as pd
import pytest

from factorbench import analysis
from factorbench.design import combinations
from factorbench.errors import BadInput
from tests import support
from tests.support import command, planned


def switches(count, more=""):
    names = "abcdefghijklmnopqrstuvwxyz"[:count]
    arguments = ", ".join(f"'{{{name}}}'" for name in names)
    factors = ", ".join(f"{name}: [0, 1]" for name in names)
    return f"workloads: [{{name: mine, command: [echo, {arguments}]}}]\nfactors: {{{factors}}}\n{more}\n"


@pytest.mark.parametrize(
    ("factors", "resolution", "cells"),
    [
        (3, 3, 4),
        (7, 3, 8),
        (8, 3, 16),
        (3, 4, 8),
        (4, 4, 8),
        (6, 4, 16),
        (9, 4, 32),
        (5, 5, 16),
        (6, 5, 32),
        (8, 5, 64),
        (20, 4, 64),
    ],
)
def test_a_fraction_is_the_smallest_of_its_resolution_and_starts_at_the_baseline(factors, resolution, cells):
    entries = planned(switches(factors, f"resolution: {resolution}")).entries
    signs = np.array(
        [[2 * int(entry.cell.levels[name]) - 1 for name in "abcdefghijklmnopqrst"[:factors]] for entry in entries]
    )
    assert (len(signs), signs[0].max()) == (cells, -1)
    # Resolution R means that every product of fewer than R columns is balanced.
    terms = (term for size in range(1, resolution) for term in itertools.combinations(range(factors), size))
    assert all(signs[:, term].prod(axis=1).sum() == 0 for term in terms)


def test_a_factor_with_three_levels_is_crossed_with_the_whole_fraction():
    design = switches(4, "resolution: III").replace("d: [0, 1]", "d: [0, 1, 2]")
    assert len(planned(design).entries) == 4 * 3


@pytest.mark.parametrize("factors", [5, 6, 9, 12])
@pytest.mark.slow
def test_plan_suggests_the_fraction_that_it_would_run(factors, tmp_path):
    (tmp_path / "study.yaml").write_text(switches(factors, "blocks: 2"))
    cells = len(combinations.fraction(factors, 4))
    assert f"`resolution: 4`, {cells} of them" in command("plan", tmp_path / "study.yaml").err


def test_the_half_fraction_of_montgomerys_filtration_experiment_gives_his_effects_and_aliases():
    # Design and Analysis of Experiments, example 8.1: a 2^(4-1) design with I = ABCD.
    rates = {"": 45, "AD": 100, "BD": 45, "AB": 65, "CD": 75, "AC": 60, "BC": 80, "ABCD": 96}
    table = pd.DataFrame([{**{name: name in run for name in "ABCD"}, "rate": rate} for run, rate in rates.items()])
    options = {"response": "rate", "factors": list("ABCD"), "linear": True}
    effects = analysis.main_effects(table, **options)
    assert effects.difference.tolist() == pytest.approx([19, 1.5, 14, 16.5])
    assert effects.aliases.tolist() == [["B × C × D"], ["A × C × D"], ["A × B × D"], ["A × B × C"]]
    assert effects.low.isna().all()
    # An interaction here is a difference of differences, which is twice the textbook's effect.
    pairs = analysis.interactions(table, **options)[:3]
    assert (pairs.difference / 2).tolist() == pytest.approx([-1, -18.5, 19])
    assert pairs.aliases.tolist() == [["C × D"], ["B × D"], ["B × C"]]


def test_the_saturated_bicycle_experiment_of_box_hunter_and_hunter_gives_its_effects(tmp_path):
    # Statistics for Experimenters: seven factors in eight runs, with D = AB, E = AC, F = BC and G = ABC.
    rows = [
        [a, b, c, a * b, a * c, b * c, a * b * c, seconds]
        for (c, b, a), seconds in zip(
            itertools.product((-1, 1), repeat=3), [69, 52, 60, 83, 71, 50, 59, 88], strict=True
        )
    ]
    pd.DataFrame(rows, columns=[*"ABCDEFG", "seconds"]).to_csv(tmp_path / "bicycle.csv", index=False)
    options = ["--response", "seconds", "--factors", ",".join("ABCDEFG"), "--linear", "--json"]
    effects = command("effects", tmp_path / "bicycle.csv", *options).json["effects"]
    raised = [row["difference"] * int(row["level"]) for row in effects]
    assert raised == pytest.approx([3.5, 12, 1, 22.5, 0.5, 1, 2.5])
    assert effects[0]["aliases"][:3] == ["B × D", "C × E", "F × G"]


def test_factors_that_always_change_together_get_no_estimate():
    table = pd.DataFrame({"link": list("aabb"), "cpu": list("xxyy"), "os": list("pqpq"), "seconds": [1.0, 1.1, 2, 2.2]})
    assert analysis.main_effects(table, response="seconds", factors=["link", "cpu", "os"]).factor.tolist() == ["os"]


def printing(count, more, expression):
    names = "abcdefg"[:count]
    arguments = ", ".join(f"'-v{name}={{{name}}}'" for name in names)
    seed = "srand({seed} % 1000 * 16 + a + 2*b + 4*c + 8*d)"
    program = f'BEGIN {{ {seed}; printf "%.9f", {expression} * (1 + rand() / 500) }}'
    workload = f"{{name: mine, command: [awk, {arguments}, '{program}'], measure: pattern, pattern: '([\\d.]+)'}}"
    return f"workloads: [{workload}]\nfactors: {{{', '.join(f'{name}: [0, 1]' for name in names)}}}\n{more}\n"


@pytest.mark.slow
def test_a_fractional_run_finds_planted_effects_and_its_fastest_cell_and_releases(tmp_path):
    run = support.run(printing(5, "resolution: 3\nblocks: 3", "0.8^a * 1.1^c"), tmp_path / "run", platform="cpu")
    assert len(run.trials) == 3 * 8
    result = command("effects", run.path, "--json").json
    assert [row["ratio"] for row in result["effects"]] == pytest.approx([0.8, 1, 1.1, 1, 1], abs=0.002)
    assert [row["verdict"] for row in result["effects"]] == [
        "faster",
        "equivalent",
        "slower",
        "equivalent",
        "equivalent",
    ]
    assert all(row["aliases"] for row in result["effects"])
    assert all(level in result["fastest_cells"][0]["cell"] for level in ("a=1", "c=0"))
    assert all(text in command("effects", run.path).out for text in ("cannot be told apart", "after the fact"))
    assert command("report", run.path, "--out", tmp_path / "report").status == 0
    assert "ranked by size" in (tmp_path / "report/report.html").read_text()
    assert command("release", run.path, "--out", tmp_path / "release").status == 0
    assert command("verify", tmp_path / "release").status == 0


@pytest.mark.slow
def test_a_one_block_run_gives_what_order_2_would_and_says_so(tmp_path):
    run = support.run(printing(4, "blocks: 1", "0.8^a"), tmp_path / "run", platform="cpu")
    plain, ordered = (command("effects", run.path, "--json", *more).json for more in ([], ["--order", "2"]))
    assert plain["effects"] == ordered["effects"]
    assert plain["effects"][0]["verdict"] == "faster"
    assert any("--order 2" in warning for warning in plain["warnings"])


def test_excluded_combinations_do_not_run():
    design = "workloads: [ncf, gpt]\nfactors: {precision: [fp32, fp16, bf16], compiler: [none, on]}\ncontrols: off\n"
    design += "exclude:\n- {precision: [half, bf16], compiler: on}\n- {workload: gpt, precision: fp16}\n"
    plan = planned(design)
    cells = {(entry.workload, entry.cell.levels["precision"], entry.cell.levels["compiler"]) for entry in plan.entries}
    assert len(cells) == 7
    assert {cell for cell in cells if cell[1] == "fp16"} == {("ncf", "fp16", "none")}
    assert "leaves out 5 cells" in plan.notes[-1]


def test_an_effect_is_averaged_only_over_the_pairs_that_exclusion_leaves(tmp_path):
    design = printing(2, "exclude: [{a: 1, b: 1}]\nblocks: 2", "2^a * 3^b")
    effects = analysis.main_effects(support.run(design, tmp_path / "run", platform="cpu"))
    assert effects.ratio.tolist() == pytest.approx([2, 3], rel=0.005)
    assert effects.over.tolist() == ["b=0", "a=0"]


def test_an_exclusion_of_gpu_levels_does_not_break_the_cpu_form():
    design = "workloads: ncf\nfactors: {interconnect: [p2p, host], precision: [fp32, fp16]}\ncontrols: off\n"
    design += "exclude: {interconnect: host, precision: fp16}\ncpu: {factors: {interconnect: [shm, socket]}}"
    assert (len(planned(design).entries), len(planned(design, support.host(2)).entries)) == (2, 3)


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ("resolution: 2", "expected 3, 4 or 5"),
        ("exclude: [{z: 1}]", "study.yaml:3: exclude: unknown factor 'z'"),
        ("exclude: [{a: 2}]", "unknown level of a '2'"),
        ("exclude: [a]", "expected factors with their levels"),
        ("exclude: [{a: [0, 1]}]", "leaves out every cell"),
    ],
)
def test_a_bad_fraction_or_exclusion_is_refused_with_its_cause(more, cause):
    with pytest.raises(BadInput, match=cause):
        planned(switches(3, more))


def test_too_many_cells_are_refused_with_a_fraction_that_would_fit():
    with pytest.raises(BadInput, match="`resolution: 4`, 64 of them"):
        planned(switches(20))
