"""Where workloads lie among each other: principal components, clusters, and the few that stand for the rest."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from factorbench.analysis.estimating.cells import Floats
from factorbench.errors import BadInput

_RESAMPLES, _MAX_SUBSETS = 200, 20_000


def workload_space(table: pd.DataFrame, metrics: Sequence[str], k: int = 4) -> dict[str, pd.DataFrame]:
    """Place the workloads by their metrics, cluster them, and choose the `k` that best stand for the rest.

    `table` has a row for each trial, with its `workload`, optionally its `suite`, and the `metrics`. Each metric's
    means are scaled to unit variance. The result has the tables `scores`, `loadings`, `variance`, `suites` (distances
    between their centres), `members` (each workload's cluster and representative, with their stability when trials
    are resampled) and `subset` (the best `k`, and the share of the variance that they cover).
    """
    from sklearn.decomposition import PCA

    table = table.dropna(subset=list(metrics))
    trials = {str(name): rows[list(metrics)].to_numpy(float) for name, rows in table.groupby("workload", sort=False)}
    names = np.array(list(trials))
    means = np.array([values.mean(axis=0) for values in trials.values()]).reshape(len(names), len(metrics))
    varying = np.ptp(means, axis=0) > 0 if len(names) else np.zeros(len(metrics), bool)
    if len(names) < 3 or varying.sum() < 2 or k < 1:
        raise BadInput("a workload space needs three workloads, two metrics that vary, and a k of 1 or more")
    k, z = min(k, len(names) - 1), _standardized(means[:, varying])
    pca = PCA(min(len(names) - 1, z.shape[1]), svd_solver="full").fit(z)
    components = [f"PC{number + 1}" for number in range(pca.n_components_)]
    suites = np.full(len(names), "all")
    if "suite" in table:
        suites = table.groupby("workload", sort=False).suite.first().to_numpy()

    subset, coverage = _best_subset(z, k)
    clusters = _clusters(z, k)
    random = np.random.default_rng(0)
    has_repeats = max(map(len, trials.values())) > 1
    resamples = [
        _standardized(_resampled_means(trials, random)[:, varying]) for _ in range(_RESAMPLES if has_repeats else 0)
    ]
    subsets = Counter(_best_subset(resample, k)[0] for resample in resamples)
    same = [
        ((other[:, None] == other) == (clusters[:, None] == clusters)).all(axis=1)
        for other in (_clusters(resample, k) for resample in resamples)
    ]
    share = 1 / len(resamples) if resamples else math.nan
    centres = {suite: z[suites == suite].mean(axis=0) for suite in dict.fromkeys(suites)}
    distances = [(a, b, float(np.linalg.norm(centres[a] - centres[b]))) for a, b in itertools.combinations(centres, 2)]
    members = {
        "workload": names,
        "cluster": clusters,
        "same_cluster": np.sum(same, axis=0) * share,
        "representative": names[list(subset)][_squared_distances(z)[:, subset].argmin(axis=1)],
        "chosen": [share * sum(n for chosen, n in subsets.items() if index in chosen) for index in range(len(names))],
    }
    best = {
        "workloads": ", ".join(names[list(subset)]),
        "k": k,
        "coverage": coverage,
        "same_subset": subsets[subset] * share,
        "exhaustive": math.comb(len(names), k) <= _MAX_SUBSETS,
    }
    return {
        "scores": pd.DataFrame(pca.transform(z), columns=components).assign(workload=names, suite=suites),
        "loadings": pd.DataFrame(pca.components_.T, columns=components).assign(metric=np.array(metrics)[varying]),
        "variance": pd.DataFrame({"component": components, "share": pca.explained_variance_ratio_}),
        "suites": pd.DataFrame(distances, columns=["suite", "other", "distance"]),
        "members": pd.DataFrame(members),
        "subset": pd.DataFrame([best]),
    }


def _resampled_means(trials: Mapping[str, Floats], random: np.random.Generator) -> Floats:
    """Return each workload's mean metrics over one bootstrap sample of its trials."""
    return np.array([rows[random.integers(len(rows), size=len(rows))].mean(axis=0) for rows in trials.values()])


def _standardized(values: Floats) -> Floats:
    spread = values.std(axis=0, ddof=1)
    return np.asarray((values - values.mean(axis=0)) / np.where(spread > 0, spread, 1))


def _squared_distances(z: Floats) -> Floats:
    return np.asarray(((z[:, None] - z) ** 2).sum(axis=2))


def _clusters(z: Floats, k: int) -> np.ndarray:
    from scipy.cluster import hierarchy

    return np.asarray(hierarchy.fcluster(hierarchy.linkage(z, "ward"), k, "maxclust"))


def _best_subset(z: Floats, k: int) -> tuple[tuple[int, ...], float]:
    """Return the `k` workloads to which the others lie nearest, and the share of the variance that they cover.

    If there are too many subsets to try, the workloads are chosen one by one.
    """
    distances, chosen = _squared_distances(z), list[int]()
    for size in [k] if math.comb(len(z), k) <= _MAX_SUBSETS else [1] * k:
        tried = np.array([(*chosen, *more) for more in itertools.combinations(range(len(z)), size)])
        left = distances[:, tried].min(axis=2).sum(axis=0)
        chosen = tried[left.round(9).argmin()].tolist()
    return tuple(sorted(chosen)), float(1 - left.min() / (z**2).sum())
