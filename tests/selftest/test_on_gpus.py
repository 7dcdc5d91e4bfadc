"""`make test-gpu`: the checks of `factorbench selftest`, on real GPUs."""

import os
from unittest import mock

import pytest

from factorbench.selftest import base, running

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("check", running.checks_in_order(), ids=lambda check: check.name)
def test_the_check_passes(check, tmp_path):
    tester = base.Tester("cuda", tmp_path)
    assert tester.gpus, "no GPU is visible"
    with mock.patch.dict(os.environ):
        status, detail = running.outcome_of(check, tester)
    if status == "skipped":
        pytest.skip(detail)
    assert status == "passed", detail
