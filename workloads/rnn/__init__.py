"""One recurrent layer, forward and backward, at DeepBench's 53 training sizes."""

from typing import NamedTuple

from factorbench.workloads.contract import no_16_bit_lstm_on_cpu
from factorbench.workloads.deepbench import NUMBER, Problems

GATES = {"vanilla": 1, "gru": 3, "lstm": 4}


class Layer(NamedTuple):
    kind: str
    hidden: int
    batch: int
    steps: int


_BATCHES = (16, 32, 64, 128)
_FULL = [
    *(Layer("vanilla", hidden, batch, 50) for hidden in (1760, 2048, 2560) for batch in _BATCHES),
    *(Layer("lstm", hidden, batch, 25) for hidden in (512, 1024, 2048, 4096) for batch in _BATCHES),
    *(Layer("lstm", 1536, batch, 50) for batch in (8, 16, 32)),
    *(Layer("lstm", 256, batch, 150) for batch in (16, 32, 64)),
    *(Layer("gru", hidden, 32, steps) for hidden in (2816, 2048, 1536, 2560) for steps in (1500, 750, 375, 187)),
    *(Layer("gru", 512, 32, 1), Layer("gru", 1024, 32, 1500), Layer("gru", 1024, 64, 1500)),
]
PROBLEMS = Problems(
    {"full": _FULL, "small": [Layer("lstm", 512, 16, 25)], "tiny": [Layer("gru", 512, 32, 1)]},
    pattern=rf"(vanilla|lstm|gru)-{NUMBER}x{NUMBER}x{NUMBER}",
    example="lstm-HIDDENxBATCHxSTEPS",
    make=Layer,
    # Two products for each gate, and twice as many again in the backward pass.
    flops=lambda each: 3 * 2 * 2 * GATES[each.kind] * each.hidden**2 * each.batch * each.steps,
)
SPEC = PROBLEMS.spec("Recurrent layer", no_16_bit_lstm_on_cpu)
