"""The objectives' losses are the probabilities that they claim to be."""

from dataclasses import replace
from itertools import product

import pytest
import torch
import torch.nn.functional as F

from lm_ablate import AutoregressiveLM, InputError, MaskedLM, PermutationLM
from lm_ablate.backbones.attention import Rows, visible
from lm_ablate.backbones.base import Problem
from lm_ablate.text.layout import Layout
from lm_ablate.text.window import Window
from tests.objectives.rows import OBJECTIVES, PAIRINGS, make_row
from tests.support import make_backbone

TOKENS = torch.tensor([[3, 9, 4, 17, 25, 8]])
on_both_backbones = pytest.mark.parametrize("backbone", ["vanilla", "xl"])


def losses(model, problem):
    return model.row_losses(problem, model(problem))["tokens"]


def predictions(model, problem):
    return model.logits(model(problem).read)


@on_both_backbones
def test_permutation_in_the_identity_order_equals_a_token_by_token_loop(backbone):
    model = PermutationLM(make_backbone(backbone, 30, layers=3))
    together = predictions(model, model.in_order(Window.of(TOKENS), TOKENS > 0, torch.arange(6)))
    for position in range(6):
        # The text so far, then a placeholder: neither the label nor the future is in the input.
        prefix = F.pad(TOKENS[:, :position], (0, 1))
        alone = Problem(prefix, causal=True, query=True, read=torch.tensor([[position]]))
        torch.testing.assert_close(together[:, position], predictions(model, alone)[:, 0])


@on_both_backbones
def test_autoregressive_loss_equals_a_token_by_token_loop(backbone):
    model = AutoregressiveLM(make_backbone(backbone, 30, layers=3))
    expected = sum(
        F.cross_entropy(model.logits(model.encode(TOKENS[:, :end]))[:, -1], TOKENS[:, end])
        for end in range(1, 6)
    )
    torch.testing.assert_close(losses(model, model.pose(Window.of(TOKENS)))[0], expected)


@on_both_backbones
@pytest.mark.parametrize("first_part", [0, 2])
@pytest.mark.parametrize("order", [[0, 1, 2, 3], [2, 0, 3, 1], [3, 2, 1, 0]])
def test_probabilities_of_all_sequences_sum_to_one(backbone, order, first_part):
    model = PermutationLM(make_backbone(backbone, 3, layers=3))
    window = Window.of(torch.tensor(list(product(range(3), repeat=4))))
    window.first_part = first_part
    problem = model.in_order(window, ~window.special, torch.tensor(order))
    assert (-losses(model, problem)).exp().sum().item() == pytest.approx(1, abs=1e-5)
    leaky = replace(problem, query=False)
    assert (-losses(model, leaky)).exp().sum().item() != pytest.approx(1, abs=1e-2)


@pytest.mark.parametrize(("objective", "backbone"), PAIRINGS)
def test_a_hidden_span_gets_a_joint_distribution(objective, backbone, tokenizer):
    model = OBJECTIVES[objective](make_backbone(backbone, 3, layers=3))
    model.tokenizer = tokenizer  # Its MASK is 2.
    window = Window.of(torch.tensor([[1, *span, 0] for span in product(range(3), repeat=3)]))
    hidden = torch.tensor([False, True, True, True, False]).expand(27, -1)
    total = (-losses(model, model.hide(window, hidden))).exp().sum()
    assert total.item() == pytest.approx(1, abs=1e-5)


@on_both_backbones
def test_backward_encode_equals_its_reversed_lane(backbone, tokenizer):
    model = AutoregressiveLM(make_backbone(backbone, tokenizer.vocab_size, layers=3))
    model.adopt(tokenizer, Layout(6, direction="backward"))
    lane = Window.of(TOKENS.flip(1))
    lane.reversed[:] = True
    torch.testing.assert_close(model.encode(TOKENS), model(model.pose(lane)).read.flip(1))
    assert model.cls_first


@pytest.mark.parametrize("objective", ["mlm", "plm"])
def test_a_short_text_always_has_a_target(objective, tokenizer):
    model = OBJECTIVES[objective](make_backbone("vanilla", tokenizer.vocab_size))
    model.tokenizer = tokenizer
    for seed in range(200):
        assert model.pose(Window.of(TOKENS[:, :3], seed)).weights.sum() == 1


@pytest.mark.parametrize(("objective", "backbone"), PAIRINGS)
def test_specials_alone_give_zero_loss(objective, backbone, tokenizer):
    model = OBJECTIVES[objective](make_backbone(backbone, tokenizer.vocab_size))
    model.tokenizer = tokenizer
    window = Window.of(torch.tensor([[tokenizer.specials.sep, tokenizer.specials.cls]]))
    window.special[:] = True
    terms, count = model.summed_losses(model.pose(window))
    terms["tokens"].backward()
    assert terms["tokens"] == 0 and count == 0
    assert not model.backbone.embedding.weight.grad.any()


def test_a_perm_size_must_divide_each_part(tokenizer):
    backbone = make_backbone("xl", tokenizer.vocab_size)
    layout = Layout(15, overlap=True, reuse_len=8)
    with pytest.raises(InputError, match=r"perm_size 4 .* 15 .* 8 gives parts of 8 and 7"):
        PermutationLM(backbone, perm_size=4).adopt(tokenizer, layout)
    model = PermutationLM(backbone)
    model.adopt(tokenizer, layout)
    window = Window.of(torch.arange(10, 25)[None])
    window.first_part = 8
    assert 0 < losses(model, model.pose(window)) < torch.inf


def test_perm_size_repeats_one_order_block_after_block():
    model = PermutationLM(make_backbone("xl", 30), k=1, perm_size=4)
    ranks = model.pose(Window.of(torch.zeros(50, 12).long())).ranks - 1
    assert torch.equal(ranks[:, :4].sort().values, torch.arange(4).expand(50, -1))
    assert torch.equal(ranks[:, 4:], ranks[:, :8] + 4)
    assert len(ranks.unique(dim=0)) > 12


def test_specials_are_ranked_like_targets():
    names = ["a", "b", "c", "d", "SEP", "CLS"]
    window = Window.of(TOKENS)
    window.special[:, 4:] = True
    targets = torch.tensor([[False, True, False, True, False, False]])
    model = PermutationLM(make_backbone("xl", 30))
    problem = model.in_order(window, targets, torch.tensor([5, 2, 4, 0, 1, 3]))

    def sees(name, query=False):
        rows = Rows(torch.tensor([[names.index(name)]]), torch.tensor([[query]]), content=0)
        return {names[j] for j in visible(problem, rows)[0, 0].nonzero()}

    assert sees("a") == sees("c") == sees("d", query=True) == {"a", "c"}
    assert sees("b", query=True) == {"a", "c", "d", "SEP"}
    assert sees("CLS") == set(names)


def test_permutation_leaves_its_input_intact(store):
    model, lanes = make_row(4, store)
    for step in range(5):
        assert torch.equal(model.pose(lanes.window(step)).tokens, lanes.window(step).tokens)


@on_both_backbones
def test_only_the_later_target_sees_the_earlier(backbone):
    model = PermutationLM(make_backbone(backbone, 30))
    targets = torch.tensor([[False, True, False, False, True, False]])

    def moved_by(position):
        before, after = (
            predictions(model, model.in_order(Window.of(tokens), targets, 5 - torch.arange(6)))
            for tokens in (TOKENS, TOKENS + (torch.arange(6) == position))
        )
        return (before != after).any(-1)[0].tolist()

    assert moved_by(4) == [True, False]
    assert moved_by(1) == [False, False]


@pytest.mark.parametrize(
    ("kind", "settings", "key"),
    [
        (MaskedLM, {"rate": 0}, "objective.rate"),
        (MaskedLM, {"random": 0.6, "unchanged": 0.6}, "objective.random"),
        (PermutationLM, {"k": 0.5}, "objective.k"),
    ],
)
def test_impossible_settings_name_their_key(kind, settings, key):
    with pytest.raises(InputError, match=key):
        kind(make_backbone("xl", 30), **settings)
