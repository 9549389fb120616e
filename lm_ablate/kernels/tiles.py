"""Cutting attention into tiles that fit the cache, and that leave out keys which no row sees.

Shapes: B rows, H heads, Q queries, K keys, R distances; N is a tile's rows or heads.
"""

from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
from torch import Tensor

from lm_ablate.kernels.choice import cache_floats
from lm_ablate.kernels.native import Lines, TileShape

_MOST_QUERIES = 128  # In a band. Halved for short windows, which would else skip nothing.


class Placing(NamedTuple):
    """Where queries and keys stand, for relative scores."""

    # (B, 1, Q, 1): the table's row for key 0. It rises by one with each key, so the table runs
    # from the largest distance down.
    first: Tensor
    own_segment: Tensor | None  # (B, 1, Q, 1), int32
    key_segments: Tensor | None  # (B, 1, 1, K), int32
    keys: Tensor | None = None  # (B, 1, 1, K) in place of 0, 1, 2, ..., which the kernel needs.


class Tile:
    """Some queries, in one head of several rows or in several heads of one row.

    Either way it is a strided batch of matrices in tensors of any layout, so nothing is copied.
    """

    def __init__(self, rows: range, heads: range, queries: range, keys: int) -> None:
        self._corner, self._queries = (rows.start, heads.start), queries
        count, self._along = max((len(rows), 0), (len(heads), 1))
        self.shape = TileShape(count, len(queries), keys)

    def of(self, tensor: Tensor, start: int = 0, size: int = 1) -> Tensor:
        """Its (N, size, ...) part of a (B or 1, H or 1, ..., ...) tensor."""
        offset, steps = self._locate(tensor, start)
        shape = (self.shape.count, size, tensor.shape[3])
        return tensor.as_strided(shape, (*steps, 1), int(tensor.storage_offset()) + offset)

    def queries(self, tensor: Tensor) -> Tensor:
        return self.of(tensor, self._queries.start, len(self._queries))

    def keys(self, tensor: Tensor) -> Tensor:
        return self.of(tensor, 0, self.shape.keys)

    def table(self, tensor: Tensor) -> Tensor:
        return self.of(tensor, self.shape.least_distance, self.shape.distances)

    def lines(self, tensor: Tensor | None) -> Lines:
        """`queries`, for the C code. The tensor must outlive it."""
        if tensor is None:
            return Lines()
        offset, steps = self._locate(tensor, self._queries.start)
        return Lines(tensor.data_ptr() + offset * tensor.element_size(), *steps)

    def _locate(self, tensor: Tensor, start: int) -> tuple[int, tuple[int, int]]:
        shape, (by_row, by_head, by_line, by_column) = tensor.shape, tensor.stride()
        assert by_column == 1 or shape[3] == 1
        steps = by_row * (shape[0] > 1), by_head * (shape[1] > 1)
        by_line *= shape[2] > 1
        offset = self._corner[0] * steps[0] + self._corner[1] * steps[1] + start * by_line
        return offset, (steps[self._along], by_line)


class Tiling:
    """One for each set of rows, shared by the layers. The tiles with the most keys come first."""

    def __init__(
        self,
        query: Tensor,
        keys: int,
        content: int,
        allowed: Tensor | None,
        placing: Placing | None,
    ) -> None:
        """`allowed` is (B or 1, 1, Q, K), and `content` queries lead as the window in order."""
        batch, heads, count, _ = query.shape
        self._held = allowed, placing  # The tiles point into them.
        is_short = allowed is not None and content <= _MOST_QUERIES
        step = _MOST_QUERIES // 2 if is_short else _MOST_QUERIES
        edges = [*range(0, content, step), *range(content, count, _MOST_QUERIES), count]
        bands = [(range(*ends), _keys_seen(allowed, *ends) or keys) for ends in pairwise(edges)]
        self.tiles: list[Tile] = []
        self.widest = 0  # So many write each key's gradient once, and the others add to it.
        units = 0
        for queries, seen in sorted(bands, key=lambda band: -band[1]):
            most = max(cache_floats() // (2 * len(queries) * seen), 1)
            by_rows = batch >= heads
            groups = _groups(heads, 1 if by_rows else most), _groups(batch, most if by_rows else 1)
            for some_heads, rows in product(*groups):
                self.tiles.append(tile := Tile(rows, some_heads, queries, seen))
                tile.shape.allowed, tile.shape.first_unit = tile.lines(allowed), units
                units += tile.shape.count * len(queries) * seen
                if placing:
                    _place(tile, placing)
            self.widest = self.widest or len(self.tiles)


def _place(tile: Tile, placing: Placing) -> None:
    shape = tile.shape
    least, most = (int(each) for each in tile.queries(placing.first).aminmax())
    shape.least_distance, shape.distances = least, most - least + shape.keys
    shape.first, shape.own_segment, shape.key_segments = map(tile.lines, placing[:3])


def _keys_seen(allowed: Tensor | None, start: int, stop: int) -> int | None:
    if allowed is None:
        return None
    return int(np.flatnonzero(allowed.numpy()[:, 0, start:stop].any((0, 1)))[-1]) + 1


def _groups(count: int, most: int) -> list[range]:
    groups = -(-count // most)
    return [range(count * n // groups, count * (n + 1) // groups) for n in range(groups)]
