"""A progress bar with the time left, on standard error. Where that is no terminal, one line for each block."""

import time
from types import TracebackType

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from factorbench.store.records import Trial


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


class Bar:
    """Redrawn only between turns: a thread that refreshed it would compete with the ranks."""

    def __init__(self, trials: int) -> None:
        self._console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
        columns = (BarColumn(), MofNCompleteColumn(), TextColumn("trials  {task.description}", markup=False))
        self._progress = Progress(
            *columns, console=self._console, auto_refresh=False, transient=True, disable=not self._console.is_terminal
        )
        self._task = self._progress.add_task("", total=trials)
        self._total, self._done = trials, 0
        self._begun = self._advanced = time.monotonic()
        self._errors: set[str] = set()

    def __enter__(self) -> "Bar":
        self._progress.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._console.is_terminal:
            self._progress.stop()

    def show(self, activity: str) -> None:
        self._progress.update(self._task, completed=self._done, description=f"{self._left()}  {activity}", refresh=True)

    def advance(self, trials: list[Trial]) -> None:
        self._done += len(trials)
        self._advanced = time.monotonic()
        for trial in trials:
            if trial.fault:
                self.say(f"trial {trial.trial} {trial.fault}")
                if trial.log_tail and trial.fault not in self._errors:
                    self._errors.add(trial.fault)
                    self.say("\n".join(f"    {line}" for line in trial.log_tail.splitlines()))

    def end_block(self, name: str) -> None:
        if not self._console.is_terminal:
            self.say(f"{name} done: {self._done} of {self._total} trials, {self._left()}")

    def say(self, line: str) -> None:
        self._console.print(line)

    def _left(self) -> str:
        if not self._done:
            return "time left unknown"
        ahead = (self._advanced - self._begun) / self._done * (self._total - self._done)
        return f"{duration(max(0, ahead - (time.monotonic() - self._advanced)))} left"
