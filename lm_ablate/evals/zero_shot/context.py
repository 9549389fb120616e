"""How much the text before a word helps: for any word, for a repeated one, and for copying."""

from dataclasses import dataclass, field, replace
from typing import Annotated, NamedTuple

import numpy as np
from annotated_types import Interval
from numpy.typing import NDArray

from lm_ablate.errors import InputError
from lm_ablate.evals.eval_kind import EvalKind
from lm_ablate.evals.material import Material
from lm_ablate.evals.metric import NATS, Metric, loss
from lm_ablate.evals.options import TextOptions
from lm_ablate.evals.outcome import CHAIN_RULE, TOKEN, WORD, Conditions, Outcome
from lm_ablate.evals.zero_shot.words import (
    RunningText,
    TokenLosses,
    TokenSpans,
    round_trip,
    sample_spans,
    visible_sides,
)
from lm_ablate.objectives.base import Objective
from lm_ablate.objectives.scoring import asking
from lm_ablate.objectives.scoring.asking import Answer
from lm_ablate.settings import LARGEST, Count
from lm_ablate.storage import digest

Values = NDArray[np.float64]

_SHORTEST_CONTEXT = 4  # In tokens.
_LONGEST_CONTEXT = 4  # In windows.
_SHORTEST_COPY, _LONGEST_COPY = 2, 40  # The tokens of a passage that is repeated.
_CURVE_TARGETS = 200
_COPY_TARGETS = 700
_TARGETS_AT_ONCE = 2048
# A word loss's metrics for the word's first token, and for its later ones.
_BY_PLACE = {
    "loss": ("word_start_loss", "word_inside_loss"),
    "recall_loss": ("recall_start_loss", "recall_inside_loss"),
}

ContextLength = Annotated[int, Interval(ge=2, le=LARGEST)]  # The target, and a token before it.


@dataclass
class ContextOptions(TextOptions):
    """The loss of the same words after more and more of the text before them.

    Args:
        targets: The number of words that `loss` is taken on, and the most for `recall_loss`.
        window: `recall_loss` is taken on words that last occurred more than this many tokens
            earlier. By default it is the arm's `data.length`, so set it if the arms differ in that.
        lengths: The context lengths, in tokens, at which the loss is measured. By default they
            double from 4, and then are 1, 1.5, 2 and 4 times `window`.
    """

    targets: Count = 2000
    window: ContextLength | None = None
    lengths: list[ContextLength] = field(default_factory=list)


class _TargetSet(NamedTuple):
    """One set of targets. A metric is NaN on those that it leaves out."""

    targets: TokenSpans
    values: dict[str, Values]
    conditions: dict[str, Conditions]
    weights: dict[str, Values]  # For the metrics that are not plain means.


def check_context(model: Objective, options: ContextOptions) -> None:
    room = asking.text_tokens_per_window(model)
    if room < 2 * _SHORTEST_COPY:
        raise InputError(
            f"it needs windows of {2 * _SHORTEST_COPY} tokens of text, not {room}. Raise "
            "data.length."
        )


def context_lengths(options: ContextOptions, window: int) -> list[int]:
    """In tokens, including the target."""
    if options.lengths:
        return sorted(set(options.lengths))
    doubling = (_SHORTEST_CONTEXT * 2**power for power in range(window.bit_length()))
    beyond = {window, window * 3 // 2, 2 * window, _LONGEST_CONTEXT * window}
    return sorted({length for length in doubling if length < window} | beyond)


def score_context(model: Objective, options: ContextOptions, material: Material) -> Outcome:
    """Its examples are three sets of targets in turn, and each metric is on one of them."""
    window = options.window or model.layout.length
    lengths = context_lengths(options, window)
    text = RunningText(model, material.examples, options.targets)
    anywhere = sample_spans(text.words(), options.targets)
    repeated = sample_spans(_repeated_words(text, window, lengths[-1]), options.targets)

    parts = [
        _losses_by_length(model, text, anywhere, "loss", lengths, options),
        _losses_by_length(model, text, repeated, "recall_loss", lengths, options),
        _copy_losses(model, text, window, options),
    ]
    kept = round_trip(model.tokenizer, text.texts)
    if not options.lengths:
        # The losses of all words add up to the text's, whatever the tokens and whichever way they
        # are read. So the mean of a sample compares between all models that get the same text.
        examples_id = digest([text.texts, kept.id, options.targets])
        parts[0].conditions["loss"] = Conditions(examples_id, WORD, "one side", CHAIN_RULE)

    targets = TokenSpans(*map(np.concatenate, zip(*(part.targets for part in parts), strict=True)))
    sizes = [len(part.targets.starts) for part in parts]

    trivial = {"loss": float(text.unigram_losses(anywhere).mean()), "copy_gain": 0.0}
    count = len(repeated.starts)
    if count:
        trivial["recall_loss"] = float(text.unigram_losses(repeated).mean())
    for name, words in (("loss", anywhere), ("recall_loss", repeated)):
        trivial |= text.unigram_token_losses(words, *_BY_PLACE[name])
    note = (
        f"The recall loss is on {count:,} words that last stood {window} to {lengths[-1]} tokens "
        "earlier."
    )
    return Outcome(
        ids=[str(start) for start in targets.starts],
        groups=text.sources(targets),
        predictions=[""] * len(targets.starts),
        values=_in_turn([part.values for part in parts], sizes, np.nan),
        examples_id=digest([text.id, targets.starts.tolist()]),
        trivial=trivial,
        own_weights=_in_turn([part.weights for part in parts], sizes, 0.0),
        notes=[note],
        details={"window": window},
        conditions={metric: each for part in parts for metric, each in part.conditions.items()},
    )


def _in_turn(parts: list[dict[str, Values]], sizes: list[int], missing: float) -> dict[str, Values]:
    """Each part's columns, padded to the targets of all the parts."""
    total, first, columns = sum(sizes), 0, {}
    for part, size in zip(parts, sizes, strict=True):
        for metric, values in part.items():
            columns[metric] = np.full(total, missing)
            columns[metric][first : first + len(values)] = values
        first += size
    return columns


def _repeated_words(text: RunningText, window: int, longest: int) -> TokenSpans:
    """Words whose previous use in the document lies beyond the window, but within `longest`."""
    words = text.whole_words()
    words = words.at(np.argsort(words.starts))
    tokens = text.tokens.tolist()
    last_start: dict[tuple[int, ...], int] = {}
    distances = np.zeros(len(words.starts), np.int64)
    for number, (start, stop, document) in enumerate(zip(*map(list, words), strict=True)):
        word = (document, *tokens[start:stop])
        distances[number] = start - last_start.get(word, start)
        last_start[word] = start
    # The earlier use must be out of the first token's window, and within the last token's reach.
    return words.at((distances - words.sizes >= window - 1) & (distances + words.sizes <= longest))


def _losses_by_length(
    model: Objective,
    text: RunningText,
    targets: TokenSpans,
    name: str,
    lengths: list[int],
    options: ContextOptions,
) -> _TargetSet:
    """All targets get the longest context.

    The default lengths below that are only plotted, so they are measured on fewer targets.
    """
    on_curve = targets if options.lengths else targets.at(slice(_CURVE_TARGETS))
    # Text that the model cannot reach changes nothing, so it is not asked again.
    reach = asking.text_tokens_per_window(model) + asking.memory_reach(model)
    answers = _ask_for_words(model, text, targets, min(lengths[-1], reach))
    longest = _word_losses(answers)
    by_length = {min(lengths[-1], reach): longest[: len(on_curve.starts)]}
    for length in {min(length, reach) for length in lengths} - by_length.keys():
        by_length[length] = _word_losses(_ask_for_words(model, text, on_curve, length))

    def conditions(some: TokenSpans, length: int) -> Conditions:
        asked = digest([text.id, some.starts.tolist()])
        return Conditions(asked, WORD, f"{length} tokens on one side", CHAIN_RULE)

    by_word, by_place = conditions(targets, lengths[-1]), TokenLosses.of(answers)
    start, inside = _BY_PLACE[name]
    part = _TargetSet(
        targets,
        {name: longest, start: by_place.first, inside: by_place.later},
        {name: by_word} | dict.fromkeys((start, inside), replace(by_word, unit=TOKEN)),
        {inside: by_place.later_counts},
    )
    for length in lengths:
        part.values[f"{name}_at_{length}"] = by_length[min(length, reach)]
        part.conditions[f"{name}_at_{length}"] = conditions(on_curve, length)
    return part


def _ask_for_words(
    model: Objective, text: RunningText, words: TokenSpans, length: int
) -> list[Answer]:
    answers = []
    for first in range(0, len(words.starts), _TARGETS_AT_ONCE):
        some = words.at(slice(first, first + _TARGETS_AT_ONCE))
        rows = [
            (text.read(start + 1 - length, stop), stop - start)
            for start, stop in zip(some.starts.tolist(), some.stops.tolist(), strict=True)
        ]
        answers += asking.ask_for_last_words(model, rows, length)
    return answers


def _word_losses(answers: list[Answer]) -> Values:
    return np.array([answer.loss for answer in answers])


def _copy_losses(
    model: Objective, text: RunningText, window: int, options: ContextOptions
) -> _TargetSet:
    """Each target in the middle of its passage, after that same passage or after another."""
    size = min(
        _LONGEST_COPY, max(window // 3, _SHORTEST_COPY), asking.text_tokens_per_window(model) // 2
    )
    words = text.whole_words()
    targets = sample_spans(words.at(words.sizes <= size // 2), min(options.targets, _COPY_TARGETS))
    leading = (size - targets.sizes + 1) // 2
    passages = [text.read(start, start + size) for start in targets.starts - leading]
    gaps = [range(size + at, size + at + n) for at, n in zip(leading, targets.sizes, strict=True)]

    def losses_after(firsts: list[asking.Tokens]) -> Values:
        questions = [
            [asking.question_about(model, np.concatenate([first, passage]), gap)]
            for first, passage, gap in zip(firsts, passages, gaps, strict=True)
        ]
        return _word_losses(asking.ask_by_chain_rule(model, questions))

    read, unread = losses_after(passages), losses_after(passages[1:] + passages[:1])
    values = {"copy_loss": read, "unread_loss": unread, "copy_gain": unread - read}
    context = f"{visible_sides(model)} in two passages of {size} tokens"
    conditions = Conditions(digest([text.id, options.targets]), WORD, context, CHAIN_RULE)
    return _TargetSet(targets, values, dict.fromkeys(values, conditions), {})


CONTEXT = EvalKind(
    {
        "loss": loss("next-word loss", "one word, given the text before it"),
        "recall_loss": loss("recall loss", "words that last stood beyond the window"),
        "copy_gain": Metric("copy gain", NATS, False, "the loss saved on a passage just read"),
        "word_start_loss": loss("word-start loss"),
        "word_inside_loss": loss("in-word loss"),
        "recall_start_loss": loss("word-start recall loss"),
        "recall_inside_loss": loss("in-word recall loss"),
        "copy_loss": loss("loss just read"),
        "unread_loss": loss("loss unread"),
        "loss_at_*": loss("loss at"),
        "recall_loss_at_*": loss("recall loss at"),
    },
    score_context,
    ContextOptions,
    reads="text",
    needs=("hide",),
    check=check_context,
    revision=2,
)
