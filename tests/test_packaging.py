"""Builds from a zip of the repository, in which each symbolic link has become a text file. No network is used."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support import ROOT

LINKED_FOLDERS = ("analysis", "experiments", "workloads")
# Everything else in the repository plays no part in a build.
BUILD_INPUTS = ("pyproject.toml", "setup.py", "README.md", "LICENSE", "factorbench", *LINKED_FOLDERS)


def python(*arguments, cwd, **variables):
    line = [sys.executable, *map(str, arguments)]
    done = subprocess.run(line, cwd=cwd, env=os.environ | variables, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout


def install(requirement, target):
    options = ["--no-index", "--no-deps", "--no-build-isolation", "--no-compile", "--disable-pip-version-check"]
    python("-m", "pip", "install", *options, "--target", target, requirement, cwd=target.parent)


def files_under(folder):
    """Return the files and links under a folder, without following the links."""
    paths = [folder, *folder.rglob("*")]
    return [path for path in paths if (path.is_symlink() or path.is_file()) and "__pycache__" not in path.parts]


def package_files():
    """Return the names that the package's files must have in a wheel."""
    names = {str(path.relative_to(ROOT)) for path in files_under(ROOT / "factorbench")}
    for folder in LINKED_FOLDERS:
        names.discard(f"factorbench/{folder}")
        names |= {f"factorbench/{path.relative_to(ROOT)}" for path in files_under(ROOT / folder)}
    return {name for name in names if "/notebooks/" not in name}


def packaged_files(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name for name in archive.namelist() if ".dist-info/" not in name}


@pytest.fixture
def unzipped(tmp_path):
    with zipfile.ZipFile(tmp_path / "source.zip", "w", strict_timestamps=False) as archive:
        for name in BUILD_INPUTS:
            for path in files_under(ROOT / name):
                if path.is_symlink():
                    archive.writestr(str(path.relative_to(ROOT)), os.readlink(path))
                else:
                    archive.write(path, path.relative_to(ROOT))
    shutil.unpack_archive(tmp_path / "source.zip", tmp_path / "source")
    assert (tmp_path / "source/factorbench/workloads").read_text() == "../workloads"
    return tmp_path / "source"


@pytest.mark.slow
def test_a_wheel_from_a_zip_is_whole_and_lists_and_plans_outside_the_repository(unzipped, tmp_path):
    python("-m", "build", "--wheel", "--no-isolation", cwd=unzipped)
    (wheel,) = unzipped.glob("dist/*.whl")
    assert packaged_files(wheel) == package_files()
    installed = tmp_path / "installed"
    install(wheel, installed)
    shutil.rmtree(unzipped)

    # Without `site`, an editable install of the repository cannot supply what the wheel lacks.
    search_path = [str(installed), *(entry for entry in sys.path if "site-packages" in entry)]

    def factorbench(*arguments):
        script = installed / "bin/factorbench"
        return json.loads(python("-S", script, *arguments, "--json", cwd=tmp_path, PYTHONPATH=":".join(search_path)))

    assert {"resnet50", "ncf"} <= {workload["name"] for workload in factorbench("list")["workloads"]}
    assert factorbench("plan", "interconnect", "--platform", "cpu")["frameworks"] == ["torch"]


@pytest.mark.slow
def test_a_wheel_from_an_sdist_is_whole(unzipped):
    # Without --wheel, `build` makes an sdist first, and the wheel from that.
    python("-m", "build", "--no-isolation", cwd=unzipped)
    (wheel,) = unzipped.glob("dist/*.whl")
    assert packaged_files(wheel) == package_files()


@pytest.mark.slow
def test_an_editable_install_from_a_zip_restores_the_links_and_runs_from_the_source(unzipped, tmp_path):
    installed = tmp_path / "installed"
    install(f"--editable={unzipped}", installed)
    code = f"import site; site.addsitedir({str(installed)!r}); import factorbench.workloads as w; print(w.__file__)"
    imported_file = Path(python("-S", "-c", code, cwd=tmp_path, PYTHONPATH="").strip())
    assert imported_file.resolve() == unzipped / "workloads/__init__.py"
    assert [(unzipped / "factorbench" / name).resolve() for name in LINKED_FOLDERS] == [
        unzipped / name for name in LINKED_FOLDERS
    ]


@pytest.mark.parametrize("name", ["analysis", "workloads"])
def test_a_linked_folder_cannot_be_imported_by_its_own_name(name, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    with pytest.raises(ImportError, match=rf"import it as factorbench\.{name}"):
        __import__(name)
