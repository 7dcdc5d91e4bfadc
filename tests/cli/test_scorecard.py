"""One comparison of many arms of a real torch script: its ratios, its scorecard, its gates and its width."""

import shlex
import sys

import pytest

import factorbench
from factorbench.store.reader import stored_trials
from tests.support import DOUBLES, command, started

pytestmark = [pytest.mark.framework, pytest.mark.long]
LINE = "python train.py"
ARMS = {name: f"{LINE} {name}" for name in ("larger_batch", "checkpoints", "by_hand", "lazy", "nan", "hogwild")}
ARMS["two_stages"] = f"{LINE} && {LINE} slow"


def test_each_arm_gets_its_ratio_and_its_scorecard_in_80_columns(tmp_path, monkeypatch):
    """One test, since each launch costs an import of torch."""
    (tmp_path / "train.py").write_text((DOUBLES / "short_script.py").read_text())
    monkeypatch.setenv("PATH", shlex.quote(sys.executable.rpartition("/")[0]), prepend=":")
    process = started("compare", LINE, *ARMS.values(), "--blocks=1", "--platform=cpu", "--out=run", cwd=tmp_path)
    out, err = process.communicate()
    assert process.returncode == 0, err
    assert max(map(len, (out + err).splitlines())) <= 80
    said = " ".join(out.split())
    assert f"over all of the training (60 steps), `{ARMS['by_hand']}` takes 1.000× as long" in said
    assert "Progress was counted in the examples that the model was given." in said
    assert "diverged at step 23" in said

    result, names = command("effects", tmp_path / "run", "--json").json, {line: name for name, line in ARMS.items()}
    ratios = {names[effect["level"]]: effect["ratio"] for effect in result["effects"]}
    # The first four steps count as set-up, and a second stage's first step does too.
    expected = {"larger_batch": 34 / 40, "checkpoints": 1.16 / 0.56, "two_stages": (0.56 + 59 * 0.03) / 1.15}
    assert ratios.pop("hogwild") == pytest.approx(0.5, abs=0.1)
    assert ratios == pytest.approx(expected | {"by_hand": 1, "lazy": 1, "nan": 1})
    for_a_step = {names[row["level"]]: row["ratio"] for row in result["counts"] if row["per"] == "step"}
    assert for_a_step["larger_batch"] == pytest.approx(3.4)

    card = {names.get(row["arm"], "baseline"): row for row in result["scorecard"]}
    losses = {"baseline": "baseline", "lazy": "differs", "nan": "diverged", "larger_batch": "not checked"}
    losses |= {"hogwild": "not checked"} | dict.fromkeys(("checkpoints", "by_hand", "two_stages"), "matches")
    assert {name: row["loss"] for name, row in card.items()} == losses
    assert card["baseline"]["units_per_second"] == pytest.approx(800)
    assert all(row["peak_memory_bytes"] > 1e7 for row in card.values())
    # The second stage imports torch again.
    assert card["two_stages"]["setup_seconds"] > card["baseline"]["setup_seconds"] / 2 + 0.5

    for gate, is_strict in (("slower", False), ("not-equivalent", True)):
        failures = " ".join(command("effects", tmp_path / "run", "--fail-if", gate).err.split())
        assert f"--fail-if {gate}: `{ARMS['nan']}` diverged at step 23" in failures
        assert (f"--fail-if {gate}: the loss of `{ARMS['lazy']}` differs" in failures) == is_strict

    assert all(trial.training.ended for trial in stored_trials(factorbench.load(tmp_path / "run")))
    assert command("release", tmp_path / "run", "--out", tmp_path / "release").status == 0
    assert command("verify", tmp_path / "release").status == 0
    (trials,) = (tmp_path / "run").glob("groups/*/trials.json")
    trials.write_text(trials.read_text().replace('"first_step":5', '"first_step":9'))
    command("release", tmp_path / "run", "--out", tmp_path / "changed")
    assert "training is not that of its steps" in command("verify", tmp_path / "changed").err
