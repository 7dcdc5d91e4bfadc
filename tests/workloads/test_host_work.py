"""The workloads leave the host little to do: no loop over images, no wait for the device, and steps fit for a graph."""

import contextlib
import copy
import dataclasses
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from factorbench.protocol import CannotCapture
from factorbench.worker.torch_backend.peers import Peers
from factorbench.worker.torch_backend.trainer import GraphTrainer
from factorbench.workloads import detection_in_torch
from factorbench.workloads.maskrcnn.in_torch import FixedChunks
from factorbench.workloads.optimizers_in_torch import Adamax, Lamb
from tests import support
from tests.in_torch import Operations, built, trainer

pytestmark = pytest.mark.framework
READS_FROM_THE_DEVICE = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "is_nonzero"}


def first_batch(training):
    return [torch.as_tensor(array) for array in training.batches(0)[0]]


@pytest.mark.parametrize(("size", "batch"), [("tiny", 5), ("small", 3), ("full", 1)])
def test_ssds_loss_and_gradients_are_torchvisions(size, batch):
    training = built("ssd", size, batch)
    ours = training.model
    theirs = detection_in_torch.Detector(copy.deepcopy(ours.detector))
    *inputs, target = first_batch(training)
    losses = [training.loss(model(*inputs), target) for model in (ours, theirs)]
    torch.testing.assert_close(*losses, rtol=1e-4, atol=0)
    if size != "full":
        sum(losses).backward()
        for own, reference in zip(ours.parameters(), theirs.parameters(), strict=True):
            torch.testing.assert_close(own.grad, reference.grad, rtol=1e-2, atol=1e-4)


def test_ssds_operator_count_does_not_grow_with_its_batch():
    def count(batch):
        stepper = trainer(built("ssd", "tiny", batch))
        stepper.step()
        with Operations() as seen:
            stepper.step()
        return len(seen.names)

    assert count(2) == count(16)


def test_mask_rcnns_mask_head_sees_one_shape_and_gives_what_it_would_unpadded():
    layer, shapes = nn.Conv2d(2, 3, 1), set()
    layer.register_forward_pre_hook(lambda _, inputs: shapes.add(inputs[0].shape))
    for regions in (torch.randn(count, 2, 4, 4) for count in (0, 1, 4, 9)):
        torch.testing.assert_close(
            FixedChunks(layer, 4)(regions), nn.functional.conv2d(regions, layer.weight, layer.bias)
        )
    assert shapes == {(4, 2, 4, 4)}


def test_no_convolution_of_mask_rcnn_meets_a_new_shape_after_the_first_step():
    training, shapes = built("maskrcnn", "tiny", 2), []
    for module in training.model.modules():
        if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
            module.register_forward_pre_hook(lambda module, inputs: shapes.append((id(module), inputs[0].shape)))
    stepper = trainer(training)
    stepper.step()
    tuned = set(shapes)
    for _ in range(3):
        stepper.step()
    assert set(shapes) == tuned


@pytest.mark.parametrize("name", ["bert", "drqa", "ssd", "gnmt", "transformer", "ncf", "resnet18", "dlrm", "gpt"])
def test_a_step_with_loss_scaling_never_waits_for_the_device(name):
    stepper = trainer(built(name, "tiny", 2))
    # The scaler is what matters here, and the CPU has no 16-bit LSTM.
    stepper._scaler = torch.amp.GradScaler("cpu")
    stepper.step()
    with Operations() as seen:
        stepper.step()
    assert not READS_FROM_THE_DEVICE & set(seen.names)


def take_steps(model, optimizer, scaler, overflow_at=None):
    inputs = torch.randn(4, 8, 5, generator=torch.Generator().manual_seed(0))
    for step, batch in enumerate(inputs):
        for factor in (torch.inf, 1) if step == overflow_at else (1,):
            optimizer.zero_grad()
            scaler.scale(model(batch).square().mean() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
    return list(model.parameters())


@pytest.mark.parametrize("make", [lambda model: Adamax(model, 0.01), lambda model: Lamb(model, 0.01)])
def test_an_overflow_is_skipped_and_changes_no_later_step(make):
    plain = nn.Linear(5, 3)
    scaled = copy.deepcopy(plain)
    expected = take_steps(plain, make(plain), torch.amp.GradScaler("cpu", enabled=False))
    torch.testing.assert_close(take_steps(scaled, make(scaled), torch.amp.GradScaler("cpu"), overflow_at=0), expected)


def test_adamax_is_torchs():
    ours, off = nn.Linear(5, 3), torch.amp.GradScaler("cpu", enabled=False)
    theirs = copy.deepcopy(ours)
    expected = take_steps(theirs, torch.optim.Adamax(theirs.parameters(), 0.01), off)
    torch.testing.assert_close(take_steps(ours, Adamax(ours, 0.01), off), expected)


class RecordedGraph(TorchDispatchMode):
    """Does on the CPU what a CUDA graph does: a capture changes no tensor, and a replay runs none of the Python."""

    def __init__(self):
        super().__init__()
        self.calls, self.before = [], []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        keywords = keywords or {}
        if operation.overloadpacket.__name__ in READS_FROM_THE_DEVICE:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        given = (
            dict(zip((argument.name for argument in operation._schema.arguments), arguments, strict=False)) | keywords
        )
        for argument in operation._schema.arguments:
            if argument.is_write and given.get(argument.name) is not None:
                self.before += [(tensor, tensor.clone()) for tensor in tree_leaves(given[argument.name])]
        result = operation(*arguments, **keywords)
        if not operation.is_view and operation.namespace == "aten":
            self.calls.append((operation, arguments, keywords, result))
        return result

    @contextlib.contextmanager
    def capturing(self, **_):
        with self:
            yield
        for tensor, values in reversed(self.before):
            tensor.data.copy_(values)

    def reset(self):
        self.calls = []

    @torch.no_grad()
    def replay(self):
        for operation, arguments, keywords, result in self.calls:
            for kept, fresh in zip(tree_leaves(result), tree_leaves(operation(*arguments, **keywords)), strict=True):
                if isinstance(kept, torch.Tensor) and kept is not fresh:
                    kept.data.copy_(fresh)


@pytest.fixture
def graph_trainer(monkeypatch):
    for name in ("Stream", "current_stream", "set_stream"):
        monkeypatch.setattr(torch.cuda, name, mock.Mock())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", RecordedGraph)
    monkeypatch.setattr(torch.cuda, "graph", RecordedGraph.capturing)
    job = support.job()
    return lambda training: GraphTrainer(training, job, Peers(job, torch.device("cpu")))


def test_a_replayed_step_takes_each_new_batch_and_learning_rate(graph_trainer):
    def training():
        plain = lambda model: torch.optim.SGD(model.parameters(), 0.1, fused=True)  # noqa: E731
        return dataclasses.replace(built("ncf", "tiny", 16), optimizer=plain, learning_rate=lambda step: 0.5 * step)

    losses = []
    for stepper in (trainer(training()), graph_trainer(training())):
        for _ in range(9):
            stepper.step()
        losses.append(stepper.take_counts().losses)
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)
    assert len(set(losses[0])) == 9


@pytest.mark.parametrize("name", ["resnet18", "transformer", "ssd", "bert", "drqa", "dlrm", "gpt", "gnmt", "minigo"])
def test_a_bundled_step_can_be_captured(graph_trainer, name):
    stepper = graph_trainer(built(name, "tiny", 2))
    with mock.patch.object(RecordedGraph, "replay") as replay:
        stepper.step()
        stepper.step()
    assert replay.call_count == 2


def test_a_step_that_reads_from_the_device_is_refused_with_the_cause(graph_trainer):
    training = built("ncf", "tiny", 4)
    reading = dataclasses.replace(training, loss=lambda *both: training.loss(*both) * both[1].sum().item())
    with pytest.raises(CannotCapture, match=r"must not wait for the GPU.*not permitted when stream is capturing"):
        graph_trainer(reading).step()


def test_the_graph_is_gone_before_the_process_group_that_would_wait_for_it(graph_trainer, monkeypatch):
    stepper, captured_at_the_end = graph_trainer(built("ncf", "tiny", 4)), []
    stepper.step()
    assert stepper._graph.calls
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(
        torch.distributed, "destroy_process_group", lambda: captured_at_the_end.append(len(stepper._graph.calls))
    )
    stepper.close()
    assert captured_at_the_end == [0]
