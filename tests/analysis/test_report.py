import json
import re
import shutil

import pandas as pd
import pytest

import factorbench
from factorbench import analysis
from factorbench.analysis.presenting import views
from factorbench.analysis.presenting.columns import field
from factorbench.analysis.report import exports
from tests import support
from tests.support import BRIEF, command

HOSTILE = "=<script>$x_%&"


@pytest.fixture(scope="module")
def folder(scripted, tmp_path_factory):
    design = (
        f"workloads: ncf\nquestion: '{HOSTILE}'\nplatform: cpu\nblocks: 3\nfactors:\n  interconnect: [shm, socket]\n"
        f"  precision: [fp32, tf32, bf16]\n  env.NOTE: [plain, '{HOSTILE}']\ncontrols: off\n"
    )
    path = tmp_path_factory.mktemp("report") / "run"
    support.run(design + BRIEF, path, scripted, {"socket": {"slowdown": 1.25}})
    assert command("report", path).out == f"{path}/report/report.html\n"
    return path


def test_the_report_is_self_contained_and_says_where_its_numbers_came_from(folder):
    page = (folder / "report/report.html").read_text()
    assert all(link.startswith(("data:", "#")) for link in re.findall(r'(?:src|href)="([^"]*)', page))
    for words in ("Measured on the CPU", "interconnect=socket takes 1.25", "tensor cores", "Its evidence is unknown"):
        assert words in page


def test_figures_and_tables_lie_beside_it(folder):
    names = {str(path.relative_to(folder / "report")) for path in folder.glob("report/*/*")}
    assert names >= {f"figures/{name}.{kind}" for name in ("effects", "interactions") for kind in ("pdf", "png")}
    assert names >= {f"tables/{name}.{kind}" for name in ("effects", "anova", "skipped") for kind in ("csv", "tex")}
    saved = pd.read_csv(folder / "report/tables/effects.csv")
    assert saved.ratio.tolist() == pytest.approx(analysis.main_effects(factorbench.load(folder)).ratio.tolist())


def test_a_users_text_stays_text(folder):
    assert "<script>" not in (folder / "report/report.html").read_text()
    assert r"=\textless{}script\textgreater{}\$x\_\%\&" in (folder / "report/tables/effects.tex").read_text()
    assert f"'{HOSTILE}" in pd.read_csv(folder / "report/tables/effects.csv").level.tolist()


@pytest.mark.slow
def test_several_runs_share_one_report(tmp_path):
    small = support.RAW / "interconnect-cpu-001"
    assert command("report", small, small, "--out", tmp_path).status == 0
    assert (tmp_path / "report.html").read_text().count("<article") == 2


def test_a_run_with_no_finished_group_still_opens(folder, tmp_path):
    shutil.copy(folder / "run.json", tmp_path)
    assert command("effects", tmp_path, "--json").json["effects"] == []
    assert "0 of its 3 blocks" in command("report", tmp_path).err


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "not a run folder"), ("{", "damaged"), (json.dumps({"format": 99}), "upgrade")]
)
def test_a_folder_that_is_no_run_is_named(tmp_path, content, cause):
    if content:
        (tmp_path / "run.json").write_text(content)
    done = command("effects", tmp_path)
    assert (done.status, cause in done.err) == (2, True)


def latex_of(texts, heading="Text"):
    return exports.latex(views.view("key", "Title", "", pd.DataFrame({"x": texts}), {heading: field("x")}), "Source")


def test_latex_holds_no_command_of_a_users():
    lines = latex_of([r"\input{x}", "[1cm]", "*a\nb", "~^#|"], heading="a_b × 2").splitlines()
    assert lines[1:] == [
        r"\begin{tabular}{l}",
        r"\toprule",
        r"a\_b $\times$ 2 \\",
        r"\midrule",
        r"\textbackslash input\{x\} \\",
        r"{[}1cm] \\",
        r"{*}a b \\",
        r"\textasciitilde \textasciicircum \#\textbar{} \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]


def test_latex_has_every_row_whatever_pandas_would_display():
    with pd.option_context("styler.render.max_elements", 3, "styler.render.max_rows", 2):
        assert latex_of(["row"] * 10).count(r"row \\") == 10
