"""The Transformer in Keras, weight for weight the twin of the torch model."""

from functools import partial
from typing import Any

import keras
import tensorflow as tf
from keras import ops

from factorbench.workloads import transformer
from factorbench.workloads.contract import Setting, Training
from factorbench.workloads.datasets import parallel_text
from factorbench.workloads.datasets.subwords import PAD
from factorbench.workloads.transformer import DROPOUT, Shape


class FusedLayerNorm(keras.layers.LayerNormalization):  # type: ignore[misc]
    """Layer norm through the fused batch norm, to which each token is a channel, as Keras 2 computed it.

    Keras 3's layer converts to float32, and normalizes with elementwise operations that each write a whole tensor.
    """

    def call(self, inputs: Any) -> Any:
        channels = tf.reshape(inputs, (1, -1, inputs.shape[-1], 1))
        tokens = ops.shape(channels)[1:2]
        normed, _, _ = tf.compat.v1.nn.fused_batch_norm(
            channels, tf.ones(tokens), tf.zeros(tokens), epsilon=self.epsilon, data_format="NCHW"
        )
        gamma, beta = (ops.cast(weight, inputs.dtype) for weight in (self.gamma, self.beta))
        return tf.nn.bias_add(tf.reshape(normed, ops.shape(inputs)) * gamma, beta)


def _norm() -> Any:
    return FusedLayerNorm(epsilon=1e-5)


class KerasAttention(keras.layers.Layer):  # type: ignore[misc]
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.heads, self.width, self.norm = shape.heads, shape.width, _norm()
        self.query = keras.layers.Dense(shape.width, use_bias=False)
        self.key_value = keras.layers.Dense(2 * shape.width, use_bias=False)
        self.merge = keras.layers.Dense(shape.width, use_bias=False)
        self.softmax, self.dropout = keras.layers.Softmax(), keras.layers.Dropout(DROPOUT)

    def call(self, x: Any, memory: Any, allowed: Any, training: bool = False) -> Any:
        normed, depth = self.norm(x), self.width // self.heads
        parts = (self.query(normed), *ops.split(self.key_value(normed if memory is None else memory), 2, axis=-1))
        query, key, value = (
            ops.transpose(ops.reshape(part, (*ops.shape(part)[:2], self.heads, depth)), (0, 2, 1, 3)) for part in parts
        )
        scores = ops.matmul(query, ops.swapaxes(key, 2, 3)) * depth**-0.5
        weights = self.softmax(scores if allowed is None else ops.where(allowed, scores, ops.full_like(scores, -3e4)))
        mixed = ops.transpose(ops.matmul(self.dropout(weights, training=training), value), (0, 2, 1, 3))
        return x + self.dropout(self.merge(ops.reshape(mixed, ops.shape(x))), training=training)


class KerasLayer(keras.layers.Layer):  # type: ignore[misc]
    def __init__(self, shape: Shape, decoder: bool) -> None:
        super().__init__()
        self.attention = KerasAttention(shape)
        self.cross_attention = KerasAttention(shape) if decoder else None
        self.norm, self.dropout = _norm(), keras.layers.Dropout(DROPOUT)
        self.widen, self.narrow = keras.layers.Dense(shape.feed_forward, "relu"), keras.layers.Dense(shape.width)

    def call(self, x: Any, memory: Any, allowed: Any, training: bool = False) -> Any:
        if self.cross_attention is None:
            x = self.attention(x, None, allowed, training=training)
        else:
            places = ops.arange(ops.shape(x)[1])
            x = self.attention(x, None, places[:, None] >= places, training=training)
            x = self.cross_attention(x, memory, allowed, training=training)
        hidden = self.dropout(self.widen(self.norm(x)), training=training)
        return x + self.dropout(self.narrow(hidden), training=training)


class KerasTransformer(keras.Model):  # type: ignore[misc]
    def __init__(self, shape: Shape, padded: bool) -> None:
        super().__init__()
        self.padded, self.width, self.positions = padded, shape.width, transformer.positions(shape.width)
        spread = keras.initializers.RandomNormal(stddev=shape.width**-0.5)
        self.embedding = self.add_weight(shape=(shape.vocabulary, shape.width), initializer=spread)
        self.encoder, self.encoder_norm = [KerasLayer(shape, decoder=False) for _ in range(shape.layers)], _norm()
        self.decoder, self.decoder_norm = [KerasLayer(shape, decoder=True) for _ in range(shape.layers)], _norm()
        self.dropout = keras.layers.Dropout(DROPOUT)

    def _embed(self, tokens: Any, training: bool) -> Any:
        places = ops.convert_to_tensor(self.positions, self.compute_dtype)[: ops.shape(tokens)[1]]
        words = ops.cast(ops.take(self.embedding, tokens, axis=0), self.compute_dtype)
        return self.dropout(words * self.width**0.5 + places, training=training)

    def call(self, inputs: Any, training: bool = False) -> Any:
        source, target = inputs
        allowed = ops.not_equal(source, PAD)[:, None, None] if self.padded else None
        memory, x = self._embed(source, training), self._embed(target, training)
        for layer in self.encoder:
            memory = layer(memory, None, allowed, training=training)
        memory = self.encoder_norm(memory)
        for layer in self.decoder:
            x = layer(x, memory, allowed, training=training)
        return ops.matmul(self.decoder_norm(x), ops.transpose(self.embedding))


def _loss(logits: Any, labels: Any) -> Any:
    # The fused operation gives the gradient with the loss, and so writes half as many tensors of the logits' size.
    vocabulary, smoothing = logits.shape[-1], transformer.LABEL_SMOOTHING
    labels, spread = tf.reshape(labels, [-1]), smoothing / vocabulary
    losses = tf.nn.softmax_cross_entropy_with_logits(
        tf.one_hot(labels, vocabulary, 1 - smoothing + spread, spread),
        ops.cast(tf.reshape(logits, (-1, vocabulary)), "float32"),
    )
    counted = ops.cast(ops.not_equal(labels, PAD), "float32")
    return ops.sum(losses * counted) / ops.sum(counted)


def build(setting: Setting) -> Training:
    shape = transformer.SHAPES[setting.size]
    tokens, feed = parallel_text.make_feed(setting, shape.vocabulary, shape.sentence_tokens, shape.longest_tokens)
    model = KerasTransformer(shape, padded=setting.data is not None)
    model([ops.ones((1, 2), "int64")] * 2)  # Keras makes the weights in the first call.
    first, second = transformer.BETAS
    return Training(
        model=model,
        batches=feed.batches,
        evaluate=feed.evaluate,
        loss=_loss,
        optimizer=lambda _: keras.optimizers.Adam(beta_1=first, beta_2=second, epsilon=transformer.EPSILON),
        learning_rate=partial(transformer.learning_rate, shape),
        units_per_example=tokens,
    )
