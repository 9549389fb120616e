"""The numbers of attention's weights, by which dropout hashes them.

Any numbering would serve. Stored runs were made with this one, and so it is part of their results.
"""

from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_BAND, _WEIGHTS_IN_A_GROUP = 128, 1 << 17


def first_numbers(shape: torch.Size, keys: int, content: int, allowed: Tensor | None) -> Tensor:
    """(B, H, Q, 1): that of each query's weight for key 0. `content` queries lead as the window.

    Queries are numbered in bands, those that see the most keys first.
    """
    batch, heads, count, _ = shape
    step = _BAND // 2 if allowed is not None and content <= _BAND else _BAND
    edges = [*range(0, content, step), *range(content, count, _BAND), count]
    bands = [(*ends, _keys_seen(allowed, *ends) or keys) for ends in pairwise(edges)]
    numbers, used = np.empty((batch, heads, count), np.int64), 0
    for start, stop, seen in sorted(bands, key=lambda band: -band[2]):
        size = (stop - start) * seen
        most = (
            1 if batch >= heads else max(_WEIGHTS_IN_A_GROUP * torch.get_num_threads() // size, 1)
        )
        order = _order_of_matrices(batch, heads, most)
        numbers[..., start:stop] = used + size * order[..., None] + np.arange(0, size, seen)
        used += batch * heads * size
    return torch.from_numpy(numbers[..., None])


def _order_of_matrices(batch: int, heads: int, most: int) -> NDArray[np.int64]:
    """(B, H): by groups of at most so many heads, and within a group by rows."""
    groups = -(-heads // most)
    edges = pairwise(heads * n // groups for n in range(groups + 1))
    return np.hstack([np.arange(a * batch, b * batch).reshape(batch, -1) for a, b in edges])


def _keys_seen(allowed: Tensor | None, start: int, stop: int) -> int | None:
    if allowed is None:
        return None
    return int(np.flatnonzero(allowed.numpy()[:, 0, start:stop].any((0, 1)))[-1]) + 1
