"""What text further back is worth: to any token, to a word that returns, and for copying."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from lm_ablate.errors import InputError
from lm_ablate.evals.material import EncodedText, Material, token_frequencies
from lm_ablate.evals.options import ContextOptions
from lm_ablate.evals.outcome import Outcome
from lm_ablate.evals.probes import asking
from lm_ablate.evals.probes.asking import Tokens
from lm_ablate.objectives.base import Objective
from lm_ablate.storage import digest
from lm_ablate.text.encoding import WORD_START

Values = NDArray[np.float64]

_SHORTEST, _WINDOWS = 4, 4
_LONGEST_COPY, _SHORTEST_COPY = 40, 2
_TARGETS_AT_ONCE = 2048


def check_context(model: Objective, options: ContextOptions) -> None:
    if (room := asking.window_room(model)) < 2 * _SHORTEST_COPY:
        raise InputError(f"it needs windows of {2 * _SHORTEST_COPY} tokens of text, not {room}.")


def context_lengths(options: ContextOptions, window: int) -> list[int]:
    """Each counts the target too."""
    if options.lengths:
        return sorted(set(options.lengths))
    doubling = (_SHORTEST << power for power in range(window.bit_length()))
    beyond = {window, window * 3 // 2, 2 * window, _WINDOWS * window}
    return sorted({length for length in doubling if length < window} | beyond)


def score_context(model: Objective, options: ContextOptions, material: Material) -> Outcome:
    """Its examples are three sets of targets in turn, and each metric is on one of them."""
    window = options.window or model.layout.length
    lengths = context_lengths(options, window)
    text = _Lane(model, EncodedText([e.texts[0] for e in material.examples], model.tokenizer))
    is_text = text.tokens != model.tokenizer.specials.eod
    nearest, furthest = text.distances_to_last_use()
    returning = _drawn(is_text & (nearest >= window) & (furthest < lengths[-1]), options.targets)
    anywhere = _drawn(is_text, options.targets)
    copied = min(_LONGEST_COPY, max(window // 3, _SHORTEST_COPY), asking.window_room(model) // 2)

    def curve(name: str, targets: Tokens) -> dict[str, Values]:
        losses = _losses_by_length(model, text, targets, lengths)
        return {name: losses[-1]} | {f"{name}_at_{n}": losses[i] for i, n in enumerate(lengths)}

    parts = [  # The targets, their values, and what else makes the question.
        (anywhere, curve("loss", anywhere), None),
        (returning, curve("recall_loss", returning), None),
        (anywhere, _copying(model, text, anywhere, copied), copied),
    ]
    targets = np.concatenate([each for each, _, _ in parts])
    values, questions, first = {}, {}, 0
    for some, found, setting in parts:
        for metric, losses in found.items():
            values[metric] = np.full(len(targets), np.nan)
            values[metric][first : first + len(some)] = losses
            questions[metric] = digest([text.id, some.tolist(), setting])
        first += len(some)

    unigram = -token_frequencies(text.tokens, model.tokenizer)[text.tokens]
    trivial = {"loss": float(unigram[anywhere].mean()), "copy_gain": 0.0}
    trivial |= {"recall_loss": float(unigram[returning].mean())} if len(returning) else {}
    notes = [
        f"Targets have up to {lengths[-1] - 1:,} tokens before them. Those of the recall loss, "
        f"{len(returning):,} in all, are of words that last stood beyond a window of {window}."
    ]
    return Outcome(
        ids=[str(target) for target in targets],
        groups=[str(document) for document in text.documents[targets]],
        predictions=[""] * len(targets),
        values=values,
        examples_id=digest(questions),
        trivial=trivial,
        notes=notes + ["Reads backwards, so its context is the text after."] * text.is_backward,
        details={"window": window, "copied": copied},
        questions=questions,
    )


class _Lane:
    """The whole text in the order in which the model reads."""

    def __init__(self, model: Objective, text: EncodedText) -> None:
        self.is_backward, self._edge = asking.is_backward(model), model.tokenizer.specials.eod
        self.tokens = asking.in_lane_order(model, text.tokens)
        self.documents = asking.in_lane_order(model, text.documents(np.arange(text.size)))
        edges = np.append(np.flatnonzero(text.flags & WORD_START), text.size)
        self._word_edges = text.size - edges[::-1] if self.is_backward else edges
        self.id = digest([self.tokens.tolist(), self.is_backward])

    def read(self, stops: Tokens, length: int) -> Tokens:
        """(len(stops), length). Beyond the text there are only ends of documents."""
        at = stops[:, None] - np.arange(length, 0, -1)
        is_inside = (at >= 0) & (at < len(self.tokens))
        return np.where(is_inside, self.tokens[at.clip(0, len(self.tokens) - 1)], self._edge)

    def distances_to_last_use(self) -> tuple[Tokens, Tokens]:
        """From each token back to the end and the start of its word's last use in the document.

        Both are 0 for a word that is new.
        """
        tokens = self.tokens.tolist()
        seen: dict[tuple[int, ...], tuple[int, int]] = {}
        earlier = np.arange(len(tokens)).repeat(2).reshape(-1, 2)
        for start, stop in pairwise(self._word_edges.tolist()):
            word = (self.documents[start], *tokens[start:stop])
            if word in seen:
                earlier[start:stop] = seen[word]
            seen[word] = stop - 1, start
        nearest, furthest = np.arange(len(tokens)) - earlier.T
        return nearest, furthest


def _drawn(is_eligible: NDArray[np.bool_], count: int) -> Tokens:
    """They depend on the text alone, so every arm and seed is asked for the same."""
    return np.sort(np.random.default_rng(0).permutation(np.flatnonzero(is_eligible))[:count])


def _losses_by_length(
    model: Objective, text: _Lane, targets: Tokens, lengths: list[int]
) -> list[Values]:
    """Text that the model cannot reach changes nothing, so it is not asked again."""
    reach = asking.window_room(model) + asking.memory_reach(model)
    found: dict[int, list[float]] = {min(length, reach): [] for length in lengths}
    for length, losses in found.items():
        for first in range(0, len(targets), _TARGETS_AT_ONCE):
            rows = text.read(targets[first : first + _TARGETS_AT_ONCE] + 1, length)
            questions = [asking.question_about_the_end(model, row, 1) for row in rows]
            losses += [answer.loss for answer in asking.ask(model, questions)]
    return [np.array(found[min(length, reach)]) for length in lengths]


def _copying(model: Objective, text: _Lane, targets: Tokens, size: int) -> dict[str, Values]:
    """Each target in the middle of its passage, after that same passage or after another."""
    passages = text.read(targets + size - size // 2, size)
    others = np.roll(passages, len(passages) // 2, 0)
    target = range(size + size // 2, size + size // 2 + 1)

    def losses_after(first: Tokens) -> Values:
        rows = np.concatenate([first, passages], 1)
        answers = asking.ask(model, [asking.question_about(model, row, target) for row in rows])
        return np.array([answer.loss for answer in answers])

    read, unread = losses_after(passages), losses_after(others)
    return {"copy_loss": read, "unread_loss": unread, "copy_gain": unread - read}
