"""Carries out one run on a host, from its plan to its last block."""

import os
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from factorbench.conductor import progress, waiting
from factorbench.conductor.blocks import BlockLoop, OpenPool
from factorbench.conductor.measuring import private_files
from factorbench.conductor.options import RunOptions
from factorbench.conductor.preparing import device_locks, preflight, resume, smoke
from factorbench.design import warnings
from factorbench.design.model import Assess
from factorbench.design.parse import DesignFile
from factorbench.design.plan import Plan, for_host
from factorbench.errors import BadInput, RunFailed
from factorbench.hardware.host import Host
from factorbench.store import writer
from factorbench.store.redaction import Redactor

if TYPE_CHECKING:
    from factorbench.store.reader import Run


@dataclass
class Conductor:
    file: DesignFile
    """The design, with the options applied to it."""
    options: RunOptions
    assess: Assess
    resumes_after_deadline: bool
    """Whether a run without `out` goes on with one that its deadline ended, and not only with an interrupted one."""
    path: Path | None = None
    """The run folder, once it is chosen. It stays None for a submitted smoke test that never began."""
    job_status: int | None = None
    """The exit status of the Slurm job, if one was submitted. The job has printed the result itself."""
    loop: BlockLoop | None = None
    """The loop over the blocks, once it has begun."""
    awaited: str | None = None
    """What the run was waiting for, if the deadline passed during a wait."""

    def measure(self, host: Host, deadline: float | None, open_pool: OpenPool | None = None) -> bool:
        """Run the blocks that are left. Return False if the `deadline`, on the monotonic clock, stopped them."""
        full_plan = for_host(self.file, self.options.platform, host)
        redactor, say = Redactor.of_design(full_plan.design, os.environ), progress.now_and_then()
        try:
            with waiting.until(deadline), waiting.shown_by(lambda line: say(redactor.text(line))):
                return self._measure(full_plan, redactor, deadline, open_pool)
        except waiting.DeadlinePassed as passed:
            self.awaited = redactor.text(str(passed))
            return False

    def load(self) -> "Run":
        # pandas is imported only now, so that the first trial starts sooner.
        from factorbench.store.reader import load

        assert self.path is not None
        return load(self.path)

    def _measure(self, full_plan: Plan, redactor: Redactor, deadline: float | None, open_pool: OpenPool | None) -> bool:
        out, is_smoke_test = self.options.out, self.options.smoke
        plan = smoke.shortened(full_plan) if is_smoke_test else full_plan
        with device_locks.lock_planned_devices(plan) as about_shared_cores:
            cautions = [*warnings.about(full_plan, os.environ), *about_shared_cores]
            self._announce(plan, [*cautions, *warnings.about_size(full_plan)])
            private_files.check(plan.design, out.parent if out else resume.RUNS)
            software = preflight.check(plan, os.environ)
            if software.unusable:
                full_plan = for_host(self.file, self.options.platform, replace(plan.host, unusable=software.unusable))
                plan = smoke.shortened(full_plan) if is_smoke_test else full_plan
            record = resume.new_record(plan, software, cautions)
            if count := len(redactor.design_secrets):
                progress.warn(
                    f"{self.file.place} holds what looks like {'a secret' if count == 1 else f'{count} secrets'}. "
                    "The run folder shows REDACTED-1 and so on instead; it is safer to set a secret in the shell"
                )
            if is_smoke_test:
                self.path = resume.numbered_folders(out or resume.RUNS, writer.SMOKE)[-1]
            else:
                self.path = out or resume.default_folder(plan, record, redactor, self.resumes_after_deadline)
            progress.say(f"Running {plan.design.name} in {self.path}")
            begun = time.monotonic()
            self.loop = BlockLoop(plan, self.path, deadline, self.assess)
            finished = self.loop.run(record, self.file.text, open_pool)
        if is_smoke_test:
            smoke.record_estimate(full_plan, self.path, time.monotonic() - begun)
        return finished

    def _announce(self, plan: Plan, cautions: list[str]) -> None:
        for note in plan.notes:
            progress.say(note)
        reasons = dict.fromkeys(f"{skipped.workload}: {skipped.reason}" for skipped in plan.skipped)
        if not plan.entries:
            # A missing framework is the host's fault and not the design's.
            lacks_frameworks = all(plan.host.lacks(workload.framework) for workload in plan.design.workloads)
            error_type = RunFailed if lacks_frameworks else BadInput
            raise error_type("\n  ".join([f"{self.file.place}: no cell can run here", *reasons]))
        for caution in (*cautions, *(f"some cells are skipped; {reason}" for reason in reasons)):
            progress.warn(caution)
