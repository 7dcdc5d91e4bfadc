import ctypes
import gc
import os
import subprocess
import sys
from pathlib import Path

import hypothesis
import pynvml
import pytest

from tests.doubles import torch_server

pytest_plugins = ["tests.framework_guard", "tests.protected"]
DOUBLES = Path(__file__).parent / "doubles"

# The tests' tensors are tiny, and a second thread only spins beside the ranks.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Each test process claims devices apart from the others, and from any real experiment on this host.
os.environ["FACTORBENCH_CLAIM_SCOPE"] = f"tests {os.getpid()}"
# As in the command line: the default threshold would scan the libraries' long-lived objects again and again.
gc.set_threshold(100_000)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.get_closest_marker("long") is None)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Make the interpreters cheaper that a slow test or its fixtures start."""
    with pytest.MonkeyPatch.context() as patch:
        if item.get_closest_marker("framework") or item.get_closest_marker("slow"):
            patch.setenv("PYTHONPATH", str(DOUBLES / "startup"), prepend=os.pathsep)
        if item.get_closest_marker("framework"):
            patch.setattr(subprocess, "Popen", torch_server.Popen)
        return (yield)


def pytest_sessionfinish():
    torch_server.stop_servers()


@pytest.fixture(scope="session")
def shared():
    """Return the folder of real logs and textbook data, or skip the test."""
    if "FACTORBENCH_TEST_DATA" not in os.environ:
        pytest.skip("FACTORBENCH_TEST_DATA does not name the folder of real logs and textbook data")
    return Path(os.environ["FACTORBENCH_TEST_DATA"])


@pytest.fixture
def read(tmp_path):
    """Return a function that reads text as a file, and gives its values, tables and warnings in one dictionary."""
    from factorbench.readers import detect

    def read_text(text):
        (tmp_path / "file").write_text(text)
        reading = detect.read_path(tmp_path / "file")
        return reading.values | reading.tables | {"warnings": " ".join(reading.warnings)}

    return read_text


@pytest.fixture
def blank_figures(monkeypatch):
    """Save this process's figures as empty files. Rendering them takes two thirds of the time of a run's report."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, path, **_: Path(path).touch())


@pytest.fixture(scope="session")
def stub_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nvml")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", DOUBLES / "nvml_stub.c"], check=True)
    return folder


@pytest.fixture
def stub_nvml(stub_folder, monkeypatch, tmp_path):
    """Put the stub library behind the real pynvml, in this process and in those that it starts."""
    monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(str(stub_folder / "libnvidia-ml.so.1")))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{stub_folder}:{os.environ.get('LD_LIBRARY_PATH', '')}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (tmp_path / "traffic").write_text("0")
    monkeypatch.setenv("STUB_TRAFFIC", str(tmp_path / "traffic"))


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    """Return the path of a stand-in for a framework's interpreter, whose ranks follow a script."""
    path = tmp_path_factory.mktemp("scripted") / "python"
    path.write_text(
        '#!/bin/sh\ncase " $* " in *" rank:forking_parent "*) role=parent ;; *) role=rank ;; esac\n'
        f'exec "{sys.executable}" -S "{DOUBLES}/scripted_$role.py" "$@"\n'
    )
    path.chmod(0o755)
    return str(path)
