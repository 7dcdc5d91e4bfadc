"""Asks git about the user's repository. Nothing here changes its checkout or its index."""

import os
import re
import subprocess
from pathlib import Path

_POINT_AT_A_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")
"""The variables that a git hook inherits, and that would turn a worktree's checkout on the user's own index."""


class GitFailed(Exception):
    """git is missing or has refused. The message gives the cause."""


def run(folder: str | Path, *arguments: str) -> str:
    """Run git in `folder` without the repository's hooks, and return its output."""
    line = ["git", "--no-optional-locks", "-c", f"core.hooksPath={os.devnull}", "-C", str(folder), *arguments]
    environment = {name: value for name, value in os.environ.items() if name not in _POINT_AT_A_REPOSITORY}
    try:
        done = subprocess.run(line, capture_output=True, stdin=subprocess.DEVNULL, env=environment)
    except FileNotFoundError:
        raise GitFailed("git is not installed") from None
    if done.returncode:
        raise GitFailed(os.fsdecode(done.stderr).strip().removeprefix("fatal: "))
    return os.fsdecode(done.stdout).removesuffix("\n")


def top_folder(folder: str) -> str:
    try:
        return run(folder, "rev-parse", "--show-toplevel")
    except GitFailed as error:
        raise GitFailed(f"{folder} is not in a git checkout that can be read ({error})") from None


def commit_of(repository: str, revision: str) -> str:
    try:
        return run(repository, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")
    except GitFailed:
        raise GitFailed(
            f"{repository} has no commit {revision!r}. In a fresh or shallow clone, fetch it first, and name a remote "
            "branch as origin/NAME"
        ) from None


def settings(repository: str | Path, pattern: str) -> list[tuple[str, str]]:
    """Return the name and the value of each of the repository's own settings whose name matches a pattern."""
    entries = (entry.partition("\n") for entry in run(repository, "config", "--local", "--null", "--list").split("\0"))
    return [(name, value) for name, _, value in entries if re.search(pattern, name)]


def tracked_files(repository: str) -> set[str]:
    return {os.path.join(repository, name) for name in run(repository, "ls-files", "-z").split("\0") if name}


def has_changes(folder: str) -> bool:
    """Return whether any tracked file differs from the checkout's commit."""
    return bool(run(folder, "status", "--porcelain", "--untracked-files=no"))


def describe(folder: str) -> str | None:
    """Return the commit that is checked out around `folder`, with `-dirty` if it was edited, or None without one."""
    try:
        return run(folder, "rev-parse", "HEAD") + ("-dirty" if has_changes(folder) else "")
    except GitFailed:
        return None
