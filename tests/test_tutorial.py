"""The tutorial's commands run as they are written, but for one block and with a shorter timing."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import factorbench
from tests.support import ROOT


@pytest.mark.framework
@pytest.mark.long
def test_the_tutorial_goes_from_a_script_to_a_release_that_verifies(tmp_path):
    page = (ROOT / "docs/tutorial.md").read_text()
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    for name, text in re.findall(r"```yaml\n# (\S+)\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(text.replace("timing: {", "timing: {rounds: 2, warm_up_seconds: 0, "))
    commands = [line for block in re.findall(r"```sh\n(.*?)```", page, re.DOTALL) for line in block.splitlines()]
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    printed = {}
    for line in commands:
        shortened = f"{line} --blocks 1 --horizon 1s" if line.split()[1] in ("compare", "run") else line
        done = subprocess.run(shortened, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, f"{line}\n{done.stderr}"
        printed[line.split()[1]] = done.stdout

    of_compare, of_run, of_verify = re.findall(r"```text\n(.*?)```", page, re.DOTALL)
    statement, verdict = of_verify.splitlines()
    assert statement in printed["release"].splitlines()
    assert printed["verify"].splitlines() == [verdict]
    # The numbers differ from host to host, but these words of the page do not.
    for name, shown, words in (
        ("compare", of_compare, "`python examples/train.py --fused` takes"),
        ("compare", of_compare, "for the same examples"),
        ("run", of_run, "precision: bf16 vs fp32"),
        ("run", of_run, "fused: --fused vs (empty)"),
        ("effects", of_run, "Cells"),
    ):
        assert words in " ".join(shown.split())
        assert words in " ".join(printed[name].split())
    assert "<img" in (tmp_path / "runs/study/report/report.html").read_text()
    trials = factorbench.load(tmp_path / "runs/study").trials
    assert (len(trials), {*trials["evidence.precision"], *trials["evidence.fused"]}) == (4, {"verified"})
