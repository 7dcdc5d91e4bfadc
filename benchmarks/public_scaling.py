"""`predict` against public multi-GPU throughputs: `python -m benchmarks.public_scaling SCALING.csv`.

The table has a row for each model and machine, with its throughput on one GPU and on several. Nothing is fitted to
it. The logs behind it list no buckets, so buckets of 25 MB are spread evenly over the last two thirds of the step.
"""

import argparse
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from factorbench.links.choosing import NAMED
from factorbench.links.curve import OneDeviceStep

_PARAMETERS = {"ResNet-50": 25.6e6, "SSD300": 22.9e6, "BERT-base": 109e6, "BERT-large": 335e6}
_PARAMETERS |= {"GNMT": 159.6e6, "Transformer": 210.8e6}
_GNMT_TOKENS_PER_SENTENCE = 46.2
"""GNMT's batch is in sentences and its throughput in tokens. One single-GPU log has 41,771 tokens/s at 0.177 s a step
for 160 sentences (lambdal/deeplearning-benchmark, pytorch/results/2080Ti/PyTorch_gnmt_FP16)."""
_ON_PCIE_3 = ("2080", "V100", "TITAN", "Quadro")
_BUCKET_BYTES = 25 << 20
_BACKWARD_SHARE = 2 / 3


def _link_name(row: Mapping[Any, Any]) -> str:
    """Choose a named link by the kind of link that the row states, and by the GPU's generation of PCIe."""
    through_host = "host-slow" if any(name in row["gpu"] for name in _ON_PCIE_3) else "host"
    if row["link"] == "nvlink-bridge":
        # A bridge joins a pair, so a ring of more GPUs goes at the pace of PCIe. GeForce cards have no P2P there.
        return "bridge" if row["gpus"] == 2 else "pcie" if "Quadro" in row["gpu"] else through_host
    return {"nvswitch": "nvswitch", "nvlink": "nvlink", "pcie-p2p": "pcie", "host": through_host}[row["link"]]


def _predicted(row: Mapping[Any, Any]) -> dict[str, Any]:
    model = row["model"].split()[0]
    units = row["per_gpu_batch"] * (_GNMT_TOKENS_PER_SENTENCE if model == "GNMT" else 1)
    one_device_seconds = units / row["throughput_1gpu"]
    # A row that does not state its gradients' type is taken to sum them in the type that it trains in.
    dtype = row["precision"] if pd.isna(row["gradient_dtype"]) else row["gradient_dtype"]
    gradient_bytes = _PARAMETERS[model] * (2 if dtype.startswith("fp16") else 4)
    count = math.ceil(gradient_bytes / _BUCKET_BYTES)
    slacks = [_BACKWARD_SHARE * one_device_seconds * later / count for later in reversed(range(count))]
    step = OneDeviceStep(one_device_seconds, [gradient_bytes / count] * count, slacks)
    return {
        "link": _link_name(row),
        "measured_seconds": units * row["gpus"] / row["throughput_ngpu"],
        "one_device_seconds": one_device_seconds,
        **step.on(NAMED[_link_name(row)], row["gpus"])._asdict(),
    }


def compare(rows: pd.DataFrame) -> pd.DataFrame:
    """Predict each row whose link and one-GPU throughput are known."""
    known = rows.dropna(subset=["link", "throughput_1gpu"])
    table = pd.DataFrame(map(_predicted, known.to_dict("records")))
    return table.assign(efficiency=table.one_device_seconds / table.measured_seconds)


def _line(name: str, rows: pd.DataFrame) -> str:
    measured = rows.measured_seconds
    error, of_perfect = rows.step_seconds / measured - 1, rows.one_device_seconds / measured - 1
    shares = [
        error.abs().median(),
        error.abs().quantile(0.9),
        of_perfect.abs().median(),
        measured.between(rows.low_seconds, rows.high_seconds).mean(),
        (measured > rows.high_seconds).mean(),
        (measured < rows.low_seconds).mean(),
    ]
    return f"| {name} | {len(rows)} | {error.median():+.1%} | " + " | ".join(f"{share:.1%}" for share in shares) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    table = compare(pd.read_csv(parser.parse_args().table))
    print(
        "| Rows | n | Median error | Median absolute error | Its 90th percentile | Perfect scaling's median | "
        "Within the bounds | Slower than both | Faster than both |"
    )
    print("|---" * 9 + "|")
    print(_line("All", table))
    print(_line("Efficiency under 80%", table[table.efficiency < 0.8]))
    for link, rows in table.groupby("link"):
        print(_line(f"`{link}`", rows))


if __name__ == "__main__":
    main()
