"""No full-size workload keeps, writes or computes much more than its twin does, or than its architecture calls for.

Each model has its full width and batch, but is shortened by the layers that only repeat the one before them.
"""

import dataclasses
import functools
from importlib import import_module
from itertools import pairwise
from unittest import mock

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor

from factorbench import workloads
from factorbench.workloads import resnet50
from tests.support import needs_tensorflow_here
from tests.workloads import step_sizes

pytestmark = pytest.mark.framework
_WITH_SHAPES_OF = {name: name for name in ("transformer", "bert", "gpt", "llama", "moe")} | {"llama_lora": "llama"}
_STAGES = (1, 2, 1, 1)


def shortened(name):
    if name not in _WITH_SHAPES_OF:
        return mock.patch.object(resnet50, "STAGES", _STAGES)
    shapes = import_module(f"factorbench.workloads.{_WITH_SHAPES_OF[name]}").SHAPES
    return mock.patch.dict(shapes, full=dataclasses.replace(shapes["full"], layers=1))


def mask_rcnns_networks(training, batch):
    """Run the networks on as many regions as an image can give. Choosing the regions needs real numbers."""
    detector = training.model.detector
    heads, maps = detector.roi_heads, list(detector.backbone(torch.empty(batch, 3, 800, 1088)).values())
    boxes, masks = (
        torch.empty(batch * regions, 256, side, side, dtype=torch.float16, requires_grad=True)
        for regions, side in ((512, 7), (128, 14))
    )
    scores, offsets = detector.rpn.head(maps)
    outputs = [*scores, *offsets, *heads.box_predictor(heads.box_head(boxes)), heads.mask_head(masks)]
    return sum(output.sum() for output in outputs)


def minigos_network(training, batch):
    return training.loss(training.model(torch.empty(batch, 17, 9, 9)), torch.empty(batch, 83))


@functools.cache
def in_torch(name):
    # The CPU has no 16-bit LSTM.
    dtype = torch.float32 if name in ("gnmt", "drqa") else torch.float16
    loss_of = {"maskrcnn": mask_rcnns_networks, "minigo": minigos_network}.get(name)
    # `moe` reads how many tokens go to each of its eight experts.
    with shortened(name), mock.patch.object(FakeTensor, "tolist", return_value=[[[1024] * 8]] * 2):
        return step_sizes.of_torch(name, dtype, loss_of)


@pytest.mark.parametrize("name", [name for name in workloads.NAMES if "tensorflow" in workloads.spec(name).frameworks])
def test_tensorflows_step_is_the_size_of_its_twins(name):
    needs_tensorflow_here()
    with shortened(name):
        ours, twin = step_sizes.of_tensorflow(name), in_torch(name)
    assert (ours.flops, ours.gradient_bytes) == (pytest.approx(twin.flops, rel=0.002), twin.gradient_bytes)
    assert ours.kept_bytes == pytest.approx(twin.kept_bytes, rel=0.05)
    assert ours.written_bytes < 1.15 * twin.written_bytes
    assert max(ours.result_bytes) < 1.01 * max(twin.result_bytes)
    # TensorFlow has no fused attention and no fused dropout.
    assert ours.operations < {"resnet50": 1.2, "transformer": 2}[name] * twin.operations


# Each calculation gives the multiply-adds of a forward pass, and the bytes that it must keep. A matmul keeps its input
# and its weights in 16 bits. A batch norm keeps its input, and a ReLU shares its output with the next layer. Layer norm
# and softmax keep 32 bits, dropout keeps a byte for each value, and max pooling keeps a 64-bit index.


def convolutions(batch, layers, copies=2):
    """Each layer is its output's pixels, its input and output channels, and its kernel's side."""
    weights = [inputs * outputs * side**2 for _, inputs, outputs, side in layers]
    multiply_adds = batch * sum(layer[0] * count for layer, count in zip(layers, weights, strict=True))
    values = batch * sum(pixels * outputs for pixels, _, outputs, _ in layers)
    return np.array([multiply_adds, 2 * copies * values + 2 * sum(weights)])


def dense(rows, *widths):
    return np.array(
        [sum(rows * a * b for a, b in pairwise(widths)), sum(2 * (rows * a + a * b) for a, b in pairwise(widths))]
    )


def kept(count):
    return np.array([0, count])


def resnet_trunk(batch, pixels):
    pixels //= 16
    layers, channels = [(4 * pixels, 3, 64, 7)], 64
    pooling = kept(batch * pixels * 64 * 8)
    for stage, blocks in enumerate(_STAGES):
        inner, before, pixels = 64 << stage, pixels, pixels // (4 if stage else 1)
        layers += [(before, channels, inner, 1), (pixels, channels, 4 * inner, 1)]
        layers += [(pixels, inner, inner, 3), (pixels, inner, 4 * inner, 1)] * blocks
        layers += [(pixels, 4 * inner, inner, 1)] * (blocks - 1)
        channels = 4 * inner
    return convolutions(batch, layers) + pooling


def resnet18():
    layers = [(1024, 3, 64, 3), *[(1024, 64, 64, 3)] * 4]
    for pixels, inputs, outputs in ((256, 64, 128), (64, 128, 256), (16, 256, 256)):
        layers += [(pixels, inputs, outputs, 1), (pixels, inputs, outputs, 3), *[(pixels, outputs, outputs, 3)] * 3]
    return convolutions(128, layers)


def ssd():
    trunk = [(150**2, 3, 64, 7), *[(75**2, 64, 64, 3)] * 6]
    for inputs, outputs, blocks in ((64, 128, 4), (128, 256, 6)):
        trunk += [(38**2, inputs, outputs, side) for side in (1, 3)] + [(38**2, outputs, outputs, 3)] * (2 * blocks - 1)
    further = [(38**2, 256, 256, 1), (19**2, 256, 512, 3), (19**2, 512, 256, 1), (10**2, 256, 512, 3)]
    heads = [(38**2, 256, 4 * 85, 3), (19**2, 512, 6 * 85, 3), (10**2, 512, 6 * 85, 3)]
    pooling, softmax = 75**2 * 64 * 8, 8732 * 81 * 4
    return (
        convolutions(64, trunk)
        + convolutions(64, further, 1)
        + convolutions(64, heads, 0)
        + kept(64 * (pooling + softmax))
    )


def maskrcnn():
    maps = [(200 * 272 // 4**stage, 256 << stage) for stage in range(4)]
    pyramid = [layer for pixels, wide in maps for layer in ((pixels, wide, 256, 1), *[(pixels, 256, 256, 3)] * 2)]
    masks = convolutions(4 * 128, [*[(14**2, 256, 256, 3)] * 4, (28**2, 256, 256, 1)], 1)
    masks += convolutions(4 * 128, [(28**2, 256, 81, 1)], 0)
    return resnet_trunk(4, 800 * 1088) + convolutions(4, pyramid, 1) + dense(4 * 512, 256 * 49, 1024, 1024) + masks


def attention(tokens, length, width, causal=False):
    """A fused kernel keeps its query, key and value, and no scores."""
    return np.array([tokens * length * width * (1 if causal else 2), 3 * 2 * tokens * width])


def head(tokens, width, words):
    return dense(tokens, width, words) + kept(4 * tokens * (width + words))


def transformer():
    tokens, width = 160 * 32, 1024
    norm_and_dropout = kept(5 * tokens * width)
    attending = 2 * dense(tokens, width, width) + dense(tokens, width, 2 * width) + attention(tokens, 32, width)
    feed_forward = dense(tokens, width, 4096, width) + kept(3 * tokens * 4096)
    return 3 * attending + 2 * feed_forward + 5 * norm_and_dropout + head(tokens, width, 33_712)


def gelu_layer(tokens, length, causal):
    attending = dense(tokens, 1024, 3072) + attention(tokens, length, 1024, causal) + dense(tokens, 1024, 1024)
    return attending + dense(tokens, 1024, 4096, 1024) + kept(tokens * (2 * 4096 + 2 * 4 * 1024))


def bert():
    tokens, masked = 8 * 512, 8 * 76
    embedding_norm_and_dropouts = kept(tokens * (5 * 1024 + 2 * 1024 + 4096))
    words = dense(masked, 1024, 1024) + head(masked, 1024, 30_522) + kept(4 * tokens * 1024)
    return gelu_layer(tokens, 512, causal=False) + embedding_norm_and_dropouts + words


def llama_attention(tokens, width):
    projections = 2 * dense(tokens, width, width) + 2 * dense(tokens, width, width // 4)
    # The layer's two RMS norms keep their input and their normalized input.
    return projections + attention(tokens, 2048, width, causal=True) + kept(2 * 8 * tokens * width)


def swiglu(tokens, width, hidden):
    return 2 * dense(tokens, width, hidden) + dense(tokens, hidden, width) + kept(3 * 2 * tokens * hidden)


def llama():
    return llama_attention(2048, 4096) + swiglu(2048, 4096, 14_336) + head(2048, 4096, 32_000)


def llama_lora():
    # A frozen matrix needs no gradient, and so does not keep its input. The first ones' inputs need none either.
    first = 2048 * 4096 * (4096 + 2 * 1024)
    multiply_adds = (2 * llama()[0] - first + attention(2048, 2048, 4096, causal=True)[0]) // 3
    unneeded_bytes = 2 * 2048 * (2 * 4096 + 14_336) + 2 * first // 2048 + 12 * 2048 * 4096
    return np.array([multiply_adds, llama()[1] - unneeded_bytes])


def moe():
    tokens = 2 * 2048
    return llama_attention(tokens, 1024) + 8 * swiglu(2 * tokens // 8, 1024, 3584) + head(tokens, 1024, 32_000)


def lstm(tokens, inputs, hidden):
    """In float32. The gates lie in the library's workspace, which a fake tensor does not show."""
    return np.array([tokens * 4 * hidden * (inputs + hidden), 4 * tokens * (inputs + hidden)])


def gnmt():
    tokens, width = 128 * 32, 1024
    layers = sum(lstm(tokens, times * width, width) for times in (1, 1, 2, 1, 1, 1, 2, 2, 2))
    # Additive attention keeps a vector for each pair of a source and a target token.
    attending = 2 * dense(tokens, width, width) + kept(4 * tokens * 32 * width)
    return layers + attending + np.array([tokens * width * 32_320, 4 * tokens * 32_320])


def drqa():
    passage, question = 32 * 256, 32 * 16
    stacks = ((passage, (603, 256, 256)), (question, (300, 256, 256)))
    layers = sum(2 * lstm(tokens, inputs, 128) for tokens, widths in stacks for inputs in widths)
    # The two directions share their input.
    shared = kept(-4 * sum(tokens * sum(widths) for tokens, widths in stacks))
    masks = kept(sum(tokens * (sum(widths) + 768) for tokens, widths in stacks))
    return layers + shared + masks + np.array([(passage + question) * 300**2, 4 * (passage + question) * (600 + 768)])


BY_HAND = {
    "resnet50": lambda: resnet_trunk(208, 224**2),
    "resnet18": resnet18,
    "ssd": ssd,
    "maskrcnn": maskrcnn,
    "minigo": lambda: convolutions(16, [(81, 17, 32, 3), *[(81, 32, 32, 3)] * 18]),
    "transformer": transformer,
    "bert": bert,
    "gpt": lambda: gelu_layer(2048, 2048, causal=True) + head(2048, 1024, 51_200),
    "llama": llama,
    "llama_lora": llama_lora,
    "moe": moe,
    "gnmt": gnmt,
    "drqa": drqa,
    "ncf": lambda: dense(131_072, 256, 256, 128, 64) + kept(131_072 * (2 * 4 * 64 + 2 * 64 + 2 * 128)),
    "dlrm": lambda: (
        dense(2048, 13, 512, 256, 128)
        + dense(2048, 479, 1024, 1024, 512, 256, 1)
        + np.array([2048 * 27 * 27 * 128, 2 * 2048 * 27 * 128])
    ),
}


@pytest.mark.parametrize("name", [name for name in workloads.NAMES if workloads.spec(name).trains])
def test_torchs_step_is_the_size_that_its_architecture_calls_for(name):
    size, (multiply_adds, kept_bytes) = in_torch(name), BY_HAND[name]()
    # A backward pass costs twice its forward pass.
    assert size.flops == pytest.approx(3 * 2 * multiply_adds, rel=0.03)
    assert size.kept_bytes == pytest.approx(kept_bytes, rel=0.1)
    # Each kept value is written once and has a gradient, and most have a temporary beside each of those.
    assert size.written_bytes < 5 * (kept_bytes + size.gradient_bytes)


def outputs_and_gradients(layer, values, **options):
    import tensorflow as tf

    inputs, random = tf.constant(values), np.random.default_rng(1)
    layer.build(values.shape)
    layer.set_weights([random.uniform(0.5, 2, weight.shape) for weight in layer.weights])
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        outputs = layer(inputs, **options)
        loss = tf.reduce_sum(outputs * random.normal(size=values.shape).astype("float32"))
    return [outputs, *tape.gradient(loss, [inputs, layer.gamma, layer.beta])]


@pytest.mark.parametrize("training", [True, False])
def test_the_fused_batch_norm_computes_and_remembers_what_torchs_does(training):
    needs_tensorflow_here()
    import keras

    layer = workloads.implementation("resnet50", "tensorflow").FusedBatchNorm(momentum=0.9, epsilon=1e-5)
    plain = keras.layers.BatchNormalization(momentum=0.9, epsilon=1e-5)
    values = np.random.default_rng(0).normal(3, 2, (2, 3, 3, 4)).astype("float32")
    ours, theirs = (outputs_and_gradients(each, values, training=training) for each in (layer, plain))
    for result, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-4)

    mean, variance = (torch.tensor(weight) for weight in layer.get_weights()[2:])
    layer(values, training=training)
    torch.nn.functional.batch_norm(torch.tensor(values).permute(0, 3, 1, 2), mean, variance, training=training)
    np.testing.assert_allclose(layer.get_weights()[2:], [mean, variance], rtol=1e-5)


def test_the_fused_layer_norm_has_the_outputs_and_gradients_of_keras_own():
    needs_tensorflow_here()
    import keras

    layers = workloads.implementation("transformer", "tensorflow").FusedLayerNorm, keras.layers.LayerNormalization
    values = np.random.default_rng(0).normal(3, 2, (2, 3, 8)).astype("float32")
    ours, theirs = (outputs_and_gradients(layer(epsilon=1e-5), values) for layer in layers)
    for result, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-4)
