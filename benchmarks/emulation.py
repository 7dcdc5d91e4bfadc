"""One rank on an emulated link, and `predict` from one rank, against two real ranks: `python -m benchmarks.emulation`.

The real ranks run on the CPU over `socket@RATE`, in private network namespaces. The real cells, the emulated ones and
the one-device cell that the prediction starts from take turns in one run, so that they share the machine's drift.
"""

import argparse
import tempfile
from pathlib import Path

import pandas as pd

import factorbench
from factorbench import analysis, workloads
from factorbench.analysis.predicting import predictions


def _compare(workload: str, rates: list[str], blocks: int, folder: Path) -> pd.DataFrame:
    levels = [f"{kind}@{rate}" for rate in rates for kind in ("socket", "emulated")]
    design = {
        "workloads": [workload],
        "factors": {"interconnect": levels, "devices": [2, 1]},
        "exclude": [{"devices": 1, "interconnect": levels[1:]}],
        "fixed": {"size": "small"},
        "scaling": "weak",
        "controls": "off",
        "blocks": blocks,
        "timing": {"seconds": 1, "warm_up_limit_seconds": 0},
    }
    # Profiling the slow links would take most of the time, so the buckets come from a short run of their own.
    profiled = {"workloads": [workload], "fixed": {"size": "small"}, "threads": 1, "profile": "on", "blocks": 1}
    trials = factorbench.run(design, folder / workload, platform="cpu").trials
    if not trials.included.all():
        raise SystemExit(f"{workload}: {trials.excluded_because.dropna().iloc[0]}")
    buckets = predictions.on_one_device(
        factorbench.run(profiled | {"timing": {"seconds": 0.5}}, folder / "buckets" / workload, platform="cpu")
    )
    one_device_seconds = trials.step_seconds[trials.devices == 1].mean()
    drift = one_device_seconds / buckets.step_seconds[0]
    slack_seconds = pd.Series([[drift * slack for slack in buckets.bucket_slack_seconds[0]]])
    table = analysis.predict(
        buckets.assign(step_seconds=one_device_seconds, bucket_slack_seconds=slack_seconds), 2, rates
    )
    measured = trials[trials.devices == 2].groupby("interconnect").step_seconds.mean()
    real = measured[[f"socket@{rate}" for rate in table.link]].to_numpy()
    emulated = measured[[f"emulated@{rate}" for rate in table.link]].to_numpy()
    return table.assign(real_seconds=real, emulated=emulated / real - 1, predicted=table.step_seconds / real - 1)


def main() -> None:
    training = [name for name in workloads.NAMES if workloads.spec(name).trains]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=training, default=training)
    parser.add_argument("--rates", nargs="+", default=["250mbit", "700mbit", "2gbit"])
    parser.add_argument("--blocks", type=int, default=2)
    options = parser.parse_args()
    print("| Workload | Rate | One device, ms | Two real ranks, ms | Error of emulation | Error of `predict` |")
    print("|---|---|---|---|---|---|")
    tables = []
    with tempfile.TemporaryDirectory() as folder:
        for workload in options.workloads:
            tables.append(_compare(workload, options.rates, options.blocks, Path(folder)))
            for row in tables[-1].to_dict("records"):
                times = f"{1000 * row['one_device_seconds']:.1f} | {1000 * row['real_seconds']:.1f}"
                errors = f"{row['emulated']:+.1%} | {row['predicted']:+.1%}"
                print(f"| {workload} | {row['link']} | {times} | {errors} |", flush=True)
    table = pd.concat(tables, ignore_index=True)
    for name, target in (("emulated", "10% in each, 5% in the median"), ("predicted", "15% in each")):
        errors = f"median {table[name].abs().median():.1%}, from {table[name].min():+.1%} to {table[name].max():+.1%}"
        print(f"\n{name.capitalize()} against real, over {len(table)} cells: {errors} (target: {target}).")


if __name__ == "__main__":
    main()
