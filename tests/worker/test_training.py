"""The workloads and the backends, without the conductor."""

import dataclasses

import numpy as np
import pytest
import torch
import torchvision
from torch import nn

from factorbench import workloads
from factorbench.protocol import Turn
from factorbench.workloads.contract import Setting
from tests import support
from tests.in_torch import built, built_without_values, process_pool, step_on_meta, trainer
from tests.support import needs_tensorflow_here
from tests.worker.turns import take_turn

pytestmark = pytest.mark.framework
MODELS = ("resnet50", "transformer", "ncf")


@pytest.mark.parametrize(
    ("name", "published"), [("resnet50", 25_557_032), ("transformer", 210_808_832), ("ncf", 31_832_577)]
)
def test_full_sizes_have_the_published_parameter_counts(name, published):
    with torch.device("meta"):
        assert sum(each.numel() for each in built(name, "full", 1).model.parameters()) == published


def test_the_full_resnet_computes_what_torchvisions_does():
    ours, theirs = built("resnet50", "full", 1).model.eval(), torchvision.models.resnet50().eval()
    theirs.load_state_dict(dict(zip(theirs.state_dict(), ours.state_dict().values(), strict=True)))
    pixels = torch.randint(256, (1, 64, 64, 3), dtype=torch.uint8)
    torch.testing.assert_close(ours(pixels), theirs((pixels.permute(0, 3, 1, 2) - 114.5) / 57.6), rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("name", MODELS)
def test_a_full_size_step_keeps_every_tensor_on_the_device_and_reaches_every_weight(name):
    assert all(each.grad.is_meta for each in step_on_meta(built_without_values(name, "full", 2)).parameters())


def test_the_device_check_catches_a_stray_tensor():
    training = built("ncf", "tiny", 2)
    with pytest.raises(AssertionError, match="mixes"):
        step_on_meta(dataclasses.replace(training, loss=lambda output, target: output[torch.arange(2)].sum()))


@pytest.mark.parametrize("name", MODELS)
def test_a_tiny_model_learns_its_batches(name):
    stepper = trainer(built(name, "tiny", 16))
    losses = take_turn(stepper, Turn(60)).losses
    assert np.mean(losses[-4:]) < 0.98 * np.mean(losses[:4])


def weights_after_steps(name, devices, rank, interconnect, scratch):
    torch.set_num_threads(1)
    training = built(name, "tiny", 8 // devices, devices)
    training.model.eval()  # Freezes dropout and batch norm.
    plain = dataclasses.replace(
        training, optimizer=lambda model: torch.optim.SGD(model.parameters(), 1e-3), learning_rate=None
    )
    before = nn.utils.parameters_to_vector([each.detach().contiguous() for each in training.model.parameters()])
    stepper = trainer(plain, devices=devices, rank=rank, levels={"interconnect": interconnect}, scratch=scratch)
    take_turn(stepper, Turn(3))
    stepper.close()
    return (torch.cat([each.detach().flatten() for each in stepper.model.parameters()]) - before).numpy()


@pytest.fixture(scope="module")
def two_processes():
    with process_pool(2) as pool:
        yield pool


@pytest.mark.parametrize("interconnect", ["shm", "socket", "inherited"])
@pytest.mark.parametrize("name", MODELS)
def test_two_ranks_match_one_ranks_weights_at_the_same_global_batch(two_processes, tmp_path, name, interconnect):
    jobs = [(name, 2, rank, interconnect, str(tmp_path)) for rank in range(2)]
    first, second = two_processes.starmap_async(weights_after_steps, jobs, chunksize=1).get(120)
    alone = weights_after_steps(name, 1, 0, "inherited", "")
    assert (first == second).all()
    assert np.linalg.norm(first - alone) < 0.01 * np.linalg.norm(alone)


@pytest.mark.parametrize("name", MODELS)
def test_an_overflow_in_the_first_step_is_skipped_counted_and_harmless(name):
    training, scales = built(name, "tiny", 4), iter([1e6])
    loss = lambda output, target: training.loss(output, target) * next(scales, 1e-4)  # noqa: E731
    stepper = trainer(dataclasses.replace(training, loss=loss), levels={"precision": "fp16"})
    assert take_turn(stepper, Turn(3)).skipped_steps == 1
    assert all(each.isfinite().all() for each in stepper.model.parameters())


def test_a_loss_that_is_not_finite_fails_the_turn():
    training = dataclasses.replace(built("ncf", "tiny", 4), loss=lambda output, target: output.sum() / 0)
    with pytest.raises(FloatingPointError, match="not finite"):
        take_turn(trainer(training), Turn(1))


def in_tensorflow(function):
    """Logical devices can be set up once in a process."""
    needs_tensorflow_here()
    with process_pool(1) as pool:
        return pool.apply_async(function).get(300)


def overflow_on_one_replica():
    import keras
    import tensorflow as tf

    from factorbench.worker import tensorflow_backend
    from factorbench.worker.tensorflow_backend.trainer import Trainer
    from factorbench.workloads.contract import Training

    def batches(rank):
        return [
            (np.full((1, 1), value, "float32"), np.zeros(1, "float32")) for value in (1e36 if rank else 1, 1 + rank)
        ]

    strategy = tf.distribute.MirroredStrategy(tensorflow_backend._devices("cpu", 2))
    with strategy.scope():
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")])
        training = Training(
            model, batches, lambda output, _: tf.reduce_mean(output), lambda _: keras.optimizers.SGD(1.0)
        )
        stepper = Trainer(training, support.job("", "tensorflow", 1, 2, {"precision": "fp16"}), strategy)
    return take_turn(stepper, Turn(2)).skipped_steps, model.get_weights()[0].item()


def test_tensorflow_averages_gradients_and_skips_on_all_replicas_when_one_overflows():
    # The second step's gradients are 1 and 2.
    assert in_tensorflow(overflow_on_one_replica) == (1, -1.5)


def test_the_two_frameworks_resnets_are_the_same_model():
    needs_tensorflow_here()
    module = workloads.implementation("resnet50", "tensorflow")
    assert sum(np.prod(each.shape) for each in module.build(Setting("full", 1)).model.trainable_weights) == 25_557_032

    ours, twin = built("resnet50", "tiny", 4), module.build(Setting("tiny", 4))
    stages = [(stage, block) for stage, blocks in enumerate((3, 4, 6, 3)) for block in range(blocks)]
    names = [f"stage{s}_block{b}_{part}" for s, b in stages for part in ("1", "2", "3", "shortcut")[: 3 if b else 4]]
    convolutions = [each for each in ours.model.modules() if isinstance(each, nn.Conv2d)]
    for name, layer in zip(["stem", *names], convolutions, strict=True):
        twin.model.get_layer(name).set_weights([layer.weight.detach().permute(2, 3, 1, 0).numpy()])
    head = ours.model.layers[-1]
    twin.model.get_layer("classifier").set_weights([head.weight.detach().T.numpy(), head.bias.detach().numpy()])
    pixels, _ = next(iter(ours.batches(0)))
    expected = ours.model(torch.as_tensor(pixels)).detach().numpy()
    np.testing.assert_allclose(twin.model(pixels, training=True), expected, atol=5e-3)
