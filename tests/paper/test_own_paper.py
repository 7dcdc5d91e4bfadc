"""The figures and the paper of a user's own runs leave the committed ones alone."""

from pathlib import Path

import pytest
from matplotlib.figure import Figure

from paper import build, figures, material


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """Return a stand-in for the repository, whose paper has one figure and takes no time to compute."""
    (tmp_path / "figures").mkdir()
    (tmp_path / "figures/batch.pdf").write_text("committed")
    monkeypatch.setattr(material, "ROOT", tmp_path)
    monkeypatch.setattr(figures, "OWN_ROOT", tmp_path / figures.OWN_ROOT.name)
    monkeypatch.setattr(material, "runs", lambda paths: [])
    topics = {"batch": material.Topic({}, figure=Figure((1, 1))), "ablation": None}
    monkeypatch.setattr(figures, "topics", lambda runs: topics)
    monkeypatch.setattr(
        build.typst, "compile", lambda template, root, **_: Path(root, "figures/batch.pdf").read_bytes()
    )
    return tmp_path


@pytest.mark.parametrize(("target", "printed"), [(figures, "my-paper/figures"), (build, "my-paper/paper/paper.pdf")])
def test_own_runs_are_written_to_a_folder_of_their_own_which_is_named(checkout, capsys, target, printed):
    target.main([Path("runs/mine")])
    assert (checkout / "figures/batch.pdf").read_text() == "committed"
    assert sorted(path.name for path in checkout.iterdir()) == ["figures", "my-paper"]
    assert (checkout / "my-paper/figures/batch.pdf").read_bytes().startswith(b"%PDF")
    assert (checkout / printed).exists()
    assert str(checkout / printed) in capsys.readouterr().out


def test_a_figure_of_earlier_runs_does_not_stay_beside_those_of_the_present_ones(checkout):
    (checkout / "my-paper/figures").mkdir(parents=True)
    for name in ("ablation.png", "notes.txt"):
        (checkout / "my-paper/figures" / name).touch()
    figures.main([Path("runs/mine")])
    assert {path.name for path in (checkout / "my-paper/figures").iterdir()} == {"batch.pdf", "batch.png", "notes.txt"}


def test_the_bundled_runs_alone_still_give_the_committed_figures(checkout):
    figures.main([])
    assert (checkout / "figures/batch.pdf").read_bytes().startswith(b"%PDF")


def test_git_ignores_the_folder():
    assert f"/{figures.OWN_ROOT.name}/" in (material.ROOT / ".gitignore").read_text().split()
