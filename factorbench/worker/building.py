"""From a job to its workload, in whichever framework."""

from factorbench import workloads
from factorbench.errors import BadInput
from factorbench.protocol import Job
from factorbench.workloads.contract import Kernel, Setting, Training


def build(job: Job) -> Training | Kernel:
    setting = Setting(job.size, job.batch, job.devices, job.seed, job.data, job.problem)
    built = workloads.implementation(job.workload, job.framework).build(setting)
    if not isinstance(built, Training | Kernel):
        raise BadInput(f"{job.workload}: `build` returned {type(built).__name__}, not a factorbench.Training")
    return built


def no_evaluation(job: Job) -> BadInput:
    return BadInput(f"{job.workload}: `measure: quality` needs a Training with `evaluate`")
