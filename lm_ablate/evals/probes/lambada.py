"""Predicting the last word of a passage."""

from collections import Counter

import numpy as np

from lm_ablate.evals.material import Material, token_frequencies
from lm_ablate.evals.options import LambadaOptions
from lm_ablate.evals.outcome import Outcome
from lm_ablate.evals.probes import asking
from lm_ablate.evals.probes.asking import Question, Tokens
from lm_ablate.evals.probes.spelling import spelling_of
from lm_ablate.objectives.base import Objective
from lm_ablate.storage import digest


def score_lambada(model: Objective, options: LambadaOptions, material: Material) -> Outcome:
    """A word is right if each of its tokens is the likeliest one after those before it."""
    examples, tokenizer = material.examples, model.tokenizer
    passages = tokenizer.encode_batch([example.texts[0] for example in examples])
    words = [
        _last_word(tokens, len(tokenizer.encode(example.texts[0][: example.span[0]].rstrip())))
        for example, tokens in zip(examples, passages, strict=True)
    ]
    questions = [_questions(model, *each) for each in zip(passages, map(len, words), strict=True)]
    answers = asking.ask_in_turn(model, questions)
    guesses = [asking.in_lane_order(model, np.array(answer.guesses)) for answer in answers]
    unknown = tokenizer.unknown_ids()
    is_right = [
        np.array_equal(guess, word) and not np.isin(word, unknown).any()
        for guess, word in zip(guesses, words, strict=True)
    ]

    written = [example.answers[0] for example in examples]
    unigram = token_frequencies(np.concatenate(passages), tokenizer)
    spelling = spelling_of(tokenizer, written)
    notes = ["Reads backwards, so it sees none of the passage."] * asking.is_backward(model)
    return Outcome(
        ids=[example.id for example in examples],
        groups=[example.article for example in examples],
        predictions=[tokenizer.decode(guess.tolist()).strip() for guess in guesses],
        values={
            "accuracy": 100.0 * np.array(is_right),
            "loss": np.array([answer.loss for answer in answers]),
        },
        examples_id=material.examples_id,
        trivial={
            "accuracy": 100 * max(Counter(written).values()) / len(written),
            "loss": -float(unigram[np.concatenate(words)].sum() / len(words)),
        },
        notes=notes + spelling.notes,
        questions={"loss": digest([material.examples_id, spelling.id])},
    )


def _last_word(passage: Tokens, leading: int) -> Tokens:
    """A token that reaches back into the text before the word counts as the word's."""
    return passage[min(leading, len(passage) - 1) :]


def _questions(model: Objective, passage: Tokens, size: int) -> list[Question]:
    """One, unless the word takes more than half of a window."""
    text, word = passage, range(len(passage) - size, len(passage))
    if asking.is_backward(model) or not word.start:
        text = np.append(model.tokenizer.specials.eod, asking.in_lane_order(model, passage))
        word = range(1, 1 + size)
    step = max(asking.window_room(model) // 2, 1)
    parts = (word[at : at + step] for at in range(0, size, step))
    return [asking.question_about_the_end(model, text[: part.stop], len(part)) for part in parts]
