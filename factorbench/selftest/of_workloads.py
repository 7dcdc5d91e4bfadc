"""The checks on our own workloads: that each level runs and is proven, and that what is measured is right."""

import os

import factorbench
from factorbench import analysis, workloads
from factorbench.hardware import topology
from factorbench.selftest.base import Skipped, Tester, check, expect, expect_verified, trials_of
from factorbench.store import limited_by
from factorbench.store.reader import record_of

FRAMEWORKS = ("torch", "tensorflow")
_BUSY_SHARE = 0.9
_HOST_BOUND = ("minigo", "drqa")
_TRAINED = [name for name in workloads.NAMES if workloads.spec(name).trains and name not in _HOST_BOUND]


def _small(tester: Tester, **levels: object) -> dict[str, object]:
    return {"size": tester.pick("small", "tiny"), **levels}


@check("precision", *FRAMEWORKS)
def _precision(tester: Tester, framework: str) -> None:
    """Every precision takes effect in {}"""
    workloads = [f"{name}:{framework}" for name in tester.pick(["resnet50", "transformer"], ["transformer"])]
    levels = tester.pick(["fp32", "tf32", "bf16", "fp16"], ["fp32", "bf16", "fp16"])
    expect_verified(tester.run(workloads=workloads, factors={"precision": levels}, fixed=_small(tester)), "precision")


@check("compiler", *FRAMEWORKS)
def _compiler(tester: Tester, framework: str) -> None:
    """The compiler of {} takes effect"""
    workload = tester.pick("resnet50", "ncf" if framework == "torch" else "transformer")
    run = tester.run(workloads=f"{workload}:{framework}", factors={"compiler": ["none", "on"]}, fixed=_small(tester))
    expect_verified(run, "compiler")


@check("cuda-graphs", "fp32", "fp16", gpu=True)
def _cuda_graphs(tester: Tester, precision: str) -> None:
    """A CUDA graph is launched in each step in {}, and trains"""
    workloads, fixed = ["resnet18", "transformer", "ncf", "ssd", "bert"], _small(tester, precision=precision)
    run = tester.run(workloads=workloads, factors={"compiler": ["none", "cudagraphs"]}, fixed=fixed)
    expect_verified(run, "compiler", "precision")
    expect(len(run.trials) == 2 * len(workloads), f"some steps cannot be captured: {record_of(run).skipped}")
    expect((run.steps.groupby("trial").loss.nunique() > 4).all(), "a trial's loss does not change from step to step")


@check("fp8", gpu=True)
def _fp8(tester: Tester) -> None:
    """fp8 takes effect"""
    if (tester.gpus[0].capability or (0, 0)) < (9, 0):
        raise Skipped("it needs Hopper or a later GPU")
    expect_verified(tester.run(workloads=["llama", "transformer"], fixed=_small(tester, precision="fp8")), "precision")


@check("batch-and-variables")
def _batch_and_variables(tester: Tester) -> None:
    """A batch and an environment variable reach the rank"""
    factors = {"batch": [32, 64], "env.OMP_NUM_THREADS": [1, 2]}
    expect_verified(tester.run(workloads="ncf", factors=factors, fixed={"size": "tiny"}), *factors, "devices")


@check("placement", gpu=True)
def _placement(tester: Tester) -> None:
    """A rank runs on the cores near to its GPU, or far from it"""
    run = tester.run(workloads="ncf", factors={"placement": ["near", "far"]}, fixed=_small(tester))
    expect_verified(run, "placement")


@check("transports", *FRAMEWORKS)
def _transports(tester: Tester, framework: str) -> None:
    """Each path between two devices is proven in {}"""
    tester.needs_two_devices()
    if not tester.on_gpu and framework != "torch":
        run = tester.run(workloads=f"transformer:{framework}", fixed=_small(tester, devices=2))
        expect_verified(run, "devices")
        return
    levels = tester.pick(["p2p", "host", "socket"], ["shm", "socket", "socket@1gbit"])
    workload = f"{tester.pick('resnet50', 'ncf')}:{framework}"
    run = tester.run(workloads=workload, factors={"interconnect": levels}, fixed=_small(tester))
    expect_verified(run, "interconnect", "devices")


@check("nvls", gpu=True)
def _nvls(tester: Tester) -> None:
    """NVLink SHARP is proven"""
    tester.needs_two_devices()
    fixed = _small(tester, interconnect="nvls", devices=min(4, len(tester.gpus)))
    expect_verified(tester.run(workloads="ncf", fixed=fixed), "interconnect")


@check("wrong-transport", gpu=True)
def _wrong_transport(tester: Tester) -> None:
    """Two NCCL ranks that can only use sockets prove `socket`, and contradict `host`"""
    factors = {"interconnect": ["socket", "host"]}
    run = tester.run_on_two_ranks(on_one_gpu=True, workloads="ncf", factors=factors, fixed=_small(tester))
    seen = {
        trial.cell.levels["interconnect"]: trial.error or trial.evidence["interconnect"].status
        for trial in trials_of(run)
    }
    expect(seen == {"socket": "verified", "host": "contradicted"}, f"the evidence is {seen}")
    expect(run.trials.gpu_communication_share.gt(0).all(), "the trace shows no time in NCCL's kernels")


@check("two-ranks-cuda-graph", gpu=True)
def _two_ranks_in_a_cuda_graph(tester: Tester) -> None:
    """Two NCCL ranks replay a CUDA graph"""
    run = tester.run_on_two_ranks(workloads="ncf", fixed=_small(tester, interconnect="socket", compiler="cudagraphs"))
    expect_verified(run, "compiler", "interconnect")


@check("two-ranks-parallelism")
def _parallelism(tester: Tester) -> None:
    """Two ranks train under data, sharded, tensor and pipeline parallelism"""
    factors = {"parallelism": ["data", "sharded", "tensor", "pipeline"]}
    run = tester.run_on_two_ranks(workloads="gpt", factors=factors, fixed=_small(tester, interconnect="socket"))
    expect(len(expect_verified(run, "parallelism").trials) == 4, f"some cells did not run: {record_of(run).skipped}")
    if tester.on_gpu:
        expect_verified(run, "interconnect")


@check("two-ranks-exchange")
def _exchange(tester: Tester) -> None:
    """Two ranks exchange tokens between experts, and embeddings between tables"""
    fixed = _small(tester, interconnect="socket", precision=tester.pick("bf16", "fp32"))
    for workload, parallelism in (("moe", "expert"), ("dlrm", "tables")):
        run = tester.run_on_two_ranks(workloads=workload, fixed={**fixed, "parallelism": parallelism})
        expect_verified(run, "parallelism", *tester.pick(["interconnect"], []))


@check("two-ranks-gradients")
def _gradients(tester: Tester) -> None:
    """Two ranks sum accumulated gradients in bf16, in buckets of a chosen size"""
    levels = {"interconnect": "socket", "gradients": "bf16", "accumulate": 2, "bucket": "1MB"}
    expect_verified(tester.run_on_two_ranks(workloads="llama", fixed=_small(tester, **levels)), *levels)


@check("out-of-memory", alone=True, gpu=True)
def _out_of_memory(tester: Tester) -> None:
    """A batch that is too large fails as out of memory, and `batch: auto` halves it until it fits"""
    tester.needs_memory(1 << 30)
    (trial,) = trials_of(tester.run(workloads="transformer", fixed={"batch": 50_000}))
    expect("ran out of memory" in (trial.error or ""), f"a batch of 50,000 gave: {trial.error or 'no error'}")
    # ResNet-50 keeps about 90 MB for each image in fp32, so this is well above what fits.
    too_large = 2 ** (3 * tester.gpu_bytes // 2 // 90_000_000).bit_length()
    run = tester.run(workloads=[{"name": "resnet50", "batch": too_large}], fixed={"batch": "auto"})
    batch = trials_of(expect_verified(run, "batch"))[0].cell.batch
    expect(batch < too_large, f"the batch stayed at {batch:,}")
    tester.notes.append(f"{too_large:,} was halved to {batch:,}")


@check("nvlink-bytes", alone=True, gpu=True)
def _nvlink_bytes(tester: Tester) -> None:
    """NVLink carries what a ring all-reduce sends, and is faster than host memory"""
    tester.needs_two_devices()
    run = expect_verified(tester.run(workloads="allreduce", factors={"interconnect": ["p2p", "host"]}))
    if not all(map(topology.nvlinks, record_of(run).machine.links)):
        raise Skipped("it needs NVLink")
    turns = run.turns.merge(run.trials.query("interconnect == 'p2p'")[["trial", "gradient_bytes"]])
    shares = turns.nvlink_bytes / (2 * turns.gradient_bytes * (turns.steps + turns.lead_in_steps))
    expect(shares.between(0.9, 2.2).all(), f"NVLink carried {shares.round(2).tolist()} times a ring's bytes")
    seconds = run.trials.set_index("interconnect").step_seconds
    expect(seconds["host"] > seconds["p2p"], f"a step took {seconds.to_dict()} seconds")


@check("emulated-curve", alone=True)
def _emulated_curve(tester: Tester) -> None:
    """A bare all-reduce on an emulated link takes the time that the link's curve gives"""
    fixed = {"devices": 4, "interconnect": "emulated@host-slow", "batch": 16_000_000}
    timing = {"rounds": 5, "steps": 4, "warm_up_seconds": 0.5, "lead_in_seconds": 0.1}
    run = expect_verified(tester.run(workloads="allreduce", fixed=fixed, timing=timing))
    asked = run.design.links["emulated@host-slow"].seconds(4 * 16_000_000, 4)
    took = run.steps.step_seconds.median()
    tester.notes.append(seen := f"it took {1000 * took:.1f} ms for {1000 * asked:.1f}")
    expect(0.95 <= took / asked <= tester.pick(1.1, 1.25), seen)


@check("emulated-training", "none", "inductor", "cudagraphs", alone=True)
def _emulated_training(tester: Tester, compiler: str) -> None:
    """With the compiler `{}`, a step waits for an emulated link"""
    if compiler != "none" and not tester.on_gpu:
        raise Skipped("it needs a GPU")
    levels = ["emulated@none", "emulated@pcie", "emulated@host-slow"] if tester.on_gpu else ["emulated@host-slow"]
    run = tester.run(workloads="ncf", factors={"interconnect": levels}, fixed={"devices": 4, "compiler": compiler})
    expect_verified(run, "devices", "compiler", *tester.pick(["interconnect"], []))
    slow = run.trials.set_index("interconnect").loc["emulated@host-slow"].to_dict()
    least = run.design.links["emulated@host-slow"].seconds(slow["gradient_bytes"], 4)
    tester.notes.append(seen := f"a step took {1000 * slow['step_seconds']:.1f} ms, and the link {1000 * least:.1f}")
    expect(slow["step_seconds"] > 0.98 * least, seen)
    if tester.on_gpu:
        share = slow["gpu_communication_share"]
        expect(share > 0.5, f"the trace gives communication only {share:.0%} of the step")


@check("emulated-gradients", alone=True)
def _emulated_gradients(tester: Tester) -> None:
    """An emulated link carries accumulated gradients in bf16"""
    fixed = {"devices": 4, "interconnect": "emulated@host-slow", "gradients": "bf16", "accumulate": 2}
    run = tester.run(workloads="ncf", fixed=fixed)
    expect_verified(run, "gradients", "accumulate", *tester.pick(["interconnect"], []))


@check("predict", alone=True, gpu=True)
def _predict(tester: Tester) -> None:
    """One GPU records the buckets from which steps on several are predicted"""
    run = expect_verified(tester.run(workloads="ncf", profile="on"))
    (row,) = analysis.predict(run, 4, "host-slow").to_dict("records")
    # NCF's 127 MB of gradients take 48 ms on this link.
    added = row["high_seconds"] - row["one_device_seconds"]
    expect(abs(added - 0.048) <= 0.004, f"the link is predicted to add at most {1000 * added:.1f} ms, and not 48")


@check("main-job", alone=True)
def _main_job(tester: Tester) -> None:
    """Every cell of `interconnect` fits and takes its steps"""
    tester.needs_framework("torch")
    run = expect_verified(factorbench.run("interconnect", tester.new_folder(), platform=tester.platform, smoke=True))
    expect(not (unusable := record_of(run).software.unusable), f"a framework does not work here: {unusable}")


@check("full-size", *FRAMEWORKS, alone=True, gpu=True)
def _full_size(tester: Tester, framework: str) -> None:
    """ResNet-50 in {} trains at full size on the chosen GPU, whose sensors are read"""
    run = tester.run(workloads=f"resnet50:{framework}", fixed={"precision": "fp16", "batch": "auto"})
    busy = expect_verified(run, "precision", "devices", "placement", "batch").trials.gpu_busy_share[0]
    expect(run.turns.power_watts.between(20, 1500).all(), f"the GPU drew {run.turns.power_watts.tolist()} W")
    expect(run.turns.sm_clock_mhz.between(200, 4000).all(), f"its clock was {run.turns.sm_clock_mhz.tolist()} MHz")
    expect(busy > 0.2, f"its busy share is {busy}")


@check("limited-by-host", alone=True, gpu=True)
def _limited_by_host(tester: Tester) -> None:
    """A tiny model is seen to be limited by the host"""
    (limit,) = expect_verified(tester.run(workloads="transformer", fixed={"size": "tiny"})).trials.limited_by
    expect(limit == "host", f"it is said to be limited by: {limit}")


@check("fits-24-gb", "llama", "llama_lora", "moe", alone=True, gpu=True)
def _fits(tester: Tester, workload: str) -> None:
    """{} trains in 24 GB"""
    tester.needs_memory(23 << 30)
    # A card of 24 GiB also holds the CUDA context and the driver's reserve.
    share = min(1, 22.5 * 2**30 / tester.gpu_bytes)
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = f"per_process_memory_fraction:{share:.4f}"
    expect_verified(tester.run(workloads=workload, fixed={"precision": "bf16"}), "precision")


@check("busy", *_TRAINED, alone=True, gpu=True)
def _busy(tester: Tester, workload: str) -> None:
    """`batch: auto`, or else a CUDA graph, keeps the GPU 90% busy with {}"""
    tester.needs_memory(23 << 30 if workload in ("llama", "llama_lora", "moe") else 0)
    for compiler in ("none", "cudagraphs"):
        run = tester.run(workloads=workload, fixed={"precision": "fp16", "batch": "auto", "compiler": compiler})
        (trial,) = trials_of(expect_verified(run, "batch", "compiler"))
        busy = limited_by.traced_shares(trial)[0] if trial.traces else 0
        tester.notes.append(f"{busy:.0%} busy at a batch of {trial.cell.batch:,} with the compiler `{compiler}`")
        if busy >= _BUSY_SHARE:
            break
    expect(busy >= _BUSY_SHARE, "; ".join(tester.notes))
