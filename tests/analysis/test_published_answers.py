"""Textbook data through the command line, against the answers that their authors printed."""

import json

import pandas as pd
import pytest

from factorbench import analysis
from tests.support import command


@pytest.fixture
def case(shared):
    answers = json.loads((shared / "statistics/answers.json").read_text())

    def run(name, response, factors, *options):
        path = shared / f"statistics/{name}.csv"
        outcome = command("effects", path, "--response", response, "--factors", factors, "--linear", "--json", *options)
        return outcome.json, {row["term"]: row for row in outcome.json["anova"]}, answers[name]["published"]

    return run


@pytest.mark.parametrize(
    ("name", "digits"), [("nist_sirstv", 1e-9), ("nist_atmwtag", 1e-9), ("nist_smls04", 1e-9), ("nist_smls07", 1e-4)]
)
def test_nists_certified_anovas(case, name, digits):
    # SmLs07's values have thirteen leading digits in common, and a double holds three more.
    _, terms, published = case(name, "y", "group")
    between, within = terms["group"], terms["residual"]
    assert (between["df"], within["df"]) == (published["df_between"], published["df_within"])
    assert [between["F"], between["sum_of_squares"], within["sum_of_squares"]] == pytest.approx(
        [published["F"], published["ss_between"], published["ss_within"]], rel=digits, abs=0
    )


def test_npk_with_its_confounded_interaction(case):
    found, terms, published = case("npk", "yield", "N,P,K", "--block", "block")
    assert {name: round(row["sum_of_squares"], 1) for name, row in terms.items()} == published["ss"]
    assert {name: round(terms[name]["F"], 3) for name in published["F"]} == published["F"]
    assert terms["residual"]["df"] == published["df_residual"]
    effects = {row["factor"]: row for row in found["effects"]}
    for name, p in published["p"].items():
        assert [terms[name]["p"], effects[name]["p"]] == pytest.approx([p, p], rel=0.002)


def test_npk_without_blocks(case):
    _, terms, published = case("npk", "yield", "N,P,K")
    expected = published["without_blocks"]
    assert round(terms["N"]["F"], 3) == expected["F_N"]
    assert (round(terms["residual"]["sum_of_squares"], 1), terms["residual"]["df"]) == (491.6, expected["df_residual"])


def test_students_sleep_data(case):
    found, _, published = case("sleep", "extra", "drug", "--block", "subject", "--baseline", "drug=2")
    (effect,) = found["effects"]
    assert [effect["difference"], effect["low"], effect["high"]] == pytest.approx(
        [published["mean"], *published["ci95"]]
    )
    assert (round(effect["p_adjusted"], 6), effect["n"]) == (published["p"], published["df"] + 1)


def test_nists_ceramic_strength(case):
    found, terms, published = case("nist_ceramic", "strength", "speed,rate,grit,direction,batch", "--order", 3)
    assert {name: round(row["sum_of_squares"]) for name, row in terms.items()} == published["ss"]
    assert {name: terms[name]["F"] for name in published["F"]} == pytest.approx(published["F"], rel=1e-5)
    assert 1 - terms["residual"]["share"] == pytest.approx(published["r2"])
    # t(0.975, 6) = 2.446912, and an effect's standard error is 2 rmse/√32.
    half = 2.446912 * 2 * published["rmse"] / 32**0.5
    assert [row["high"] - row["difference"] for row in found["effects"]] == pytest.approx([half] * 5, rel=1e-5)


def test_jains_two_by_two(case):
    found, terms, published = case("jain_2x2", "mips", "memory_mb,cache_kb", "--higher-is-better")
    assert [row["difference"] / 2 for row in found["effects"]] == pytest.approx(
        [published["memory"], published["cache"]]
    )
    assert found["interactions"][0]["difference"] / 4 == pytest.approx(published["interaction"])
    assert [round(100 * row["share"]) for row in terms.values()] == [76, 19, 5, 0]
    assert {row["low"] for row in found["effects"]} == {None}


def test_kalibera_and_joness_variance_components(shared):
    published = json.loads((shared / "statistics/answers.json").read_text())["kalibera_3level"]["published"]
    table = pd.read_csv(shared / "statistics/kalibera_3level.csv")
    for nesting, expected in ((["build", "execution"], published), (["build"], published["execution_level_dropped"])):
        components = analysis.variance_components(table, "time", nesting).round(1)
        assert (components.variance_of_means.tolist(), components.variance.tolist()) == (expected["S2"], expected["T2"])
