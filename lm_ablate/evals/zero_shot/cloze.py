"""Filling in whole words that are hidden in the middle of held-out passages."""

from dataclasses import dataclass, replace

import numpy as np

from lm_ablate.errors import InputError
from lm_ablate.evals.eval_kind import EvalKind
from lm_ablate.evals.material import Material
from lm_ablate.evals.metric import loss, percent
from lm_ablate.evals.options import SequenceLength, TextOptions
from lm_ablate.evals.outcome import CHAIN_RULE, TOKEN, WORD, Conditions, Outcome
from lm_ablate.evals.zero_shot.words import (
    RunningText,
    TokenLosses,
    TokenSpans,
    sample_spans,
    visible_sides,
)
from lm_ablate.objectives.base import Objective
from lm_ablate.objectives.scoring import asking
from lm_ablate.objectives.scoring.asking import Answer
from lm_ablate.objectives.scoring.passages import framing_size, longest_window
from lm_ablate.settings import Count
from lm_ablate.storage import digest

CHAIN_WORDS = 3
_GAPS_AT_ONCE = 2048


@dataclass
class ClozeOptions(TextOptions):
    """One hidden word in the middle of each held-out passage.

    Args:
        passages: The number of passages, each with one hidden word.
        length: The number of tokens in a passage.
        memory: Lets a backbone with memory read the text before the passage.
    """

    passages: Count = 4000
    length: SequenceLength = 64
    memory: bool = False


def check_cloze(model: Objective, options: ClozeOptions) -> None:
    limit, needed = longest_window(model), options.length + framing_size(model)
    if limit is not None and needed > limit:
        raise InputError(
            f"length {options.length} needs {needed} positions, and pre-training reaches {limit}. "
            "Lower the eval's length, or pre-train with a larger data.length."
        )


def score_cloze(model: Objective, options: ClozeOptions, material: Material) -> Outcome:
    """A gap has one position for each token of its word, so every model knows the word's length."""
    text = RunningText(model, material.examples, options.passages)
    words, chains = _choose_gaps(text, options)
    answers = _score_gaps(model, text, words, options)
    has_chain = chains.sizes <= options.length // 2
    chain_losses = np.full(len(answers), np.nan)
    chains = chains.at(has_chain)
    chain_losses[has_chain] = [answer.loss for answer in _score_gaps(model, text, chains, options)]

    truths = [text.read(start, stop).tolist() for start, stop, _ in zip(*words, strict=True)]
    unknown = set(model.tokenizer.unknown_ids())
    is_right = [
        answer.guesses == truth and unknown.isdisjoint(truth)
        for answer, truth in zip(answers, truths, strict=True)
    ]
    losses = np.array([answer.loss for answer in answers])
    by_place, sizes = TokenLosses.of(answers), words.sizes.astype(float)
    values = {
        "word_loss": losses,
        "accuracy": 100.0 * np.array(is_right),
        "chain_loss": chain_losses,
        "loss": losses / sizes,
        "word_start_loss": by_place.first,
        "word_inside_loss": by_place.later,
    }

    examples_id = digest([text.id, options.passages, options.length])
    by_word = Conditions(examples_id, WORD, _offered_context(model, options), CHAIN_RULE)
    by_token = replace(by_word, unit=TOKEN)
    # A backward model is asked for a word's last token first.
    by_order = replace(by_token, text=digest([examples_id, asking.is_backward(model)]))
    guesses = (asking.in_lane_order(model, np.array(answer.guesses)) for answer in answers)
    return Outcome(
        ids=[str(start) for start in words.starts],
        groups=text.sources(words),
        predictions=[model.tokenizer.decode(guess.tolist()).strip() for guess in guesses],
        values=values,
        examples_id=examples_id,
        trivial=_trivial_baselines(text, words, chains, truths),
        own_weights={"loss": sizes, "word_inside_loss": by_place.later_counts},
        conditions=dict.fromkeys(values, by_word)
        | {"loss": by_token, "word_start_loss": by_order, "word_inside_loss": by_order},
    )


def _choose_gaps(text: RunningText, options: ClozeOptions) -> tuple[TokenSpans, TokenSpans]:
    """Single words, and for each the span of `CHAIN_WORDS` words that it begins."""
    words = text.whole_words()
    firsts = np.arange(max(len(words.starts) - CHAIN_WORDS + 1, 0))
    first, last = words.at(firsts), words.at(firsts + CHAIN_WORDS - 1)
    chains = TokenSpans(
        np.minimum(first.starts, last.starts), np.maximum(first.stops, last.stops), first.documents
    )
    fits = (first.documents == last.documents) & (first.sizes <= options.length // 2)
    if not fits.any():
        raise InputError(
            f"The held-out text has no document of {CHAIN_WORDS} words or more, with a word of "
            f"at most {options.length // 2} tokens."
        )
    count = options.passages  # Equal lengths get the same sample, so the two stay aligned.
    return sample_spans(first.at(fits), count), sample_spans(chains.at(fits), count)


def _score_gaps(
    model: Objective, text: RunningText, gaps: TokenSpans, options: ClozeOptions
) -> list[Answer]:
    reach = asking.memory_reach(model) if options.memory else 0
    passage = range(reach, reach + options.length)

    def question(start: int, stop: int) -> asking.Question:
        leading = reach + (options.length - (stop - start)) // 2
        row = text.read(start - leading, start - leading + passage.stop)
        return asking.question_about(model, row, range(leading, leading + stop - start), passage)

    answers = []
    for first in range(0, len(gaps.starts), _GAPS_AT_ONCE):
        some = gaps.at(slice(first, first + _GAPS_AT_ONCE))
        questions = [[question(*gap)] for gap in zip(some.starts, some.stops, strict=True)]
        answers += asking.ask_by_chain_rule(model, questions)
    return answers


def _offered_context(model: Objective, options: ClozeOptions) -> str:
    context = f"{visible_sides(model)} in a passage of {options.length} tokens"
    # A model without memory is offered that text only if the passage already fills its window.
    is_full = options.length >= asking.text_tokens_per_window(model)
    if options.memory and (asking.memory_reach(model) or is_full):
        return f"{context}, and the text before the passage"
    return context


def _trivial_baselines(
    text: RunningText, words: TokenSpans, chains: TokenSpans, truths: list[list[int]]
) -> dict[str, float]:
    """From token frequencies, and from always guessing the commonest word."""
    losses = text.unigram_losses(words)
    commonest = np.unique([digest(truth) for truth in truths], return_counts=True)[1].max()
    trivial = {
        "word_loss": losses.mean(),
        "accuracy": 100 * commonest / len(truths),
        "loss": losses.sum() / words.sizes.sum(),
        **text.unigram_token_losses(words, "word_start_loss", "word_inside_loss"),
    }
    if len(chains.starts):
        trivial["chain_loss"] = text.unigram_losses(chains).mean()
    return {name: float(value) for name, value in trivial.items()}


CLOZE = EvalKind(
    {
        "word_loss": loss("word loss", "one hidden word, by the chain rule over its tokens"),
        "accuracy": percent("accuracy"),
        "chain_loss": loss("chain loss", "three hidden words, each given those before it"),
        "loss": loss("token loss", "the word loss for each of the words' tokens"),
        "word_start_loss": loss("word-start loss"),
        "word_inside_loss": loss("in-word loss"),
    },
    score_cloze,
    ClozeOptions,
    reads="text",
    needs=("hide",),
    check=check_cloze,
    gives_answers=True,
)
