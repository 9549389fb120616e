"""Cloze and the held-out loss, against loops that score one token at a time."""

from itertools import product

import numpy as np
import pytest
import torch
from torchmetrics.text import Perplexity

from lm_ablate import AutoregressiveLM, MaskedLM, PermutationLM
from lm_ablate.backbones.base import Problem
from lm_ablate.errors import InputError
from lm_ablate.evals.options import ClozeOptions, HeldoutOptions
from lm_ablate.evals.probes import cloze, heldout
from lm_ablate.evals.probes.blimp import sentence_losses
from lm_ablate.evals.probes.cloze import SPAN, check_cloze, score_cloze
from lm_ablate.evals.probes.heldout import score_heldout, validate
from lm_ablate.evals.probes.passages import frame
from lm_ablate.text.lanes import Lanes
from lm_ablate.text.layout import Layout
from tests.evals.tasks import BACKBONES, material_of, sensitive_model
from tests.objectives.rows import make_row

LENGTH, GAP = 12, 6
CLOZE = ClozeOptions(passages=5, length=LENGTH)
OBJECTIVES = [AutoregressiveLM, MaskedLM, PermutationLM]


def text_of(split):
    store = split.store
    return [int(t) for d in split.documents for t in store.tokens[slice(*store.offsets[d : d + 2])]]


def passage_at(split, gap, before=GAP):
    ends = [split.store.tokenizer.specials.eod] * before
    return (ends + text_of(split) + ends)[gap : gap + before + LENGTH - GAP]


@torch.no_grad()
def log_probabilities(model, passage, at, hidden):
    """Of the token `at`, in a passage whose `hidden` tokens are overwritten to be safe."""
    tokens = torch.tensor([passage])
    tokens[0, hidden] = model.tokenizer.specials.mask
    if isinstance(model, AutoregressiveLM):
        problem, at = Problem(tokens[:, :at], causal=True), at - 1
    elif isinstance(model, MaskedLM):
        problem = Problem(tokens)
    else:
        ranks = torch.zeros_like(tokens)
        ranks[0, GAP : hidden[-1] + 1] = torch.arange(1, hidden[-1] - GAP + 2)
        problem = Problem(tokens, ranks, query=True)
    return model.logits(model.backbone(problem).read[0, at]).log_softmax(0)


def span_loss(model, passage, in_turn=False):
    """A masked model fills each place alone; the others read the places already filled."""
    span = list(range(GAP, GAP + SPAN))
    is_at_once = isinstance(model, MaskedLM) and not in_turn
    hidden = {at: span if is_at_once else span[at - GAP :] for at in span}
    return -sum(log_probabilities(model, passage, at, hidden[at])[passage[at]] for at in span)


@pytest.mark.parametrize("backbone", BACKBONES)
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_cloze_equals_a_token_by_token_loop(store, monkeypatch, objective, backbone):
    monkeypatch.setattr(cloze, "_TOKENS_AT_ONCE", 2 * LENGTH)
    model, split = (
        sensitive_model(store.tokenizer, backbone, objective, dropout=0.5),
        store.split("test"),
    )
    outcome = score_cloze(model.train(), CLOZE, material_of(store))
    assert model.training and len(outcome.ids) == 5
    model.eval()
    for number, gap in enumerate(map(int, outcome.ids)):
        passage = passage_at(split, gap)
        scores = log_probabilities(model, passage, GAP, [GAP])
        expected = {
            "accuracy": 100 * (scores.argmax().item() == passage[GAP]),
            "loss": -scores[passage[GAP]].item(),
            "span_loss": span_loss(model, passage).item(),
            "chain_loss": span_loss(model, passage, in_turn=True).item(),
        }
        piece = store.tokenizer.pieces()[passage[GAP]]
        part = "word_inside_loss" if piece.isalpha() else "word_start_loss"
        expected[part] = expected["loss"]
        found = {k: v[number] for k, v in outcome.values.items() if not np.isnan(v[number])}
        assert found == pytest.approx(expected, rel=1e-5)
        assert outcome.predictions[number] == store.tokenizer.pieces()[scores.argmax()]


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_the_span_loss_is_a_joint_distribution(tokenizer, objective, direction):
    """Over all fillings of the gap the probabilities add up to 1, which any leak would break."""
    model = sensitive_model(tokenizer, "xl", objective, Layout(segments=2, direction=direction))
    possible = [20, 21, 22]
    model.head.bias.data.fill_(-1e4)[possible] = 0
    tokens = torch.arange(30, 30 + LENGTH).repeat(len(possible) ** SPAN, 1)
    tokens[:, GAP : GAP + SPAN] = torch.tensor([*product(possible, repeat=SPAN)])
    window, places = frame(model, tokens)
    _, losses = cloze._fill(model, window, places[GAP : GAP + SPAN], None)
    assert (-losses.sum(1)).exp().sum().item() == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(
    ("objective", "direction", "seen"),
    [
        (AutoregressiveLM, "forward", [*range(GAP)]),
        (AutoregressiveLM, "both", [*range(GAP)]),
        (AutoregressiveLM, "backward", [*range(GAP + 1, LENGTH)]),
        (MaskedLM, "forward", [*range(GAP), *range(GAP + 1, LENGTH)]),
        (PermutationLM, "backward", [*range(GAP), *range(GAP + 1, LENGTH)]),
    ],
)
def test_which_tokens_a_guess_depends_on(store, objective, direction, seen):
    model = sensitive_model(store.tokenizer, "xl", objective, Layout(direction=direction))
    # Row n has token n changed, and the last row has none changed.
    tokens = torch.arange(30, 30 + LENGTH) + 50 * torch.eye(LENGTH + 1, LENGTH, dtype=torch.long)
    window, places = frame(model, tokens)
    logits, _ = cloze._fill(model, window, places[GAP : GAP + 1], None)
    moved = (logits - logits[-1]).abs().amax((1, 2)) > 1e-5
    assert moved.nonzero().flatten().tolist() == seen
    notes = score_cloze(model, CLOZE, material_of(store)).notes
    assert any("one side" in note for note in notes) == (objective is AutoregressiveLM)


def test_every_arm_is_asked_for_the_same_tokens(store):
    split = store.split("test")
    models = [make_row(number, store)[0] for number in (1, 2, 4, 8)]
    models.append(
        sensitive_model(store.tokenizer, "xl", AutoregressiveLM, Layout(direction="backward"))
    )
    options = ClozeOptions(passages=200, length=LENGTH)
    first, *others = (score_cloze(model, options, material_of(store)) for model in models)
    for other in others:
        assert (other.ids, other.groups) == (first.ids, first.groups)
        assert (other.examples_id, other.trivial) == (first.examples_id, first.trivial)
    text = text_of(split)
    spans = np.array([text[gap : gap + SPAN] for gap in map(int, first.ids)])
    assert len(set(first.ids)) == 200 and store.tokenizer.specials.eod not in spans
    unigram = store.unigram_log_probabilities()
    assert first.trivial["span_loss"] == pytest.approx(-unigram[spans].sum() / 200)
    assert (
        score_cloze(models[0], options, material_of(store, "validation")).examples_id
        != first.examples_id
    )


def test_memory_is_the_text_before_the_passage(store):
    model = sensitive_model(store.tokenizer, "xl", AutoregressiveLM, mem_len=4)
    split = store.split("test")
    outcome = score_cloze(
        model, ClozeOptions(passages=5, length=LENGTH, memory=True), material_of(store)
    )
    passages = [passage_at(split, int(gap), GAP + 4) for gap in outcome.ids]
    expected = [
        -log_probabilities(model, p, GAP + 4, [GAP + 4])[p[GAP + 4]].item() for p in passages
    ]
    assert outcome.values["loss"].tolist() == pytest.approx(expected, rel=1e-5)
    assert outcome.details == {"memory": True}


def test_a_passage_must_fit_the_learned_positions_with_its_specials(tokenizer):
    model = sensitive_model(tokenizer, "vanilla", layout=Layout(LENGTH, segments=2))
    with pytest.raises(InputError, match="needs 14 positions"):
        check_cloze(model, CLOZE)


@pytest.mark.parametrize(
    ("layout", "expected", "segments"),
    [
        (Layout(), "a b c", None),
        (Layout(direction="both"), "a b c", None),
        (Layout(direction="backward"), "c b a", None),
        (Layout(segments=2), "a b c sep cls", [0, 0, 0, 0, 2]),
        (Layout(segments=2, cls="first"), "cls a b c sep", [0] * 5),
    ],
)
def test_a_passage_is_framed_as_in_pre_training(tokenizer, layout, expected, segments):
    ids = {"a": 30, "b": 31, "c": 32, "sep": tokenizer.specials.sep, "cls": tokenizer.specials.cls}
    model = sensitive_model(tokenizer, layout=layout)
    window, places = frame(model, torch.tensor([[30, 31, 32]]))
    assert window.tokens[0].tolist() == [ids[name] for name in expected.split()]
    assert window.tokens[0, places].tolist() == [30, 31, 32]
    assert window.special[0].tolist() == [len(name) > 1 for name in expected.split()]
    assert window.reversed.item() == (layout.direction == "backward")
    assert segments == (None if window.segments is None else window.segments[0].tolist())


@pytest.mark.parametrize("backbone", BACKBONES)
def test_the_heldout_loss_equals_a_token_by_token_loop(store, backbone):
    model = sensitive_model(store.tokenizer, backbone, AutoregressiveLM, Layout(8), dropout=0.5)
    split = store.split("test")
    outcome = score_heldout(model.train(), HeldoutOptions(tokens=1), material_of(store))
    model.eval()
    windows = Lanes.heldout(split, model.layout).window(0).tokens.tolist()
    asked = [(window, at) for window in windows for at in range(1, 8)]
    losses = [-log_probabilities(model, w, at, [at])[w[at]].item() for w, at in asked]
    assert outcome.scores()["loss"] == pytest.approx(np.mean(losses), rel=1e-5)
    unigram = store.unigram_log_probabilities()
    assert outcome.trivial["loss"] == pytest.approx(-np.mean([unigram[w[at]] for w, at in asked]))


@torch.no_grad()
@pytest.mark.parametrize("row", [1, 4])
def test_the_heldout_loss_weighs_each_target_once(store, monkeypatch, row):
    """In any grouping of lanes, with memory, and without the next-sentence term."""
    model, split = make_row(row, store)[0].eval(), store.split("test")
    lanes, total, count = Lanes.heldout(split, model.layout), 0.0, 0.0
    for lane in range(lanes.batch):
        memory = None
        for step in range(3):
            problem = model.pose(lanes.window(step, range(lane, lane + 1)))
            states = model.backbone(problem, memory)
            scores = model.logits(states.read).log_softmax(2).gather(2, problem.labels[..., None])
            total -= scores[problem.weights > 0].sum().item()
            count, memory = count + problem.weights.sum().item(), states.memory
    monkeypatch.setattr(heldout, "_TOKENS_AT_ONCE", 3 * 32)
    tokens = 3 * lanes.batch * 32
    outcome = score_heldout(model, HeldoutOptions(tokens=tokens), material_of(store))
    assert outcome.scores()["loss"] == pytest.approx(total / count, rel=1e-5)
    found = validate(model, split, tokens, {"perplexity": Perplexity()})
    expected = {"validation": total / count, "validation/perplexity": np.exp(total / count)}
    assert found == pytest.approx(expected, rel=1e-4)


def test_heldout_targets_do_not_follow_the_training_seed(store):
    ids = []
    for seed, row in ((0, 4), (1, 4), (0, 3)):
        model, _ = make_row(row, store)
        model.seed = seed
        torch.manual_seed(seed)
        ids.append(score_heldout(model, HeldoutOptions(tokens=512), material_of(store)).examples_id)
    assert ids[0] == ids[1] != ids[2]


@pytest.mark.parametrize(
    "score",
    [
        lambda model, material: score_cloze(model, CLOZE, material),
        lambda model, material: score_heldout(model, HeldoutOptions(), material),
        lambda model, _: sentence_losses(model, ["The cat."]),
    ],
    ids=["cloze", "heldout", "blimp"],
)
def test_a_head_that_was_never_trained_gets_no_score(store, score):
    model = sensitive_model(store.tokenizer)
    model.head.is_trained = False
    with pytest.raises(InputError, match="no language-model head"):
        score(model, material_of(store))
