"""Chooses the count by which the arms of an unchanged script are compared, so that it is the same work in each."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from factorbench.store.readings import Count
from factorbench.store.records import Trial

_SAME_RATIO, _SAME_ARITHMETIC_RATIO = 1.02, 1.5


@dataclass(frozen=True)
class Meaning:
    per: str
    """The value of an effect's `per`."""
    unit: str
    description: str


MEANINGS: dict[Count, Meaning] = {
    "environment_steps": Meaning("environment_step", "environment steps", "the steps of the environments"),
    "epochs": Meaning("epoch", "epochs", "the epochs of the DataLoader"),
    "loaded_examples": Meaning("example", "examples", "the examples that the DataLoader gave"),
    "tokens": Meaning("token", "tokens", "the tokens that the model was given"),
    "model_examples": Meaning("example", "examples", "the examples that the model was given"),
    "distinct_examples": Meaning("distinct_example", "distinct examples", "the distinct examples in each step"),
    "matrix_rows": Meaning("row", "rows", "the rows of the input of the first matmul or convolution"),
    "backward_passes": Meaning("batch", "batches", "the batches, one for each backward pass"),
    "other_updates": Meaning("other_update", "other updates", "the steps of the other optimizers"),
    "steps": Meaning("step", "steps", "the steps"),
}


@dataclass(frozen=True)
class Counted:
    """What one arm counted over some steps."""

    totals: Mapping[Count, float]
    unclear: Collection[Count] = ()
    step_multiply_adds: int = 0


def choose(arms: Sequence[Counted]) -> list[Count]:
    """Return the count to compare by, and then any others that may just as well be the same work."""
    seen = _Seen(arms)
    of_input = _of_loader(seen) if seen.has("loaded_examples") else _of_model(seen)
    return ["environment_steps", of_input[0]] if seen.has("environment_steps") else of_input


def of_trials(trials: Sequence[Trial]) -> list[Count]:
    """Choose for the finished trials of one workload. Each arm's launches are added up."""
    by_arm: dict[object, list[Trial]] = {}
    for trial in trials:
        by_arm.setdefault(tuple(trial.cell.levels.items()), []).append(trial)
    trainings = [trial.training for trial in trials if trial.training]
    shared = set.intersection(*(set(training.counts) for training in trainings))
    arms = []
    for launches in by_arm.values():
        totals: Counter[Count] = Counter()
        for training in filter(None, (trial.training for trial in launches)):
            totals.update({name: training.counts[name] for name in shared})
        unclear = {name for trial in launches if trial.training for name in trial.training.unclear_counts}
        arms.append(Counted(totals, unclear, sum(launches[0].ranks[0].multiply_adds.values())))
    return choose(arms)


class _Seen:
    def __init__(self, arms: Sequence[Counted]) -> None:
        self._arms = arms

    def has(self, name: Count) -> bool:
        return all(arm.totals.get(name) for arm in self._arms)

    def is_clear(self, name: Count) -> bool:
        return self.has(name) and not any(name in arm.unclear for arm in self._arms)

    def differs(self, name: Count, per: Count) -> bool:
        """Return whether the arms differ in how much of one count goes with another."""
        if not (self.has(name) and self.has(per)):
            return False
        return _spread([arm.totals[name] / arm.totals[per] for arm in self._arms]) > _SAME_RATIO

    def arithmetic_spread(self, per: Count) -> float:
        """Return by what factor the arms differ in their arithmetic for one unit of a count, or 1 if unknown."""
        work = [arm.step_multiply_adds * arm.totals["steps"] / arm.totals[per] for arm in self._arms]
        return _spread(work) if all(work) else 1


def _spread(values: Sequence[float]) -> float:
    return max(values) / min(values)


def _of_loader(seen: _Seen) -> list[Count]:
    if not seen.is_clear("loaded_examples") and seen.has("backward_passes"):
        # A first dimension that changes from batch to batch is more often a length than a number of examples.
        return ["backward_passes", "loaded_examples"]
    if seen.differs("tokens", per="model_examples"):
        if seen.is_clear("tokens"):
            return ["tokens", "loaded_examples"]
        if seen.differs("loaded_examples", per="epochs"):
            # One arm packs several texts into each example.
            return ["epochs", "loaded_examples"]
    return ["loaded_examples"]


def _of_model(seen: _Seen) -> list[Count]:
    if not seen.has("backward_passes"):
        return ["steps"]
    if seen.has("model_examples") and not seen.is_clear("model_examples"):
        return ["backward_passes", "model_examples"]
    best: Count = "backward_passes"
    if seen.has("model_examples"):
        best = "tokens" if seen.is_clear("tokens") else "model_examples"
    elif seen.differs("matrix_rows", per="backward_passes"):
        best = "matrix_rows"
    if seen.differs("other_updates", per="steps"):
        # Nothing tells a pass over new examples from one that goes over the same ones for another optimizer.
        return [best, "steps", "other_updates"]
    if seen.differs("distinct_examples", per="model_examples"):
        # A tensor that is given again within a step may be the same examples, or stand in for further ones.
        return [best, "distinct_examples"]
    if seen.arithmetic_spread(best) > max(_SAME_ARITHMETIC_RATIO, seen.arithmetic_spread("steps")):
        # The arms' steps are more alike than their examples, as when one calls the model for each example in turn.
        return ["steps", best]
    return [best]
