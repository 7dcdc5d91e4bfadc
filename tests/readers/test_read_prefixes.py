"""A job's log reads the same behind the text that launchers, containers and web pages add to it."""

import pytest

from tests.readers.test_read import JOB


@pytest.mark.parametrize(
    "prefix",
    [
        "trainer-1  | ",
        "2025-01-02T03:04:{line:02}.{line}Z stdout F ",
        "2025-01-02T03:04:{line:02}+02:00 ",
        "\x1b[36m(RayTrainWorker pid=4100, ip=10.0.0.7)\x1b[0m ",
        "[pod/launcher-x1/main] ",
        "        [1,0]<stdout>:",
        "Dec 29 10:00:{line:02} node-a bash[77]: ",
        "2025-01-02 03:04:{line:02},123 - INFO - ",
        "[{line:5}.{line:06}] ",
        "slurm-77.out:",
        "[9.{line:02}s] ",
        "> ",
        "    ",
    ],
)
def test_a_job_reads_the_same_behind_any_prefix(read, prefix):
    lines = JOB.splitlines(keepends=True)
    assert read("".join(prefix.format(line=place % 60) + line for place, line in enumerate(lines))) == read(JOB)


def test_numbered_lines_give_the_same_tables_with_a_warning_that_the_numbers_might_be_hosts(read):
    # A trace is taken from one rank's lines alone, and line numbers cannot be told from ranks.
    job = JOB.replace("traceEvents", "")
    numbered = read("".join(f"{place:6}\t{line}" for place, line in enumerate(job.splitlines(keepends=True))))
    assert numbered | {"warnings": ""} == read(job) | {"warnings": ""}
    assert "if those are hosts" in numbered["warnings"]


def test_a_job_that_was_copied_from_a_web_page_reads_the_same(read):
    assert read(JOB.replace(" ", "\xa0")) == read(JOB)
