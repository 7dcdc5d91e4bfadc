"""The chapter that reports one run."""

import os
from collections import Counter
from collections.abc import Iterator

import pandas as pd

from factorbench.analysis.findings import Findings, of_run
from factorbench.analysis.presenting import views, words
from factorbench.analysis.presenting.columns import field
from factorbench.analysis.presenting.views import View
from factorbench.analysis.report.document import Chapter, Listing, Picture
from factorbench.store import folder, shown
from factorbench.store.reader import Run, attempts_of, record_of
from factorbench.store.records import DESIGN_FILE
from factorbench.store.redaction import Redactor

_MAX_LOGS = 10
_ALWAYS_SHOWN = ("interconnect", "precision")
"""The factors whose verified evidence is shown even where the design does not vary them."""


def chapter(run: Run, findings: Findings) -> Chapter:
    """Describe the run without its secrets. If its folder holds any, the findings are made again without them."""
    redactor = Redactor.of_design(run.design, os.environ)
    if (redacted := shown.without_secrets(run, redactor)) is not run:
        run, findings = redacted, of_run(redacted, findings.price, **findings.options)
    return Chapter(
        title=run.design.name,
        source=findings.source,
        question=run.design.question,
        notes=findings.notes,
        headline=words.headline(findings),
        warnings=findings.warnings,
        items=[*_tables_and_figures(findings), *_evidence(run), _setup(run), *_listings(run, redactor)],
    )


def _tables_and_figures(findings: Findings) -> list[View | Picture]:
    """Place each figure beside the table with the same key. A figure without such a table comes first."""
    pictures = {picture.key: picture for analysis in findings.analyses for picture in analysis.figures(findings)}
    items: list[View | Picture] = []
    for view in views.non_empty_views(findings):
        if picture := pictures.pop(view.key, None):
            items += [picture, view] if picture.above_table else [view, picture]
        else:
            items.append(view)
    return [*pictures.values(), *items]


def _evidence(run: Run) -> Iterator[View]:
    """Yield a table that counts the trials by their evidence, if there is any to show."""
    design = run.design
    counts: Counter[tuple[str, ...]] = Counter()
    examples: dict[tuple[str, ...], str] = {}
    for attempt in folder.counted(attempts_of(run)).values():
        for trial in attempt.trials:
            for name, evidence in trial.evidence.items():
                of_interest = name in design.factors or (name in _ALWAYS_SHOWN and evidence.status == "verified")
                if (of_interest and trial.role == "main") or evidence.status in ("contradicted", "unknown"):
                    label = trial.cell.definition.label
                    key = (name, label, trial.cell.levels[name], evidence.status)
                    counts[key] += 1
                    examples.setdefault(key, evidence.detail)
    names = ["factor", "workload", "level", "evidence", "trials", "example"]
    data = pd.DataFrame([(*key, counts[key], examples[key]) for key in sorted(counts)], columns=names)
    if len(data):
        explanation = "What was read back from the running program. A contradicted trial is left out of every estimate."
        yield views.view("evidence", "Evidence", explanation, data, {name.capitalize(): field(name) for name in names})


def _setup(run: Run) -> View:
    record, trials = record_of(run), run.trials
    design, machine, software = record.design, record.machine, record.software
    inherited = {item for attempt in attempts_of(run) for item in attempt.trials[0].inherited.items()}
    facts = {
        "Started": record.started,
        "Hosts": ", ".join(sorted({*trials.host, *machine.others})) or machine.name,
        "Allocations": ", ".join(trials.allocation.dropna().unique()),
        "System": machine.system,
        "CPU": f"{machine.cpu}, {machine.processors} processors, {machine.memory_bytes / 2**30:.0f} GiB",
        "GPUs": ", ".join(f"{gpu.index}: {gpu.name}" for gpu in machine.gpus),
        "Driver": machine.driver,
        "factorbench": f"{software.factorbench}, commit {software.commit or 'unknown'}",
        **{name: ", ".join(map(" ".join, versions.items())) for name, versions in software.frameworks.items()},
        "Fixed": ", ".join(map("=".join, design.fixed.items())),
        **{level: link.description for level, link in design.links.items()},
        "Scaling": design.scaling if "devices" in design.factors else None,
        "Blocks": f"{design.blocks} planned, from seed {design.seed}; schedule {design.schedule}",
        "Until": f"±{100 * design.until:g}%, after at least {design.first_stage} blocks" if design.until else None,
        "Trials": f"{trials.included.sum()} included of {len(trials)}",
        "Inherited variables": ", ".join(map("=".join, sorted(inherited))),
    }
    data = pd.DataFrame([{"item": item, "value": value} for item, value in facts.items() if value])
    return views.view("setup", "Set-up", "", data, {"Item": field("item"), "Value": field("value")})


def _listings(run: Run, redactor: Redactor) -> Iterator[Listing]:
    failed = {trial.error: trial for attempt in attempts_of(run) for trial in attempt.trials if trial.log_tail}
    for trial in list(failed.values())[:_MAX_LOGS]:
        yield Listing(f"The last lines of trial {trial.trial}", trial.log_tail or "")
    if (run.path / DESIGN_FILE).is_file():
        written = (run.path / DESIGN_FILE).read_text("utf-8", errors="replace")
        yield Listing("The design, as written", redactor.design_text(written))
