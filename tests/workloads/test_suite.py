"""Every workload has its published size, learns, and gives the same losses however it is split."""

import dataclasses
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from factorbench import workloads
from factorbench.protocol import Turn
from factorbench.worker import torch_backend
from factorbench.worker.torch_backend.peers import Peers
from factorbench.workloads import conv, drqa, gemm, rnn
from factorbench.workloads.contract import Setting
from factorbench.workloads.minigo import go
from factorbench.workloads.optimizers_in_torch import Lamb
from tests import support
from tests.in_torch import built, built_without_values, process_pool, step_on_meta
from tests.support import needs_tensorflow_here
from tests.worker.turns import take_turn

pytestmark = pytest.mark.framework
MODELS = [name for name in workloads.NAMES if workloads.spec(name).trains]


def count_parameters(name, keep=lambda key, module: True):
    with torch.device("meta"):
        modules = built(name, "full", 1).model.named_modules()
    return sum(
        parameter.numel()
        for key, module in modules
        if keep(key, module)
        for parameter in module.parameters(recurse=False)
    )


@pytest.mark.parametrize(
    ("name", "published", "within"),
    [
        ("gnmt", 160_671_297, 0),
        ("resnet18", 5_205_962, 0),
        ("ssd", 20.0e6, 0.05e6),
        ("minigo", 0.19e6, 0.005e6),
        ("bert", 340e6, 5e6),
    ],
)
def test_full_sizes_have_the_published_counts_to_the_digits_given(name, published, within):
    assert abs(count_parameters(name) - published) <= within


def test_mask_rcnn_without_its_batch_norms_and_dlrm_without_its_tables_have_theirs():
    # The reference freezes the batch norms, and so does not count them.
    assert round(count_parameters("maskrcnn", lambda _, module: not isinstance(module, nn.BatchNorm2d)), -5) == 44.3e6
    assert round(count_parameters("dlrm", lambda key, _: key != "tables"), -5) == 2.4e6


@pytest.mark.parametrize("name", ["gnmt", "bert", "dlrm", "gpt", "resnet18", "drqa"])
def test_a_full_size_step_keeps_every_tensor_on_the_device(name, monkeypatch):
    # On the meta device an LSTM is unrolled in Python, so the passage is shortened.
    monkeypatch.setitem(drqa.SHAPES, "full", dataclasses.replace(drqa.SHAPES["full"], passage_words=8))
    assert all(parameter.grad.is_meta for parameter in step_on_meta(built_without_values(name, "full", 2)).parameters())


def losses_on_one_batch(name, devices, rank, scratch, parallelism="data", steps=None, clip_norm=None):
    torch.set_num_threads(1)
    batch = workloads.spec(name).batch["tiny"]
    training = built(name, "tiny", batch, devices)
    first = lambda rank, all_of=training.batches: all_of(rank)[:1]  # noqa: E731
    training = dataclasses.replace(training, batches=first, clip_norm=clip_norm or training.clip_norm)
    if clip_norm:
        # Adam would hide a wrong scale of the gradients.
        plain = lambda model: torch.optim.SGD(model.parameters(), 10, foreach=False)  # noqa: E731
        training = dataclasses.replace(training, optimizer=plain, learning_rate=None)
    elif schedule := training.learning_rate:
        training = dataclasses.replace(training, learning_rate=lambda step: schedule(step + 150))
    job = support.job(name, "torch", batch, devices, {"parallelism": parallelism}, rank=rank, scratch=scratch)
    stepper = torch_backend.trainer_class(parallelism)(training, job, Peers(job, torch.device("cpu")))
    losses, kind = (
        take_turn(stepper, Turn(steps or {"ncf": 100, "drqa": 100}.get(name, 25))).losses,
        stepper.observe().parallelism,
    )
    stepper.close()
    return losses, kind


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory):
    def run(name, *more):
        scratch = str(tmp_path_factory.mktemp("ranks"))
        jobs = [(name, 2, rank, scratch, *more) for rank in range(2)]
        rank_results = pool.starmap_async(losses_on_one_batch, jobs, chunksize=1).get(120)
        return np.mean([losses for losses, _ in rank_results if losses], axis=0), {kind for _, kind in rank_results}

    with process_pool(2) as pool:
        yield run


@pytest.mark.parametrize("name", MODELS)
def test_the_loss_falls_on_a_fixed_batch_on_one_rank_and_on_two(name, on_two_ranks):
    for losses in (losses_on_one_batch(name, 1, 0, "")[0], on_two_ranks(name)[0]):
        assert np.mean(losses[-3:]) < 0.98 * np.mean(losses[:3])


@pytest.mark.parametrize("clip_norm", [None, 0.05], ids=["its own optimizer", "SGD, clipped at every step"])
@pytest.mark.parametrize(
    ("name", "parallelism"),
    [(name, split) for name in MODELS for split in workloads.spec(name).splits if name != "dlrm"],
)
def test_every_kind_of_parallelism_gives_the_same_losses(on_two_ranks, name, parallelism, clip_norm):
    expected, _ = on_two_ranks(name, "data", 4, clip_norm)
    losses, kinds = on_two_ranks(name, parallelism, 4, clip_norm)
    assert kinds == {parallelism}
    assert expected[-1] < expected[0] - 0.1
    np.testing.assert_allclose(losses, expected, rtol=1e-5)


def test_dlrm_with_split_tables_gives_the_same_losses_on_two_ranks_and_on_one(on_two_ranks):
    alone = [losses_on_one_batch("dlrm", 1, 0, "", parallelism)[0] for parallelism in ("data", "tables")]
    (expected, _), (losses, kinds) = (on_two_ranks("dlrm", parallelism) for parallelism in ("data", "tables"))
    assert kinds == {"tables"}
    np.testing.assert_allclose([alone[1], losses], [alone[0], expected], rtol=1e-6)


def test_the_two_frameworks_transformers_give_the_same_loss_from_the_same_weights():
    needs_tensorflow_here()
    ours, twin = (
        built("transformer", "tiny", 4),
        workloads.implementation("transformer", "tensorflow").build(Setting("tiny", 4)),
    )
    ours.model.padded = twin.model.padded = True
    pairs = [(ours.model.encoder_norm, twin.model.encoder_norm), (ours.model.decoder_norm, twin.model.decoder_norm)]
    for one, other in zip(
        [*ours.model.encoder, *ours.model.decoder], [*twin.model.encoder, *twin.model.decoder], strict=True
    ):
        pairs += [
            (one.feed_forward[0], other.norm),
            (one.feed_forward[1], other.widen),
            (one.feed_forward[4], other.narrow),
        ]
        for a, b in [(one.attention, other.attention), (one.cross_attention, other.cross_attention)]:
            pairs += (
                [(a.norm, b.norm), (a.query, b.query), (a.key_value, b.key_value), (a.output, b.merge)] if a else []
            )
    for one, other in pairs:
        other.set_weights([parameter.detach().numpy().T for parameter in one.parameters()])
    twin.model.embedding.assign(ours.model.embedding.weight.detach().numpy())
    source, target, labels = ours.batches(0)[0]
    source[0, 5:] = labels[1, 4:] = 0
    expected = ours.loss(ours.model.eval()(torch.tensor(source), torch.tensor(target)), torch.tensor(labels)).item()
    assert float(twin.loss(twin.model([source, target]), labels)) == pytest.approx(expected, rel=1e-5)
    assert twin.model.count_params() == sum(parameter.numel() for parameter in ours.model.parameters())


def test_lambs_first_step_by_hand():
    layer = nn.Linear(2, 1)
    layer.weight.data, layer.bias.data = torch.tensor([[3.0, 4.0]]), torch.zeros(1)
    layer.weight.grad, layer.bias.grad = torch.tensor([[2.0, -7.0]]), torch.tensor([9.0])
    Lamb(layer, weight_decay=0).step()
    # Adam's first update is the gradient's sign, and LAMB stretches it to the weights' norm of 5.
    assert layer.weight[0].tolist() == pytest.approx([3 - 0.005 / 2**0.5, 4 + 0.005 / 2**0.5])
    assert layer.bias.item() == pytest.approx(-0.001)


def test_the_kernels_sizes_are_deepbenchs(shared):
    table = pd.read_csv(shared / "corpus/deepbench/training_problem_sizes.csv")
    rows = {op: list(problems.itertuples()) for op, problems in table.groupby("op")}
    transposed = lambda row: "nt"[int(row.a_transposed)] + "nt"[int(row.b_transposed)]  # noqa: E731
    assert Counter(gemm.PROBLEMS.by_size["full"]) == Counter((r.m, r.n, r.k, transposed(r)) for r in rows["gemm"])
    assert Counter(rnn.PROBLEMS.by_size["full"]) == Counter((r.cell, r.hidden, r.n, r.timesteps) for r in rows["rnn"])
    assert Counter(conv.PROBLEMS.by_size["full"]) == Counter(
        (r.n, r.c, r.h, r.w, r.k, r.filter_h, r.filter_w, r.pad_w, r.stride_w) for r in rows["conv"]
    )


@pytest.mark.parametrize(
    ("name", "problem", "flops"),
    [
        ("gemm", "2x3x4-tn", 48),
        ("conv", "1x2x5x5-4x3x3-p1s2", 3 * 2 * 36 * 18),
        ("rnn", "lstm-8x2x3", 3 * 2 * 8 * 64 * 6),
    ],
)
def test_a_kernel_runs_one_problem_and_shows_its_type(tmp_path, name, problem, flops):
    stepper = torch_backend.start(support.job(name, batch=1, levels={"problem": problem}, scratch=str(tmp_path)))
    torch.set_flush_denormal(False)
    assert (take_turn(stepper, Turn(2)).units, list(stepper.observe().multiply_adds)) == (2 * flops, ["float32"])


def played(*moves):
    position = go.Position()
    for move in moves:
        position = position.after(move)
    return position


def test_the_rules_of_go():
    assert played(1, 0, 9).boards[0][0] == 0, "a stone without liberties is taken"
    assert played(1, 40, 9).after(0) is None, "no suicide"
    ko = played(1, 2, 9, 12, 19, 20, 40, 10, 11)
    assert (ko.boards[0][10], ko.after(10)) == (0, None), "a ko cannot be retaken at once"
    assert (played(40).winner, played(40, 41).winner) == (1, -1)
