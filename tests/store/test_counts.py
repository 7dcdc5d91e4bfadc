"""The count by which two arms of a script are compared, and those that no verdict may ignore."""

import pytest

from factorbench.store.counts import Counted, choose


def arm(unclear=(), work=0, steps=100, **totals):
    return Counted({"steps": steps, "backward_passes": steps} | totals, unclear, work)


def text(examples, length, epoch=1000, **more):
    totals = {"loaded_examples": examples, "model_examples": examples, "tokens": examples * length}
    return arm(**totals, epochs=examples / epoch, **more)


CASES = {
    "a loader's batch": (arm(loaded_examples=800), arm(loaded_examples=3200), ["loaded_examples"]),
    "a loader in one arm only": (
        arm(loaded_examples=800, model_examples=800),
        arm(model_examples=800),
        ["model_examples"],
    ),
    "a batch without a loader": (arm(model_examples=800, work=1), arm(model_examples=3200, work=4), ["model_examples"]),
    "a larger model too": (arm(model_examples=800, work=1), arm(model_examples=3200, work=8), ["model_examples"]),
    "one example at a time": (
        arm(model_examples=100, work=8),
        arm(model_examples=800, work=8),
        ["steps", "model_examples"],
    ),
    "a batch in the second dimension": (
        arm(model_examples=3500, tokens=7e4),
        arm(model_examples=3500, tokens=14e4),
        ["tokens"],
    ),
    "a length in the first dimension": (
        arm(model_examples=10_000),
        arm(["model_examples"], model_examples=8000),
        ["backward_passes", "model_examples"],
    ),
    "less padding": (text(800, 512, unclear=["tokens"]), text(800, 90, unclear=["tokens"]), ["loaded_examples"]),
    "longer texts": (text(800, 128), text(800, 256), ["tokens", "loaded_examples"]),
    "packing": (text(800, 90, unclear=["tokens"]), text(800, 512, epoch=180), ["epochs", "loaded_examples"]),
    "a compiled model": (arm(matrix_rows=800, model_examples=800), arm(matrix_rows=800), ["backward_passes"]),
    "a compiled model's batch": (arm(matrix_rows=800), arm(matrix_rows=3200), ["matrix_rows"]),
    "a critic that trains more often": (
        arm(model_examples=1600, other_updates=100),
        arm(model_examples=960, other_updates=20),
        ["model_examples", "steps", "other_updates"],
    ),
    "an agent": (
        arm(model_examples=800, environment_steps=200),
        arm(model_examples=800, environment_steps=80),
        ["environment_steps", "model_examples"],
    ),
    "the same tensor once more": (
        arm(model_examples=1600, distinct_examples=800),
        arm(model_examples=2400, distinct_examples=800),
        ["model_examples", "distinct_examples"],
    ),
    "no backward pass": (arm(backward_passes=0), arm(), ["steps"]),
}


@pytest.mark.parametrize("name", CASES)
def test_the_count_is_the_same_work_in_both_arms_or_has_its_rivals_beside_it(name):
    *arms, expected = CASES[name]
    assert choose(arms) == choose(arms[::-1]) == expected
