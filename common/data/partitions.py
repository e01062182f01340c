"""Which client gets which samples."""

import numpy as np
from numpy.typing import NDArray

from fedsieve.common.data import Dataset
from fedsieve.common.data.dataset import canonical
from fedsieve.common.errors import InputError

Numbers = NDArray[np.int64]

_DIRICHLET_TRIES = 100


def deal(
    data: Dataset, groups: Numbers, partition: str, clients: int, rng: np.random.Generator
) -> Numbers:
    """The client of each sample. Samples that share a number in `groups` stay together."""
    _, first, inverse = np.unique(groups, return_index=True, return_inverse=True)
    kind, _, detail = partition.partition(":")
    labels = data.require_labels()[first]
    if kind == "iid":
        owner = rng.permutation(len(first)) % clients
    elif kind == "label":  # equal runs of the samples, sorted by label
        rank = np.argsort(np.lexsort((rng.random(len(first)), labels)))
        owner = rank * clients // len(first)
    elif kind == "sole":
        if not (held := labels == canonical(detail)).any():
            raise InputError(f"{data.source} has no class {detail!r} to give to one client")
        owner = np.where(held, 0, rng.permutation(len(first)) % clients)
    elif kind == "column":
        owner = _by_column(data, canonical(detail), clients, rng)[first]
    else:
        owner = _dirichlet(labels, float(detail), clients, rng)
    if len(np.unique(owner)) < clients:
        raise InputError(
            f"the partition {partition} leaves some of the {clients} clients no sample"
        )
    return np.asarray(owner[inverse])


def _by_column(data: Dataset, name: str, clients: int, rng: np.random.Generator) -> Numbers:
    if name not in data.columns:
        raise InputError(f"{data.source} has no feature column {name!r} to partition by")
    column = data.column(name)
    cells = column.spread(list(map(canonical, column.values)))
    values, inverse = np.unique(cells, return_inverse=True)
    return np.asarray((rng.permutation(len(values)) % clients)[inverse])


def _dirichlet(
    labels: NDArray[np.str_], concentration: float, clients: int, rng: np.random.Generator
) -> Numbers:
    """Each class is shared out in random proportions, drawn again if a client gets nothing."""
    owner = np.zeros(len(labels), dtype=np.int64)
    for _ in range(_DIRICHLET_TRIES):
        for label in np.unique(labels):
            rows = labels == label
            owner[rows] = rng.choice(
                clients, rows.sum(), p=rng.dirichlet([concentration] * clients)
            )
        if len(np.unique(owner)) == clients:
            break
    return owner
