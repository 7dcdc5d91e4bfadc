"""Replays a whole step of training as one CUDA graph, so that the host launches once in a step."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from factorbench.protocol import CannotCapture, Job
from factorbench.worker.torch_backend.peers import Peers
from factorbench.worker.torch_backend.trainer import Trainer
from factorbench.workloads.contract import Training

_EAGER_STEPS, _EAGER_STEPS_UNDER_DDP = 3, 11
"""The numbers of eager steps that torch's notes on CUDA graphs ask for before a capture."""


class GraphTrainer(Trainer):
    """The graph holds forward, backward, the all-reduces and the optimizer. Only the batch's copy stays outside it."""

    def __init__(self, training: Training, job: Job, peers: Peers) -> None:
        # The default stream cannot be captured, and DDP must be built on the stream that its backward pass uses.
        self._stream = torch.cuda.Stream()
        self._stream.wait_stream(torch.cuda.current_stream())
        torch.cuda.set_stream(self._stream)
        super().__init__(training, job, peers)
        self._graph = torch.cuda.CUDAGraph()
        self._batch: list[Tensor] = []
        self._graph_losses: list[Tensor] = []
        self._graph_scales: list[Tensor] = []
        self._learning_rate = torch.zeros((), device=self.device)
        for group in self._optimizer.param_groups:
            if "capturable" in group:
                group["capturable"] = True

    def close(self) -> None:
        # NCCL waits to destroy a communicator until every graph that captured it is gone.
        self.synchronize()
        self._graph.reset()
        super().close()

    def _train_first(self) -> None:
        self._batch = self._next_batch()
        self._run_eager_steps()
        if self._training.learning_rate is not None:
            # A number would be frozen into the graph, while a tensor is read at each replay.
            for group in self._optimizer.param_groups:
                group["lr"] = self._learning_rate
        self._losses, self._scales = [], []
        with self._capturing():
            self._update(self._batch)
        self._graph_losses, self._graph_scales = self._losses, self._scales
        self._losses, self._scales = [], []
        self._replay()

    def _run_eager_steps(self) -> None:
        """Take eager steps at a learning rate of zero, so that cuDNN tunes and the optimizer and NCCL allocate."""
        groups = self._optimizer.param_groups
        rates = [group["lr"] for group in groups]
        for group in groups:
            group["lr"] = 0.0
        for step in range(_EAGER_STEPS if self.peers.is_alone else _EAGER_STEPS_UNDER_DDP):
            self._update(self._batch, watch=None if step else self._recorder)
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate

    @contextlib.contextmanager
    def _capturing(self) -> Iterator[None]:
        self._optimizer.zero_grad()
        try:
            # Other threads may call CUDA meanwhile: the one that pins batches, and NCCL's watchdog.
            with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
                yield
        except RuntimeError as error:
            # Ending a broken capture raises too, and hides the operation that broke it.
            cause: Any = error
            while cause.__context__ is not None:
                cause = cause.__context__
            if isinstance(cause, torch.OutOfMemoryError):
                raise cause from None
            first_line = str(cause).strip().partition("\n")[0]
            raise CannotCapture(
                "its step cannot be captured as a CUDA graph; it must not wait for the GPU (as .item() or an unfused "
                f"optimizer in fp16 does) or copy from the host: {first_line}"
            ) from error

    def _train(self) -> None:
        for fixed, fresh in zip(self._batch, next(self._batches), strict=True):
            if fresh.shape != fixed.shape:
                raise CannotCapture(
                    f"a CUDA graph needs batches of one shape, and {tuple(fresh.shape)} followed {tuple(fixed.shape)}"
                )
            fixed.copy_(fresh, non_blocking=True)
        self._replay()

    def _replay(self) -> None:
        if self._training.learning_rate is not None:
            self._learning_rate.fill_(self._training.learning_rate(self._steps))
        self._graph.replay()
        # The next replay overwrites the graph's own tensors.
        self._losses += [loss.clone() for loss in self._graph_losses]
        self._scales += [scale.clone() for scale in self._graph_scales]
