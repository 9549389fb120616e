"""Who sees whom, and at what distance, on both backbones."""

from dataclasses import replace
from itertools import product

import pytest
import torch

from lm_ablate import InputError
from lm_ablate.backbones.attention import Rows, relative_scores
from lm_ablate.backbones.base import Problem
from tests.support import make_backbone

VOCAB = 40
TOKENS = torch.tensor([[3, 9, 4, 17, 25, 8, 11, 30], [7, 21, 5, 5, 13, 2, 38, 19]])
RANKS = torch.tensor([[0, 2, 0, 1, 0, 4, 3, 0], [1, 0, 0, 3, 2, 0, 0, 4]])
SEGMENTS = torch.tensor([[0, 0, 0, 1, 1, 1, 1, 2], [0, 0, 0, 0, 0, 1, 1, 2]])
READ = torch.tensor([[5, 1, 3], [0, 4, 7]])
PATTERNS = {
    "full": {},
    "causal": {"causal": True},
    "ranked": {"ranks": RANKS},
    "query": {"ranks": RANKS, "query": True},
}


@pytest.fixture(params=["bert", "gpt2", "xl"])
def backbone(request):
    if request.param == "xl":
        return make_backbone("xl", VOCAB, layers=3)
    return make_backbone("vanilla", VOCAB, layers=3, variant=request.param)


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


def influence(backbone, problem):
    """(reads, length): whether the first row's state moves when a token changes."""
    states = backbone(problem).read[0]
    columns = []
    for position in range(problem.tokens.shape[1]):
        tokens = problem.tokens.clone()
        tokens[0, position] += 1
        columns.append((backbone(replace(problem, tokens=tokens)).read[0] != states).any(-1))
    return torch.stack(columns, 1)


@pytest.mark.parametrize("query", [False, True])
def test_states_depend_on_exactly_what_their_ranks_allow(backbone, query):
    ranks = RANKS[0]
    expected = ranks[None] < ranks[:, None] if query else ranks[None] <= ranks[:, None]
    assert torch.equal(influence(backbone, Problem(TOKENS, RANKS, query=query)), expected)


@pytest.mark.parametrize("query", [False, True])
def test_causal_stands_for_rising_ranks(backbone, query):
    ranked = Problem(TOKENS, torch.arange(8).expand(2, -1), query=query)
    close(backbone(Problem(TOKENS, causal=True, query=query)).read, backbone(ranked).read)


@pytest.mark.parametrize("query", [False, True])
def test_reversal_mirrors_the_output(backbone, query):
    forward = backbone(Problem(TOKENS, RANKS, segments=SEGMENTS, query=query)).read
    mirrored = Problem(TOKENS.flip(1), RANKS.flip(1), segments=SEGMENTS.flip(1), query=query)
    states = backbone(replace(mirrored, reversed=torch.tensor([True, False]))).read.flip(1)
    close(states[0], forward[0])
    assert (states[1] - forward[1]).abs().max() > 1e-2


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize(("left", "right"), [(3, 0), (0, 3), (2, 1)])
def test_padding_changes_nothing(backbone, left, right, is_reversed, causal):
    def pad(values, value):
        return torch.nn.functional.pad(values, (left, right), value=value)

    bare = Problem(
        TOKENS, causal=causal, segments=SEGMENTS, reversed=torch.tensor([is_reversed] * 2)
    )
    padded = replace(
        bare, tokens=pad(TOKENS, 6), segments=pad(SEGMENTS, 1), padding=pad(TOKENS < 0, True)
    )
    states = backbone(padded).read
    close(states[:, left : left + 8], backbone(bare).read)
    assert states.isfinite().all()


def test_attention_stays_inside_a_document(backbone):
    documents = torch.tensor([4, 4, 4, 9, 9, 9, 9, 9]).expand(2, -1)
    same = documents[0, None] == documents[0, :, None]
    assert torch.equal(influence(backbone, Problem(TOKENS, documents=documents)), same)
    causal = Problem(TOKENS, causal=True, documents=documents)
    assert torch.equal(influence(backbone, causal), same.tril())


@pytest.mark.parametrize("query", [False, True])
def test_a_mask_can_state_what_ranks_state(backbone, query):
    ranks = torch.tensor([[3, 0, 7, 1, 6, 2, 5, 4], [7, 6, 5, 4, 0, 1, 2, 3]])
    mask = ranks[:, None] <= ranks[..., None]
    close(
        backbone(Problem(TOKENS, mask=mask, query=query)).read,
        backbone(Problem(TOKENS, ranks, query=query)).read,
    )


def test_a_mask_narrows_what_ranks_allow(backbone):
    parity = torch.arange(8) % 2
    mask = parity[None] == parity[:, None]
    problem = Problem(TOKENS, causal=True, mask=mask.expand(2, -1, -1))
    assert torch.equal(influence(backbone, problem), mask.tril())


@pytest.mark.parametrize("pattern", PATTERNS)
def test_reading_some_rows_equals_computing_all(backbone, pattern):
    whole = Problem(TOKENS, segments=SEGMENTS, **PATTERNS[pattern])
    rows, pooled = torch.arange(2), torch.tensor([7, 2])
    everything = backbone(replace(whole, pooled=pooled))
    some = backbone(replace(whole, read=READ, pooled=pooled))
    content = backbone(replace(whole, query=False)).read
    close(some.read, everything.read[rows[:, None], READ])
    close(some.pooled, content[rows, pooled])
    close(everything.pooled, content[rows, pooled])


@pytest.mark.parametrize("read", [None, READ % 4])
def test_causal_memory_equals_one_long_window(read):
    backbone = make_backbone("xl", VOCAB, layers=3, mem_len=4)
    memory = backbone(Problem(TOKENS[:, :4], causal=True, reuse=4, read=read)).memory
    second = backbone(Problem(TOKENS[:, 4:], causal=True, reuse=4), memory).read
    close(second, backbone(Problem(TOKENS, causal=True)).read[:, 4:])
    assert not any(layer.requires_grad for layer in memory)


def test_a_query_that_sees_nothing_gets_no_token(backbone):
    problem = Problem(TOKENS[:1, :2], torch.tensor([[1, 2]]), query=True)
    mixed = []
    for layer in backbone.layers:
        layer.output.register_forward_pre_hook(lambda _, inputs: mixed.append(inputs[0]))
    backbone(problem).read.sin().sum().backward()
    for each in mixed:  # The two queries are a layer's last rows.
        assert not each[0, -2].any() and each[0, -1].any()
    assert all(p.grad.isfinite().all() for p in backbone.parameters() if p.grad is not None)
    assert influence(backbone, problem).tolist() == [[False, False], [True, False]]


@pytest.mark.parametrize("sign", [1, -1])
def test_relative_scores_equal_a_double_loop(sign):
    backbone = make_backbone("xl", VOCAB, mem_len=2)
    layer = backbone.layers[0]
    problem = Problem(TOKENS[:1, :3], reversed=torch.tensor([sign < 0]))
    rows = Rows(torch.arange(3)[None], torch.zeros(1, 3, dtype=torch.bool), content=3)
    query = torch.randn(1, 2, 3, 8)
    biased = query + layer.content_bias[:, None]
    view = backbone.views(problem, [rows], 2)[0]
    terms = layer.relative_terms(view)
    scores = relative_scores(biased, terms, 5)

    distances = [[2, 1, 0, -1, -2], [3, 2, 1, 0, -1], [4, 3, 2, 1, 0]]
    for head, i, j in product(range(2), range(3), range(5)):
        angles = sign * distances[i][j] * 10_000 ** (-2 * torch.arange(8) / 16)
        key = layer.distance(torch.cat([angles.sin(), angles.cos()])).view(2, 8)[head]
        close(scores[0, head, i, j], (query[0, head, i] + layer.distance_bias[head]) @ key / 8**0.5)


def test_a_memory_of_another_batch_is_refused():
    backbone = make_backbone("xl", VOCAB, mem_len=4)
    memory = backbone(Problem(TOKENS, reuse=4)).memory
    with pytest.raises(ValueError, match="memory is for 2 rows"):
        backbone(Problem(TOKENS[:1]), memory)


def test_more_tokens_than_positions_are_refused():
    with pytest.raises(InputError, match="4 positions, too few for length 8"):
        make_backbone("vanilla", VOCAB, max_length=4)(Problem(TOKENS))
