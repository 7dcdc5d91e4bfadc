"""ResNet-50 v1.5 in Keras, layer for layer the twin of the torch model.

`keras.applications.ResNet50` is v1 (stride on the 1×1 convolution, with biases), so it cannot serve.
"""

from functools import partial
from typing import Any

import keras
import tensorflow as tf

from factorbench.workloads import resnet50
from factorbench.workloads.contract import Setting, Training


class FusedBatchNorm(keras.layers.BatchNormalization):  # type: ignore[misc]
    """Batch norm as one operation, which cuDNN runs on 16-bit input, as it does for torch.

    Keras's own layer converts to float32 and normalizes with elementwise operations. Unless XLA fuses those, ResNet-50
    then keeps two and a half times as much for its backward pass.
    """

    def call(self, inputs: Any, training: bool = False) -> Any:
        is_training = bool(training and self.trainable)
        outputs, mean, variance = tf.compat.v1.nn.fused_batch_norm(
            inputs,
            *map(tf.convert_to_tensor, (self.gamma, self.beta, self.moving_mean, self.moving_variance)),
            epsilon=self.epsilon,
            is_training=is_training,
            exponential_avg_factor=1 - self.momentum,
        )
        if is_training:
            self.moving_mean.assign(mean)
            self.moving_variance.assign(variance)
        return outputs


class EvenlyPaddedConv2D(keras.layers.Conv2D):  # type: ignore[misc]
    """Pads both sides as torch does, where Keras's "same" pads a strided convolution on one side only.

    A padding layer would do the same, but would write a copy of the input and keep it for the backward pass.
    """

    def convolution_op(self, inputs: Any, kernel: Any) -> Any:
        sides = [self.kernel_size[0] // 2] * 2
        return tf.nn.conv2d(inputs, tf.convert_to_tensor(kernel), self.strides, [[0, 0], sides, sides, [0, 0]])


def _convolution(x: Any, filters: int, kernel: int, stride: int, name: str) -> Any:
    x = (EvenlyPaddedConv2D if stride > 1 and kernel > 1 else keras.layers.Conv2D)(
        filters,
        kernel,
        stride,
        padding="same",
        use_bias=False,
        kernel_initializer=keras.initializers.VarianceScaling(2.0, "fan_out", "untruncated_normal"),
        name=name,
    )(x)
    return FusedBatchNorm(momentum=0.9, epsilon=1e-5, name=f"{name}_norm")(x)


def _bottleneck(x: Any, inner: int, stride: int, name: str, project: bool) -> Any:
    y = keras.layers.ReLU()(_convolution(x, inner, 1, 1, f"{name}_1"))
    y = keras.layers.ReLU()(_convolution(y, inner, 3, stride, f"{name}_2"))
    y = _convolution(y, 4 * inner, 1, 1, f"{name}_3")
    shortcut = _convolution(x, 4 * inner, 1, stride, f"{name}_shortcut") if project else x
    return keras.layers.ReLU()(keras.layers.Add()([y, shortcut]))


def resnet(shape: resnet50.Shape) -> Any:
    pixels = keras.Input((shape.pixels, shape.pixels, 3), dtype="uint8")
    x = keras.layers.Rescaling(1 / resnet50.PIXEL_DEVIATION, -resnet50.PIXEL_MEAN / resnet50.PIXEL_DEVIATION)(pixels)
    x = keras.layers.ReLU()(_convolution(x, shape.width, 7, 2, "stem"))
    x = keras.layers.MaxPooling2D(3, 2)(keras.layers.ZeroPadding2D(1)(x))
    for stage, blocks in enumerate(resnet50.STAGES):
        for block in range(blocks):
            stride = 2 if stage and not block else 1
            x = _bottleneck(x, shape.width * 2**stage, stride, f"stage{stage}_block{block}", project=not block)
    x = keras.layers.GlobalAveragePooling2D()(x)
    return keras.Model(pixels, keras.layers.Dense(shape.classes, name="classifier")(x))


def _loss(logits: Any, labels: Any) -> Any:
    logits = keras.ops.cast(logits, "float32")
    return keras.ops.mean(keras.ops.sparse_categorical_crossentropy(labels, logits, from_logits=True))


def build(setting: Setting) -> Training:
    shape, feed = resnet50.make_feed(setting, resnet50.SHAPES[setting.size])
    return Training(
        model=resnet(shape),
        batches=feed.batches,
        evaluate=feed.evaluate,
        loss=_loss,
        optimizer=lambda _: keras.optimizers.SGD(momentum=resnet50.MOMENTUM, weight_decay=resnet50.WEIGHT_DECAY),
        learning_rate=partial(resnet50.learning_rate, setting, shape),
    )
