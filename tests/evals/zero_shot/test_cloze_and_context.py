"""`cloze` and `context`, against loops that encode word by word and ask for one token at a time."""

import math
import re
from itertools import product

import numpy as np
import pytest
import torch

from lm_ablate import AutoregressiveLM, MaskedLM, MPNet, PermutationLM
from lm_ablate.backbones.base import Problem
from lm_ablate.evals.outcome import first_difference
from lm_ablate.evals.zero_shot.cloze import ClozeOptions, score_cloze
from lm_ablate.evals.zero_shot.context import ContextOptions, score_context
from lm_ablate.evals.zero_shot.words import RunningText, words_in
from lm_ablate.objectives.scoring import asking
from lm_ablate.text.layout import Layout
from lm_ablate.text.tokenizers.training import train_tokenizer
from tests.evals.tasks import BACKBONES, sensitive_model, text_material
from tests.objectives.rows import make_row
from tests.support import make_documents

# The tokenizer has never seen a yak, so it spells one in several tokens.
DOCUMENTS = [
    re.sub("cat|dog|river", "yak", " ".join(each)) for each in make_documents(3, 12, seed=5)
]
OBJECTIVES = [AutoregressiveLM, MaskedLM, PermutationLM]
LENGTH, MARGIN = 24, 64


@pytest.fixture
def material(tmp_path):
    return text_material(tmp_path, DOCUMENTS)


def spelt_out(tokenizer):
    """The text between margins, and from each word's start to its end."""
    text, stops = [tokenizer.specials.eod] * MARGIN, {}
    for document in DOCUMENTS:
        ids = tokenizer.encode(document)
        ends = [
            len(tokenizer.encode(document[: m.end()])) for m in re.finditer(r"\w+|\.", document)
        ]
        stops |= {len(text) + a: len(text) + b for a, b in zip([0, *ends], ends, strict=False)}
        text += [*ids, tokenizer.specials.eod]
    return text + [tokenizer.specials.eod] * MARGIN, stops


@torch.no_grad()
def log_probabilities(model, passage, at, gap):
    """Of the token `at`, with those of the gap before it in sight and the others overwritten."""
    tokens = torch.tensor([passage])
    tokens[0, at : gap.stop] = model.tokenizer.specials.mask
    if isinstance(model, AutoregressiveLM):
        problem, at = Problem(tokens[:, :at], causal=True), at - 1
    elif isinstance(model, MaskedLM):
        problem = Problem(tokens)
    else:
        ranks = torch.zeros_like(tokens)
        ranks[0, gap.start : gap.stop] = torch.arange(1, len(gap) + 1)
        problem = Problem(tokens, ranks, query=True)
    return model.logits(model.backbone(problem).read[0, at]).log_softmax(0)


def gap_losses(model, text, start, stop, before=0):
    leading = before + (LENGTH - (stop - start)) // 2
    passage, gap = (
        text[start - leading :][: before + LENGTH],
        range(leading, leading + stop - start),
    )
    return [-log_probabilities(model, passage, at, gap)[passage[at]].item() for at in gap]


@pytest.mark.parametrize("backbone", BACKBONES)
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_cloze_equals_a_loop(tokenizer, material, objective, backbone):
    model = sensitive_model(tokenizer, backbone, objective, Layout(32), dropout=0.5)
    outcome = score_cloze(model.train(), ClozeOptions(passages=16, length=LENGTH), material)
    assert model.training
    model.eval()
    (text, stops), every = spelt_out(tokenizer), []
    for number, start in enumerate(MARGIN + int(each) for each in outcome.ids):
        every.append(losses := gap_losses(model, text, start, stops[start]))
        assert outcome.values["word_loss"][number] == pytest.approx(sum(losses), rel=1e-4)
        if (stop := stops[stops[stops[start]]]) - start <= LENGTH // 2:
            chain = sum(gap_losses(model, text, start, stop))
            assert outcome.values["chain_loss"][number] == pytest.approx(chain, rel=1e-4)
    expected = {
        "loss": np.mean(np.concatenate(every)),
        "word_start_loss": np.mean([losses[0] for losses in every]),
        "word_inside_loss": np.mean([loss for losses in every for loss in losses[1:]]),
    }
    assert {name: outcome.scores()[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert "span_loss" not in outcome.values


def test_a_word_is_right_only_if_all_its_tokens_are(tokenizer, tmp_path):
    model = sensitive_model(tokenizer, "xl", MaskedLM)
    material, options = (
        text_material(tmp_path, ["dog yak dog yak dog yak"]),
        ClozeOptions(length=LENGTH),
    )
    yak, dog = (tokenizer.encode(word) for word in ("yak", "dog"))
    found = []
    for word in (yak, dog):  # The model always guesses the word's first token.
        model.head.bias.data.zero_()[word[0]] = 100
        found.append(score_cloze(model, options, material).scores()["accuracy"])
    assert len(yak) > len(dog) == 1 and found == [0, 50]


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_gaps_loss_is_a_joint_distribution(tokenizer, objective, direction):
    """Over all fillings of the gap the probabilities add up to 1, which any leak would break."""
    model = sensitive_model(tokenizer, "xl", objective, Layout(segments=2, direction=direction))
    possible = [20, 21, 22]
    model.head.bias.data.fill_(-1e4)[possible] = 0
    rows = (np.array([30, 31, *gap, 32, 33]) for gap in product(possible, repeat=3))
    questions = [[asking.question_about(model, row, range(2, 5))] for row in rows]
    answers = asking.ask_by_chain_rule(model, questions)
    assert sum(math.exp(-answer.loss) for answer in answers) == pytest.approx(1, abs=1e-4)


def test_cloze_compares_two_sided_models_and_no_one_sided_one(store, material):
    def conditions(model):
        options = ClozeOptions(passages=20, length=12)
        return score_cloze(model, options, material).conditions["word_loss"]

    assert len({conditions(make_row(number, store)[0]) for number in (1, 2, 4, 8)}) == 1
    masked, forward, backward = (
        conditions(sensitive_model(store.tokenizer, "xl", objective, Layout(direction=direction)))
        for objective, direction in (
            (MaskedLM, "backward"),
            (AutoregressiveLM, "forward"),
            (AutoregressiveLM, "backward"),
        )
    )
    assert masked == conditions(make_row(1, store)[0])
    assert "both sides" in first_difference([masked, forward])
    assert "the text after" in first_difference([forward, backward])


def test_clozes_memory_is_the_text_before_the_passage(tokenizer, material):
    model = sensitive_model(tokenizer, "xl", AutoregressiveLM, Layout(LENGTH), mem_len=64)
    outcome = score_cloze(model, ClozeOptions(passages=5, length=LENGTH, memory=True), material)
    (text, stops), starts = spelt_out(tokenizer), [MARGIN + int(each) for each in outcome.ids]
    reach = asking.memory_reach(model)
    text = [tokenizer.specials.eod] * reach + text
    without = [sum(gap_losses(model, text, reach + at, reach + stops[at])) for at in starts]
    assert outcome.values["word_loss"].tolist() != pytest.approx(without, rel=1e-3)
    plain = score_cloze(model, ClozeOptions(passages=5, length=LENGTH), material)
    assert plain.values["word_loss"].tolist() == pytest.approx(without, rel=1e-4)
    assert first_difference([each.conditions["word_loss"] for each in (outcome, plain)])


@pytest.mark.parametrize(
    ("objective", "mem_len"), [(AutoregressiveLM, 0), (AutoregressiveLM, 64), (MaskedLM, 0)]
)
def test_context_equals_a_loop_and_only_memory_sees_past_the_window(
    tokenizer, material, objective, mem_len
):
    model = sensitive_model(tokenizer, "xl", objective, Layout(8), mem_len=mem_len)
    outcome = score_context(model, ContextOptions(targets=12), material)
    (text, stops), sizes = spelt_out(tokenizer), set()

    def loss_of(at, seen):  # With nothing after it, not even a mask.
        passage = text[at - seen + 1 : at + 1]
        return -log_probabilities(model, passage, seen - 1, range(seen - 1, seen))[text[at]].item()

    for length, family in product((4, 8, 12, 32), ("loss", "recall_loss")):
        values = outcome.values[f"{family}_at_{length}"]
        rows = np.flatnonzero(~np.isnan(values))
        seen = length if mem_len else min(length, 8)
        words = [range(at := MARGIN + int(outcome.ids[row]), stops[at]) for row in rows]
        expected = [sum(loss_of(at, seen) for at in word) for word in words]
        assert len(rows) == 12 and values[rows].tolist() == pytest.approx(expected, rel=1e-4)
        sizes |= set(map(len, words))
        for word in words if family == "recall_loss" else ():
            own = text[word.start : word.stop]
            uses = [at for at in stops if at < word.start and text[at : stops[at]] == own]
            assert word.stop - 32 <= uses[-1] and stops[uses[-1]] <= word.start - 7
    assert max(sizes) > 1

    scores, seen = outcome.scores(), 32 if mem_len else 8
    for family, prefix in (("loss", "word"), ("recall_loss", "recall")):
        starts = MARGIN + np.array(outcome.ids, int)[~np.isnan(outcome.values[family])]
        first = [loss_of(at, seen) for at in starts]
        later = [loss_of(at, seen) for start in starts for at in range(start + 1, stops[start])]
        assert scores[f"{prefix}_start_loss"] == pytest.approx(np.mean(first), rel=1e-4)
        assert scores[f"{prefix}_inside_loss"] == pytest.approx(np.mean(later), rel=1e-4)


@pytest.mark.parametrize("objective", [*OBJECTIVES, MPNet])
def test_no_model_is_told_how_long_the_next_word_is(tokenizer, objective):
    model = sensitive_model(tokenizer, "xl", objective, Layout(16))
    rows = [(np.arange(30, 50 + size), size) for size in (1, 3)]
    short, long = asking.ask_for_last_words(model, rows, 12)
    assert len(long.losses) == 3 and long.losses[0] == pytest.approx(short.loss, rel=1e-5)


def test_any_two_models_that_get_the_same_text_share_the_next_word_loss(tokenizer, tmp_path):
    """Models that know nothing pay for each token once, so the words divide up the whole text."""
    documents = [*DOCUMENTS, "山上的老师来了。Zoë's yak"]
    material, found = text_material(tmp_path, documents), []
    other = train_tokenizer([documents], vocab_size=340, algorithm="bpe")
    cased = train_tokenizer([documents], vocab_size=340, lowercase=False)
    for own, objective, layout in (
        (tokenizer, AutoregressiveLM, Layout(8, direction="backward")),
        (other, PermutationLM, Layout(16, segments=2)),
        (cased, MaskedLM, Layout(8)),
    ):
        model = sensitive_model(own, "xl", objective, layout)
        model.logits = lambda states: states.new_zeros(*states.shape[:-1], 400)
        outcome = score_context(model, ContextOptions(targets=10_000), material)
        tokens = sum(map(len, own.encode_batch(documents)))
        assert np.nansum(outcome.values["loss"]) == pytest.approx(tokens * math.log(400), rel=1e-5)
        found.append(outcome.conditions["loss"])
    assert found[0] == found[1] != found[2]


def test_copying_asks_for_the_same_word_after_its_own_passage_and_another(tokenizer, material):
    model = sensitive_model(tokenizer, "xl", AutoregressiveLM, Layout(24))
    outcome = score_context(model, ContextOptions(targets=4), material)
    text, stops = spelt_out(tokenizer)
    rows = np.flatnonzero(~np.isnan(outcome.values["copy_gain"]))
    words = [range(at := MARGIN + int(outcome.ids[row]), stops[at]) for row in rows]
    leading = [(9 - len(word)) // 2 for word in words]
    passages = [text[word.start - n :][:8] for word, n in zip(words, leading, strict=True)]

    def loss_after(first, number):
        row, gap = first + passages[number], range(8 + leading[number], 16)
        return -sum(
            log_probabilities(model, row, at, gap)[row[at]] for at in gap[: len(words[number])]
        )

    for number, row in enumerate(rows):
        gain = loss_after(passages[(number + 1) % 4], number) - loss_after(passages[number], number)
        assert outcome.values["copy_gain"][row] == pytest.approx(gain.item(), abs=1e-4)
    assert len(rows) == 4


def test_chinese_words_are_hidden_whole(tokenizer, tmp_path):
    sentence = "老师喜欢图书馆。"
    assert [sentence[a:b] for a, b in words_in(sentence)] == ["老师", "喜欢", "图书馆", "。"]
    text = RunningText(
        sensitive_model(tokenizer, "xl"), text_material(tmp_path, [sentence]).examples, 4
    )
    spelt = [
        tokenizer.decode(text.read(a, b).tolist())
        for a, b, _ in zip(*text.whole_words(), strict=True)
    ]
    assert spelt == ["老师", "喜欢", "图书馆", "。"]
