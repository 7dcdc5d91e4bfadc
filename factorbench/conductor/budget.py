"""Decides between blocks which workloads are precise enough to stop, and says what the rest of the run will cost."""

import math
from collections.abc import Iterator, Mapping, Sequence

from factorbench.conductor.progress import duration
from factorbench.design.model import Convergence
from factorbench.design.plan import Group, Plan, check_names


def stopped_groups(plan: Plan, precisions: Mapping[str, Convergence]) -> dict[str, int]:
    """Return the last block of each group whose workload has reached the design's `until`."""
    reached = {label: precision.blocks for label, precision in precisions.items() if precision.is_reached}
    groups = [*plan.groups, *check_names(plan.design, plan.groups)]
    return {group: reached[plan.workload_of(group)] for group in groups if plan.workload_of(group) in reached}


def forecast(
    plan: Plan,
    precisions: Mapping[str, Convergence],
    blocks_left: Sequence[Sequence[Group]],
    trial_seconds: float,
    seconds_to_deadline: float | None,
) -> Iterator[str]:
    """Say how long the rest will take at `trial_seconds` for each trial, and what precision the deadline allows."""
    design, groups = plan.design, [group for block in blocks_left for group in block]
    needed = {label: _blocks_needed(plan, precision) for label, precision in precisions.items()}
    expected = [group for group in groups if group.block <= (needed.get(plan.workload_of(group.name)) or design.blocks)]
    longest, likely = (trial_seconds * sum(len(group.entries) for group in some) for some in (groups, expected))
    # Where the precision needs longer than the deadline allows, the last sentence explains that.
    if seconds_to_deadline is not None and design.until and (likely <= seconds_to_deadline or not any(needed.values())):
        longest = min(longest, max(0, seconds_to_deadline))
    if design.until is None or not any(needed.values()):
        yield f"The rest of the run will take {'about' if design.until is None else 'at most'} {duration(longest)}."
    else:
        counts = ", ".join(f"{label} {count}" for label, count in needed.items() if count)
        yield (
            f"By the noise so far, ±{100 * design.until:g}% will take about {duration(likely)} more, and the run at "
            f"most {duration(longest)}. Blocks in all: {counts}."
        )
    if seconds_to_deadline is not None and likely > seconds_to_deadline:
        yield _what_the_deadline_buys(precisions, expected, seconds_to_deadline / trial_seconds)


def _blocks_needed(plan: Plan, precision: Convergence) -> int | None:
    """Return the blocks after which a workload is expected to stop, or None if its noise is still unknown."""
    design = plan.design
    if design.until is None or design.first_stage is None or math.isnan(precision.half_width_after(design.blocks)):
        return None
    if precision.is_reached:
        return precision.blocks
    candidates = range(max(design.first_stage, precision.blocks + 1), design.blocks)
    return next((count for count in candidates if precision.half_width_after(count) <= design.until), design.blocks)


def _what_the_deadline_buys(precisions: Mapping[str, Convergence], groups: Sequence[Group], trials: float) -> str:
    """`trials` is the number that fit before the deadline, which is fewer than the `groups` hold."""
    for group in groups:
        if (trials := trials - len(group.entries)) < 0:
            break
    blocks = group.block if group.check else group.block - 1
    if blocks < 2:
        return "The deadline allows only one block, which is too few for an interval over blocks."
    start = f"The deadline allows about {blocks} blocks"
    widths = {label: precision.half_width_after(blocks) for label, precision in precisions.items()}
    widths = {label: width for label, width in widths.items() if not math.isnan(width)}
    if not widths:
        return f"{start}. The second block will show how precise they can be."
    widest = max(widths, key=widths.__getitem__)
    return f"{start}, which should give intervals of about ±{100 * widths[widest]:.2g}% ({widest}'s are the widest)."
