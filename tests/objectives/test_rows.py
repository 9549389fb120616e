"""Each row of the table changes what it names, as measured on its windows."""

import random
from itertools import groupby

import pytest
import torch
import torch.nn.functional as F

from lm_ablate.objectives.parts.memory import LaneMemory
from lm_ablate.objectives.parts.targets import TargetPicker
from lm_ablate.text.window import Window
from tests.objectives.rows import make_row


def posed(row, store, length=128, batch=16, steps=4):
    model, lanes = make_row(row, store, length, batch)
    windows = [lanes.window(step) for step in range(steps)]
    return [(window, model.problem_for(window)) for window in windows]


def targets_of(window, problem):
    return torch.zeros_like(window.special).scatter(1, problem.targets, problem.weights > 0)


def run_shares(targets):
    """The share of the targets that stand in runs of 1, 2, ... 6 or more."""
    shares = torch.zeros(6)
    for row in targets:
        for length in (len(list(run)) for is_target, run in groupby(row) if is_target):
            shares[min(length, 6) - 1] += length
    return shares / shares.sum()


@pytest.mark.parametrize(
    ("row", "count"), [(1, 19), (2, 19), (3, 18), (4, 21), (5, 21), (6, 21), (7, 21), (8, 21)]
)
def test_target_rates(store, row, count):
    for window, problem in posed(row, store):
        targets = targets_of(window, problem)
        assert (targets.sum(1) == count).all()
        assert not (targets & window.special).any()
        assert torch.equal(problem.labels.flatten(), window.tokens[targets])
        if row > 1:
            assert (targets[:, :64].sum(1) == (count + 1) // 2).all()


@pytest.mark.parametrize("row", [1, 2])
def test_masked_rows_corrupt_80_10_10(store, row):
    shown, labels = [], []
    for window, problem in posed(row, store, steps=20):
        targets = targets_of(window, problem)
        assert torch.equal(problem.tokens[~targets], window.tokens[~targets])
        shown.append(problem.tokens[targets])
        labels.append(window.tokens[targets])
    shown, labels = torch.cat(shown), torch.cat(labels)
    masked, kept = shown == store.tokenizer.specials.mask, shown == labels
    assert masked.float().mean() == pytest.approx(0.8, abs=0.02)
    assert kept.float().mean() == pytest.approx(0.1, abs=0.015)
    assert len(shown[~masked & ~kept].unique()) > store.tokenizer.vocab_size / 2


def naive_spans(word_starts, budget, k, rng):
    """XLNet's sampler, one step at a time."""
    marked, cursor = [False] * len(word_starts), 0
    while sum(marked) < budget:
        length = rng.choices(range(1, 6), [1 / n for n in range(1, 6)])[0]
        length = min(length, budget - sum(marked))
        before = rng.randrange(length * k)
        start = cursor + before
        while start < len(marked) and not word_starts[start]:
            start += 1
        if start + length >= len(marked):
            break
        marked[start : start + length] = [True] * length
        cursor = start + length + length * k - before
    while sum(marked) < budget:
        marked[rng.randrange(len(marked))] = True
    return marked


@pytest.mark.parametrize("is_reversed", [False, True])
def test_spans_match_a_naive_sampler(is_reversed):
    rng, word_starts = random.Random(0), torch.arange(66) % 3 == 0
    expected = [naive_spans(word_starts.tolist(), 11, 6, rng) for _ in range(3000)]
    window = Window.of(torch.zeros(3000, 66).long())
    window.word_starts = (word_starts.flip(0) if is_reversed else word_starts).expand(3000, -1)
    window.reversed[:] = is_reversed
    targets = TargetPicker(6, spans=True)(window)
    targets = targets.flip(1) if is_reversed else targets
    assert run_shares(targets.tolist()) == pytest.approx(run_shares(expected), abs=0.02)
    by_position = torch.tensor(expected).float().mean(0)
    assert targets.float().mean(0) == pytest.approx(by_position, abs=0.04)


def test_row_6_has_no_spans(store):
    def share_in_long_runs(row):
        targets = torch.cat([targets_of(*each) for each in posed(row, store)])
        return run_shares(targets.tolist())[2:].sum()

    assert share_in_long_runs(4) > 0.4
    assert share_in_long_runs(6) < 0.1


@pytest.mark.parametrize("row", range(1, 9))
def test_which_rows_reverse_half_of_their_lanes(store, row):
    _, problem = posed(row, store, batch=4, steps=1)[0]
    if row in (1, 7):
        assert problem.reversed is None
    else:
        assert problem.reversed.tolist() == [False, False, True, True]


@pytest.mark.parametrize("row", range(1, 9))
def test_which_rows_remember_the_step_before(store, row):
    model, lanes = make_row(row, store)
    memory, second = LaneMemory(), model.problem_for(lanes.window(1))
    model(model.problem_for(lanes.window(0)), memory)
    assert torch.equal(model(second, memory).read, model(second).read) == (row in (1, 5))


def test_memory_is_cleared_when_a_pass_ends(store):
    model, lanes = make_row(4, store)
    memory, fresh = LaneMemory(), model.problem_for(lanes.window(lanes.steps_per_pass))
    model(model.problem_for(lanes.window(lanes.steps_per_pass - 1)), memory)
    assert torch.equal(model(fresh, memory).read, model(fresh).read)


def test_a_skipped_step_is_refused(store):
    model, lanes = make_row(4, store)
    memory = LaneMemory()
    model(model.problem_for(lanes.window(0)), memory)
    with pytest.raises(ValueError, match="no memory for 4 lanes from lane 0 at step 2"):
        model(model.problem_for(lanes.window(2)), memory)


@pytest.mark.parametrize("row", range(1, 9))
def test_which_rows_add_the_next_sentence_loss(store, row):
    model, lanes = make_row(row, store, batch=8)
    window = lanes.window(0)
    problem = model.problem_for(window)
    terms, count = model.summed_losses(problem)
    assert ("next_sentence" in terms) == (row in (1, 8))
    if row in (1, 8):
        problem.read, problem.query, problem.pooled = None, False, None
        at_cls = model(problem).read[window.tokens == store.tokenizer.specials.cls]
        expected = F.cross_entropy(model.next_sentence(at_cls), (~window.is_next).long())
        torch.testing.assert_close(terms["next_sentence"] / count, expected)
        (gradient,) = torch.autograd.grad(terms["next_sentence"], model.backbone.embedding.weight)
        assert gradient.any()
