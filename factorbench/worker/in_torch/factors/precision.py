"""Sets the arithmetic of matmuls and convolutions: TF32 by switches, 16 bits by autocast, and fp8 by torchao."""

import contextlib
from typing import Any

import torch
from torch import nn

from factorbench.errors import BadInput
from factorbench.worker.in_torch.factors import TorchFactor

SIXTEEN_BITS = {"bf16": torch.bfloat16, "fp16": torch.float16}
_FP8_SIZE_MULTIPLE = 16
"""The GPU's fp8 matmuls take only sizes that are multiples of this."""


class Apply(TorchFactor):
    levels = ("fp32", "tf32", "bf16", "fp16", "fp8")

    def set_switches(self) -> None:
        backends: Any = torch.backends
        # Inductor still reads these older flags, whose getters raise if they disagree with `fp32_precision`.
        backends.cuda.matmul.allow_tf32 = backends.cudnn.allow_tf32 = self.level == "tf32"
        # The defaults differ (matmul strict, cuDNN TF32), and the top-level switch has missed convolutions.
        for backend in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn):
            backend.fp32_precision = "tf32" if self.level == "tf32" else "ieee"

    def change_model(self, model: nn.Module) -> None:
        """Make the linear layers compute in fp8. The weights and their gradients stay in float32."""
        if self.level != "fp8":
            return
        try:
            from torchao.float8 import convert_to_float8_training
        except ModuleNotFoundError as error:
            advice = "which `make setup` or the package's [torch] extra adds"
            raise BadInput(f"fp8 needs torchao, {advice} ({error})") from None
        convert_to_float8_training(model, module_filter_fn=_fits_fp8)

    def around_forward(self, device_type: str) -> contextlib.AbstractContextManager[Any]:
        # Whatever fp8 does not apply to runs in bf16.
        dtype = SIXTEEN_BITS.get("bf16" if self.level == "fp8" else self.level)
        return contextlib.nullcontext() if dtype is None else torch.autocast(device_type, dtype)


def _fits_fp8(layer: nn.Module, name: str) -> bool:
    return isinstance(layer, nn.Linear) and not any(size % _FP8_SIZE_MULTIPLE for size in layer.weight.shape)
