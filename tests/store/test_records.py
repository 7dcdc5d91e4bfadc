"""Whatever a run can write, it can read again, and what it stores changes only on purpose."""

import dataclasses
import json
import math
import shutil
import types
import typing
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

import factorbench
from factorbench.store import folder, writer
from factorbench.store.records import FORMAT, TABLES, GroupMeasurements, RunRecord, Trial
from tests.support import RAW

# A path that is not UTF-8 reaches Python as text with lone surrogates.
TEXT = st.text(max_size=4) | st.sampled_from(["caf\udce9", "\r\n", "NaN"])
PLAIN = {str: TEXT, int: st.integers(-(2**62), 2**62), float: st.floats(), bool: st.booleans(), type(None): st.none()}


def fields_of(kind):
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        return {name: field.annotation for name, field in kind.model_fields.items()}
    return typing.get_type_hints(kind) if dataclasses.is_dataclass(kind) else None


def values_of(kind):
    """Any value that the annotation allows, with every optional field sometimes None."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is typing.Any:
        return st.one_of(
            st.none(), st.lists(st.dictionaries(TEXT, st.none() | st.floats(-9, 9), max_size=1), max_size=1)
        )
    if fields := fields_of(kind):
        return st.builds(kind, **{name: values_of(field) for name, field in fields.items()})
    if origin is typing.Literal:
        return st.sampled_from(arguments)
    if origin in (typing.Union, types.UnionType):
        return st.one_of(*map(values_of, arguments))
    if origin is tuple and arguments[-1] is not Ellipsis:
        return st.tuples(*map(values_of, arguments))
    if len(arguments) == 2 and origin is not tuple:
        keys = st.sampled_from([1, 64, 0.25]) if arguments[0] == int | float else values_of(arguments[0])
        return st.dictionaries(keys, values_of(arguments[1]), max_size=2)
    if origin:
        return st.lists(values_of(arguments[0]), max_size=2).map(tuple if origin is tuple else list)
    return PLAIN[kind]


def plain(record):
    """NaN equals nothing, so records are compared as text."""
    return json.dumps(record.model_dump())


@settings(max_examples=25, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
@given(values_of(RunRecord), values_of(Trial))
def test_whatever_is_written_is_read_back_whole(tmp_path_factory, record, trial):
    path = tmp_path_factory.mktemp("run")
    record.format, record.warnings, trial.block, trial.group = FORMAT, (), 1, "group"
    writer.replace_record(path, record)
    trial.attempt, partial = writer.begin(path, trial.block, trial.group)
    writer.commit(partial, GroupMeasurements([trial], [], [], []))
    attempts, damaged = folder.read_attempts(path)
    assert damaged == []
    assert plain(attempts[0].trials[0]) == plain(trial)
    assert plain(folder.read_record(path)) == plain(record)


def stored_fields(kind, seen):
    for inner in typing.get_args(kind):
        yield from stored_fields(inner, seen)
    if (fields := fields_of(kind)) and kind not in seen:
        seen.add(kind)
        yield f"{kind.__name__}: {' '.join(fields)}"
        for field in fields.values():
            yield from stored_fields(field, seen)


def test_the_stored_fields_are_those_that_are_listed():
    """To add a field, give it a default and list it. To drop or change one, raise `FORMAT` and add a migration."""
    seen = set()
    lines = sorted(line for kind in (RunRecord, Trial, *TABLES.values()) for line in stored_fields(kind, seen))
    assert lines == Path(__file__).with_name("stored_fields.txt").read_text().splitlines()


@pytest.mark.parametrize("communication", [0.25, None])
def test_the_shares_and_launches_that_format_1_stored_are_still_those_of_its_trials(tmp_path, communication):
    run = shutil.copytree(RAW / "precision-cuda-001", tmp_path / "run")
    for path in run.glob("groups/*/trials.json"):
        stored = json.loads(path.read_text())
        for trial in stored["trials"]:
            trial |= {"gpu_busy_share": 0.5, "gpu_communication_share": communication, "graph_launches_per_step": 1.5}
        path.write_text(json.dumps(stored))
    trials = factorbench.load(run).trials
    assert trials.gpu_busy_share.tolist() == pytest.approx([0.5] * len(trials))
    expected = [communication or math.nan] * len(trials)
    assert trials.gpu_communication_share.tolist() == pytest.approx(expected, nan_ok=True)
    assert folder.read_attempts(run)[0][0].trials[0].graph_launches_per_step == 1.5
