from collections import Counter

import numpy as np
import pytest

from lm_ablate.text.cooccurrence import BREAK, CellSampler, count_cooccurrences


def by_loop(tokens, window):
    cells = Counter()
    for at, token in enumerate(tokens):
        for distance in range(1, min(window, at) + 1):
            if BREAK in (token, other := tokens[at - distance]):
                break
            cells[token, other] += 1 / distance
            cells[other, token] += 1 / distance
    return cells


@pytest.mark.parametrize("seed", range(12))
def test_any_cutting_of_the_text_and_of_the_memory_gives_the_loops_counts(seed):
    rng = np.random.default_rng(seed)
    size, window = int(rng.choice([3, 40, 400])), int(rng.integers(1, 16))
    tokens = rng.integers(size, size=int(rng.integers(2, 1500)))
    tokens[2:][rng.random(len(tokens) - 2) < 0.02] = BREAK
    pieces = np.split(tokens, np.sort(rng.integers(len(tokens), size=5)))
    at_once = int(rng.choice([200, 5000, 10**6]))
    found = np.concatenate(list(count_cooccurrences(pieces, size, window, at_once).blocks))
    expected = {i * size + j: x for (i, j), x in by_loop(tokens.tolist(), window).items() if i <= j}
    assert found["cell"].tolist() == sorted(expected)
    assert found["count"] == pytest.approx([expected[cell] for cell in sorted(expected)], rel=1e-5)


def test_no_block_outgrows_the_limit_however_many_cells_there_are():
    tokens = np.random.default_rng(0).integers(3000, size=100_000)
    sizes = [len(block) for block in count_cooccurrences([tokens], 3000, 5, 1 << 14).blocks]
    assert sum(sizes) > 20 << 14 and max(sizes) < 2 << 14


def test_cells_are_drawn_by_their_weights():
    tokens = np.random.default_rng(0).choice(4, 300, p=[0.7, 0.2, 0.07, 0.03])
    cells = by_loop(tokens.tolist(), 2)
    sampler = CellSampler(count_cooccurrences([tokens], 4, 2), cap=50, power=0.75)
    rows, columns, counts = sampler.cells_at(np.arange(20_000) / 20_000)
    drawn = list(zip(rows.tolist(), columns.tolist(), strict=True))
    weights = {cell: min(1, (count / 50) ** 0.75) for cell, count in cells.items()}
    expected = {cell: 20_000 * weight / sum(weights.values()) for cell, weight in weights.items()}
    assert Counter(drawn) == pytest.approx(expected, abs=2)
    assert counts == pytest.approx([cells[cell] for cell in drawn], rel=1e-5)
