"""Parses the parts of a design that refer to its levels: `exclude`, and a command's files, commits and evidence."""

import os
from collections.abc import Collection, Mapping

from factorbench import git
from factorbench.design import factors, scripts, values
from factorbench.design.factors import revision
from factorbench.design.model import EMPTY_LEVEL, Design, OutputRule, Workload
from factorbench.design.source import Node
from factorbench.errors import unknown

_MUST_PRINT = {"prints": True, "never_prints": False}
_EXAMPLE = "such as {attention: flash, prints: 'using flash attention'}"
_EXCLUSION_EXAMPLE = "such as {precision: fp16, compiler: inductor}"


def completed(design: Design, node: Node, level_nodes: Mapping[str, Node], command_factors: Collection[str]) -> Design:
    """`node` is the design's `workloads`, and `level_nodes` has the levels of each factor that it names."""
    workloads = []
    for workload, item in zip(design.workloads, node.listed("workloads"), strict=True):
        workload = scripts.with_checksums(workload, design)
        if workload.command:
            changes: dict[str, object] = {}
            if evidence := item.entries("a workload").get("evidence"):
                changes["evidence"] = tuple(_rules(evidence, design, command_factors))
            if workload.command.measure == "steps" and scripts.calls_steps(workload):
                changes["measure"] = "auto"
            workload = workload.model_copy(update={"command": workload.command.model_copy(update=changes)})
            if revision.NAME in level_nodes:
                workload = _with_commits(workload, design.levels(revision.NAME), level_nodes[revision.NAME])
        workloads.append(workload)
    return design.model_copy(update={"workloads": tuple(workloads)})


def _rules(node: Node, design: Design, command_factors: Collection[str]) -> list[OutputRule]:
    rules = []
    for item in node.items("evidence"):
        keys = dict(item.value) if isinstance(item.value, dict) else {}
        patterns = {key: keys.pop(key).read(key, _pattern) for key in _MUST_PRINT if key in keys}
        if len(keys) != 1 or not patterns:
            raise item.error(f"evidence: expected one factor's level with `prints` or `never_prints`, {_EXAMPLE}")
        ((name, given),) = keys.items()
        if not (known := design.levels(name)):
            raise given.error(f"evidence: {unknown('factor', name, [*design.factors, *design.fixed])}")
        factor = factors.Own(name) if name in command_factors else factors.named(name)
        items = [given] if given.value == "" else given.items(name)
        levels = tuple(level.read(name, factor.parse) or EMPTY_LEVEL for level in items)
        if stray := [level for level in levels if level not in known]:
            raise given.error(f"evidence: {unknown(f'level of {name}', stray[0], known)}")
        rules += [
            OutputRule(factor=name, levels=levels, pattern=pattern, must_print=_MUST_PRINT[key])
            for key, pattern in patterns.items()
        ]
    return rules


def _pattern(text: str) -> str:
    pattern = values.regular_expression(text)
    if pattern.search("") and pattern.search("any line"):
        raise ValueError(f"{text!r} matches every line, so it shows nothing")
    return text


def _with_commits(workload: Workload, levels: tuple[str, ...], node: Node) -> Workload:
    command = workload.command
    assert command is not None
    if revision.NAME in workload.placeholders:
        return workload
    try:
        repository = git.top_folder(command.folder)
        commits = {level: git.commit_of(repository, level) for level in levels}
        tracked = git.tracked_files(repository)
    except git.GitFailed as error:
        raise node.error(f"revision: {error}") from None

    # A revision brings its own copy of each tracked file, so the user may go on editing those.
    def untracked(checksums: Mapping[str, str]) -> dict[str, str]:
        return {file: digest for file, digest in checksums.items() if os.path.realpath(file) not in tracked}

    return workload.model_copy(
        update={
            "command": command.model_copy(update={"repository": repository, "commits": commits}),
            "sha256": untracked(workload.sha256),
            "unreleased_sha256": untracked(workload.unreleased_sha256),
        }
    )


def exclusions(
    node: Node, design: Design, command_factors: Collection[str], is_inherited: bool
) -> tuple[dict[str, tuple[str, ...]], ...]:
    """Return the rules. One that names what the design lacks is an error, or is dropped if it `is_inherited`."""
    rules = []
    for item in node.items("exclude"):
        if not isinstance(item.value, dict) or not item.value:
            raise item.error(f"exclude: expected factors with their levels, {_EXCLUSION_EXAMPLE}")
        rule = {
            name: _excluded_levels(name, levels, design, command_factors, is_inherited)
            for name, levels in item.entries("exclude").items()
        }
        if all(rule.values()):
            rules.append(rule)
    return tuple(rules)


def _excluded_levels(
    name: str, node: Node, design: Design, command_factors: Collection[str], is_inherited: bool
) -> tuple[str, ...]:
    known = design.levels(name)
    if not known and name == "workload":
        known = tuple(workload.label for workload in design.workloads)
        levels = [item.read(name, str) for item in node.items(name)]
    elif known:
        factor = factors.Own(name) if name in command_factors else factors.named(name)
        levels = [item.read(name, factor.parse) or EMPTY_LEVEL for item in node.items(name)]
    elif is_inherited:
        return ()
    else:
        raise node.error(f"exclude: {unknown('factor', name, [*design.factors, 'workload'])}")
    if not is_inherited and (stray := [level for level in levels if level not in known]):
        raise node.error(f"exclude: {unknown(f'level of {name}', stray[0], known)}")
    return tuple(level for level in levels if level in known)
