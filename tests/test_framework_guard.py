"""The guard that keeps frameworks out of `make check`. Empty modules stand for the frameworks here."""

import os
import subprocess
import sys

from tests.support import ROOT

TESTS = """
import subprocess, sys
import pytest

def test_unmarked_import():
    import jax

def test_unmarked_child():
    subprocess.run([sys.executable, "-Pc", "import torch"], check=False)

def test_no_framework():
    subprocess.run([sys.executable, "-Pc", "import json"], check=True)

@pytest.mark.framework
def test_marked_child():
    subprocess.run([sys.executable, "-Pc", "import torch"], check=True)
"""


def pytest_output(folder, files, *options):
    for name, text in ({"jax.py": "", "torch.py": "", "pytest.ini": "[pytest]\nmarkers = framework"} | files).items():
        (folder / name).write_text(text)
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)]),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    line = [sys.executable, "-m", "pytest", "-p", "tests.framework_guard", "-q", *options]
    return subprocess.run(line, cwd=folder, env=environment, capture_output=True, text=True, check=False).stdout


def test_an_unmarked_test_fails_if_it_imports_or_starts_a_framework(tmp_path):
    output = pytest_output(tmp_path, {"test_some.py": TESTS})
    assert "test_unmarked_import uses jax" in output
    assert "test_unmarked_child uses torch" in output
    assert "2 failed, 2 passed" in output


def test_a_marked_file_is_not_imported_and_an_unmarked_one_may_import_no_framework(tmp_path):
    files = {
        "test_marked.py": "import pytest\npytestmark = pytest.mark.framework\nopen('imported', 'w').close()",
        "test_unmarked.py": "import jax",
    }
    assert "test_unmarked.py imports jax when it is collected" in pytest_output(tmp_path, files, "-m", "not framework")
    assert not (tmp_path / "imported").exists()
