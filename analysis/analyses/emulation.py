"""What the stand-ins of emulated links did, and how close emulated cells come to the real ones of the same run."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from factorbench.analysis.estimating import intervals
from factorbench.analysis.findings import Analysis, Findings, Table
from factorbench.analysis.presenting.columns import ESTIMATE, WORKLOAD, field, scaled
from factorbench.analysis.presenting.words import ratio, span
from factorbench.design.factors import emulation
from factorbench.store.reader import counted_trials


def _stand_ins(findings: Findings) -> pd.DataFrame | None:
    run, trials = findings.run, counted_trials(findings.run)
    if emulation.COUNTERS[0] not in trials:
        return None
    cells = trials.dropna(subset=emulation.COUNTERS[0]).groupby(["workload", "cell"], sort=False)
    passed_bytes, _, asked_seconds, seconds, _ = (cells[name].sum() / cells.steps.sum() for name in emulation.COUNTERS)
    levels = cells.interconnect.first()
    columns = {
        "link": levels,
        "source": levels.map(lambda level: run.design.links[level].description),
        "bytes": passed_bytes,
        "link_seconds": asked_seconds,
        "stand_in_seconds": seconds,
        "step_seconds": cells.step_seconds.mean(),
    }
    return pd.DataFrame(columns).reset_index()


def _check(findings: Findings) -> pd.DataFrame | None:
    run, trials = findings.run, counted_trials(findings.run, ignoring=["interconnect"])
    levels = run.design.factors.get("interconnect", ())
    real_levels = {
        level: emulation.real_level(level) or level.replace(emulation.PREFIX, "socket@") for level in run.design.links
    }
    real_levels = {level: real for level, real in real_levels.items() if real in levels}
    if not real_levels:
        return None
    rows = []
    for (workload, cell), alike in trials[trials.devices > 1].groupby(["workload", "cell"], sort=False):
        seconds = alike.pivot(index="block", columns="interconnect", values="step_seconds").reindex(columns=levels)
        for level, real in real_levels.items():
            if len(logs := np.log(seconds[level] / seconds[real]).dropna()):
                estimate = intervals.mean_of(logs, run.design.first_stage)
                names = {"workload": workload, "cell": cell, "level": level, "real_level": real}
                rows.append({**names, **estimate.as_ratio(), "n": estimate.n})
    return pd.DataFrame(rows)


def _sentences(findings: Findings) -> Iterator[str]:
    for row in findings.tables.rows("emulation_check"):
        where = f" at {row['cell']}" if row["cell"] else ""
        interval = "no interval" if row["low"] is None else f"95% interval {span(row['low'], row['high'], True)}"
        yield (
            f"{row['workload']}{where}: a step on {row['level']} takes {ratio(row['ratio'])}× as long as on the real "
            f"{row['real_level']} ({interval}, n={row['n']})."
        )


ANALYSIS = Analysis(
    tables=(
        Table(
            key="emulation_check",
            compute=_check,
            title="Emulated against real",
            explanation="The step of one rank on an emulated link, over that of real ranks on the link that it stands "
            "for. A perfect emulation gives 1.",
            columns={**WORKLOAD, "At": field("cell"), "Emulated": field("level"), "Real": field("real_level")}
            | dict(ESTIMATE),
        ),
        Table(
            key="stand_ins",
            compute=_stand_ins,
            title="The stand-ins",
            explanation="The bytes that passed through the stand-in in a step, the time that the link would take for "
            "them, and the time that the stand-in took. Much of that time may overlap with the backward pass.",
            columns={
                **WORKLOAD,
                "Cell": field("cell"),
                "Passed, MB": scaled("bytes", 1e-6),
                "Link, ms": scaled("link_seconds", 1000),
                "Stand-in, ms": scaled("stand_in_seconds", 1000),
                "Step, ms": scaled("step_seconds", 1000),
                "The link is": field("source"),
            },
        ),
    ),
    sentences=_sentences,
)
