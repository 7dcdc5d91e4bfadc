"""The tutorial's commands run as they are written, but for one block."""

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
def test_the_tutorial_goes_from_a_script_to_a_release_that_verifies(tmp_path):
    page = (ROOT / "docs/tutorial.md").read_text()
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    for name, text in re.findall(r"```yaml\n# (\S+)\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(text)
    commands = [line for block in re.findall(r"```sh\n(.*?)```", page, re.DOTALL) for line in block.splitlines()]
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for line in commands:
        shortened = f"{line} --blocks 1" if line.split()[1] in ("compare", "run") else line
        done = subprocess.run(shortened, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, f"{line}\n{done.stderr}"
    assert done.stdout.strip() in page
    trials = factorbench.load(tmp_path / "runs/study").trials
    assert (len(trials), {*trials["evidence.precision"], *trials["evidence.fused"]}) == (4, {"verified"})
