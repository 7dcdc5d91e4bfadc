"""Score three models and trivial baselines on held-out real data: `python -m benchmarks.real_data FOLDER`.

It needs Debian's dataset-fashion-mnist and r-cran-dslabs, German gettext catalogues, and `pip install rdata`.
"""

import argparse
import contextlib
import gettext
import random
import subprocess
import sys
import zlib
from pathlib import Path
from typing import Any

import numpy as np

import factorbench
from factorbench.analysis import findings
from factorbench.analysis.presenting import style
from factorbench.workloads.contract import Setting
from factorbench.workloads.datasets.images import Images
from factorbench.workloads.datasets.movielens import MovieLens

_FASHION = "/usr/share/datasets/fashion-mnist"
_DESIGN = f"""
measure: quality
platform: cpu
blocks: 1
workloads:  # The targets are out of reach, so that each curve runs to its cap.
  - {{name: resnet50, data: {_FASHION}, batch: 32, target: 1, every: 150, cap: 80s}}
  - {{name: ncf, data: movielens, batch: 1024, target: 1, every: 100, cap: 20s}}
  - {{name: transformer, data: german, batch: 48, target: 100, every: 500, cap: 540s}}
fixed: {{size: small}}
"""


def _write_ratings(source: Path, folder: Path) -> None:
    import rdata

    folder.mkdir(exist_ok=True)
    # R keeps a package's data in one file of zlib blocks, each behind its length, with an index beside it.
    start, length = rdata.read_rds(source / "Rdata.rdx")["variables"]["movielens"]
    serialized = zlib.decompress((source / "Rdata.rdb").read_bytes()[start + 4 : start + length])
    table = rdata.conversion.convert(rdata.parser.parse_data(serialized, extension=".rds"))
    table[["userId", "movieId", "rating", "timestamp"]].to_csv(folder / "ratings.csv", index=False)


def _write_pairs(folder: Path) -> list[tuple[str, str]]:
    """Write English and German sentences, and return the held-out pairs. No English sentence is in both parts."""
    pairs: dict[str, str] = {}
    for path in sorted(Path("/usr/share/locale/de/LC_MESSAGES").glob("*.mo")):
        catalogue: dict[Any, str] = {}
        # A few catalogues are not in the encoding that they declare.
        with path.open("rb") as file, contextlib.suppress(UnicodeDecodeError):
            catalogue = gettext.GNUTranslations(file)._catalog  # type: ignore[attr-defined]
        for english, german in catalogue.items():
            if isinstance(english, str) and 3 <= len(english.split()) <= 9 and "\x04" not in english:
                pairs.setdefault(" ".join(english.split()), " ".join(german.split()))
    shuffled = random.Random(0).sample(sorted(pairs.items()), len(pairs))
    folder.mkdir(exist_ok=True)
    for name, part in (("test", shuffled[:200]), ("train", shuffled[200:])):
        for side, language in enumerate(("en", "de")):
            (folder / f"{name}.{language}").write_text("".join(f"{pair[side]}\n" for pair in part))
    print(f"{len(shuffled) - 200} training pairs", file=sys.stderr)
    return shuffled[:200]


def _baselines(folder: Path, held_out: list[tuple[str, str]]) -> dict[str, tuple[str, float]]:
    """Return the name and the score of each workload's trivial baseline."""
    import sacrebleu

    ratings = MovieLens(Setting("small", 1, data=str(folder / "movielens")), negatives=0)
    counts = np.bincount(ratings._item, minlength=ratings.items)
    english, german = zip(*held_out, strict=True)
    return {
        "resnet50": (
            "always one class",
            Images(Setting("small", 1, data=_FASHION), 8).top1(lambda x: np.ones((len(x), 1))),
        ),
        "ncf": ("popularity", ratings.hit_rate(lambda _, items: counts[items])),
        "transformer": ("copying the English", sacrebleu.corpus_bleu(english, [german], lowercase=True).score),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--ratings", type=Path, default=Path("/usr/lib/R/site-library/dslabs/data"))
    options = parser.parse_args()
    options.folder.mkdir(exist_ok=True)
    _write_ratings(options.ratings, options.folder / "movielens")
    baselines = _baselines(options.folder, _write_pairs(options.folder / "german"))
    (options.folder / "design.yaml").write_text(_DESIGN)
    command = [sys.executable, "-m", "factorbench", "run", "design.yaml", "--out", "run"]
    subprocess.run(command, cwd=options.folder, check=True, stdout=sys.stderr)

    run = factorbench.load(options.folder / "run")
    curves = run.turns.merge(run.trials[["trial", "workload"]])
    print("| Model | Metric | Last | Best | Baseline |\n|---|---|---|---|---|")
    with style.drawing(2.7, findings.provenance(run)) as figure:
        for axes, workload in zip(figure.subplots(1, 3), run.design.workloads, strict=True):
            assert workload.goal is not None
            curve, (name, score) = curves[curves.workload == workload.name], baselines[workload.name]
            axes.plot(curve.steps.cumsum(), curve.quality, markersize=3, label="held out", **style.series(0))
            axes.axhline(score, color=style.GREY, linestyle="--", label=name)
            axes.set(title=workload.name, xlabel="Steps", ylabel=workload.goal.metric, ylim=(0, None))
            axes.legend()
            scores = f"{curve.quality.iloc[-1]:.3g} | {curve.quality.max():.3g} | {score:.3g} ({name})"
            print(f"| {workload.name} | {workload.goal.metric} | {scores} |")
    figure.savefig(options.folder / "real-data.png", dpi=130)


if __name__ == "__main__":
    main()
