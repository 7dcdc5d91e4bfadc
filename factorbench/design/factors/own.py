"""A factor whose level the user's command applies, and the evidence that a command can give for it."""

import contextlib
from collections.abc import Mapping

from factorbench.design.factors.base import Cell, Evidence, Factor, TrialReadings, verified_if
from factorbench.frameworks import COMMAND

UNSEEN = Evidence("unknown", "the command was given the level, but nothing shows what it did with it")


class Own(Factor):
    summary = "any factor that a command's {placeholder} names"
    levels = ("VALUE",)
    frameworks = (COMMAND,)
    applied_by_backend = False

    def __init__(self, name: str, meaning: Factor | None = None) -> None:
        """`meaning` is the built-in factor of the same name, which may be able to check what the command did."""
        self.name, self._meaning = name, meaning

    def parse(self, text: str) -> str:
        if "\0" in text:
            raise ValueError("an argument cannot hold a NUL")
        return text

    def variables(self, cell: Cell) -> Mapping[str, str]:
        return {f"FACTORBENCH_{self.name.upper()}": cell.levels[self.name]}

    def judge(self, cell: Cell, readings: TrialReadings) -> Evidence:
        if cell.definition.arguments == ("sh", "-c", f"{{{self.name}}}"):
            return Evidence("not_applicable", "the level is the command line that ran")
        # A script's own names for its levels, such as `O2`, mean nothing to factorbench.
        with contextlib.suppress(ValueError):
            if self._meaning and all(rank.is_profiled for rank in readings.ranks):
                return self._meaning.judge_command(self._meaning.parse(cell.levels[self.name]), readings) or UNSEEN
        return UNSEEN


def with_output_rules(evidence: Evidence, name: str, cell: Cell, readings: TrialReadings) -> Evidence:
    """Add what the design's `prints` and `never_prints` show about the factor `name`."""
    rules = [rule for rule in cell.definition.output_rules if rule.factor == name and cell.levels[name] in rule.levels]
    if not rules or evidence.status == "contradicted":
        return evidence
    found = [(rule, readings.printed[rule.pattern]) for rule in rules]
    broken = [(rule, printed) for rule, printed in found if printed == (not rule.must_print)]
    if not broken and any(printed is None for _, printed in found):
        return Evidence("unknown", "the middle of its output was dropped, and a pattern may have matched there")
    details = (
        f"{'a' if printed else 'no'} line of its output matches {rule.pattern!r}" for rule, printed in broken or found
    )
    return verified_if(not broken, " and ".join(details))
