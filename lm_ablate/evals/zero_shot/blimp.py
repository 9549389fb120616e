"""Minimal pairs, as in BLiMP and Zorro: does the acceptable sentence get the lower loss?"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lm_ablate.errors import InputError
from lm_ablate.evals.data.examples import Example, Reading
from lm_ablate.evals.data.groups import text_id
from lm_ablate.evals.data.readers.rows import Field, Row, Source
from lm_ablate.evals.eval_kind import EvalKind
from lm_ablate.evals.example_scores import ACCURACY_METRICS, accuracy_outcome
from lm_ablate.evals.material import Material
from lm_ablate.evals.metric import loss
from lm_ablate.evals.options import DelimitedData, EvalOptions, MetricNames, UnsplitData
from lm_ablate.evals.outcome import CHAIN_RULE, EXAMPLE, WHOLE_TEXT, Conditions, Outcome
from lm_ablate.evals.zero_shot.words import round_trip
from lm_ablate.objectives.base import Objective
from lm_ablate.objectives.scoring.asking import is_backward, needs_a_token_before
from lm_ablate.objectives.scoring.passages import (
    frame,
    longest_window,
    predicting,
    require_finite,
    start_token,
)
from lm_ablate.storage import digest
from lm_ablate.text.boundaries import BoundaryFinder

_GOOD = Field("", None, ("sentence_good", "good"))
_BAD = Field("", None, ("sentence_bad", "bad"))
_TOKENS_PER_BATCH = 2048
_PREDICTIONS = ("good", "bad", "tie")
_CHANCE = 50.0  # The accuracy of guessing.


@dataclass
class BlimpData(UnsplitData, DelimitedData):
    """Pairs of an acceptable sentence and an unacceptable one.

    Args:
        first: Reads text files with one sentence on each line, as Zorro's are, and says which
            sentence of a pair comes first. Without it, each row holds a pair, as in BLiMP.
    """

    first: Literal["good", "bad"] | None = None

    is_capped_evenly: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        demand = "be unset with `first`, which reads whole lines"
        self._require(not (self.first and self.delimiter), "delimiter", demand)


@dataclass
class BlimpOptions(EvalOptions, BlimpData):
    """Whether the acceptable sentence of each pair gets the lower loss.

    Args:
        metrics: The metrics that the report's table shows. There is also `loss`, which is that of
            the acceptable sentence.
        hide_rest_of_word: For a model that sees both sides, hides the later tokens of a word
            together with the scored one. `false` hides single tokens, as published leave-one-out
            scores do.
        half_for_ties: Scores a tie as 50%, which is what guessing gets. `false` counts it as wrong.
    """

    metrics: MetricNames = field(default_factory=lambda: ["accuracy"])
    hide_rest_of_word: bool = True
    half_for_ties: bool = True


def read_minimal_pairs(sources: dict[str, list[Source]], data: BlimpData) -> Reading:
    pairs = []
    for source in sources["test"]:
        file_name = source.name.partition(".")[0] if len(sources["test"]) > 1 else ""
        rows = _paired_lines(source, data.first) if data.first else _rows_of_pairs(source)
        for row in rows:
            texts = [row.text(column.within(row, source.key)) for column in (_GOOD, _BAD)]
            if not all(texts):
                raise row.error("a sentence is empty.")
            paradigm = row.optional_text("uid", "paradigm") or file_name or text_id(texts[0])
            pairs.append(Example("", texts, paradigm, paradigm, source.subset, label=0))
    return Reading({"test": pairs})


def _rows_of_pairs(source: Source) -> Iterator[Row]:
    if (rows := source.rows_if_any(_GOOD)) is None:
        advice = f"If each line is one sentence, set {source.key}.first to good or bad."
        raise _GOOD.absence(str(source.path), source.key, advice)
    return rows


def _paired_lines(source: Source, first: str) -> Iterator[Row]:
    lines = [(place, line) for place, line in source.lines() if line.strip()]
    if len(lines) % 2:
        raise InputError(f"{lines[-1][0]}: the file ends with a sentence that has no partner.")
    names = ("good", "bad") if first == "good" else ("bad", "good")
    for (place, one), (_, other) in zip(lines[::2], lines[1::2], strict=True):
        yield Row(place, dict(zip(names, (one, other), strict=True)))


def score_blimp(model: Objective, options: BlimpOptions, material: Material) -> Outcome:
    """`loss` is the acceptable sentence's."""
    pairs = material.examples
    sentences = [text for pair in pairs for text in pair.texts]
    good, bad = sentence_losses(model, sentences, options.hide_rest_of_word).view(-1, 2).unbind(1)
    is_tie = good == bad
    chosen = (good > bad).long().masked_fill(is_tie, _PREDICTIONS.index("tie"))
    outcome = accuracy_outcome(material.task, material.split, pairs, chosen, _PREDICTIONS)
    outcome.trivial = dict.fromkeys(outcome.trivial, _CHANCE)
    if options.half_for_ties:
        for values in outcome.values.values():
            values[is_tie.numpy()] += _CHANCE

    scorer = _scorer_name(model, options)
    ties = "" if options.half_for_ties else ", ties wrong"
    # A tokenizer that drops characters gets a lower loss, but no help in choosing a sentence.
    of_choices = Conditions(outcome.examples_id, EXAMPLE, WHOLE_TEXT, scorer + ties)
    as_read: object
    if model.sees_both_sides:  # A pseudo-likelihood depends on where the tokens are cut.
        as_read = [tokens.tolist() for tokens in model.tokenizer.encode_batch(sentences[::2])]
    else:
        as_read = round_trip(model.tokenizer, sentences[::2]).id
    of_loss = Conditions(digest([outcome.examples_id, as_read]), EXAMPLE, WHOLE_TEXT, scorer)
    outcome.conditions = dict.fromkeys(outcome.values, of_choices) | {"loss": of_loss}
    outcome.values["loss"] = good.numpy()
    outcome.details = {"scorer": scorer, "ties": int(is_tie.sum())}
    return outcome


def _scorer_name(model: Objective, options: BlimpOptions) -> str:
    if not model.sees_both_sides:
        return CHAIN_RULE
    return "leave-word-out" if options.hide_rest_of_word else "leave-one-out"


def sentence_losses(
    model: Objective, sentences: Sequence[str], hide_rest_of_word: bool = True
) -> Tensor:
    """Each sentence's loss in nats, summed over its tokens. Equal tokens get equal losses."""
    encoded = [tuple(ids.tolist()) for ids in model.tokenizer.encode_batch(sentences)]
    of_length = defaultdict(list)
    for ids, sentence in dict(zip(encoded, sentences, strict=True)).items():
        if not ids:
            raise InputError(f"The tokenizer leaves nothing of the sentence {sentence!r}.")
        of_length[len(ids)].append(ids)
    finder = BoundaryFinder(model.tokenizer) if hide_rest_of_word else None
    losses: dict[tuple[int, ...], float] = {}
    with predicting(model):
        for same_length in of_length.values():
            tokens = torch.tensor(same_length)
            if model.sees_both_sides:
                found = _leave_one_out(model, tokens, finder)
            else:
                found = _chain_rule(model, tokens)
            losses.update(zip(same_length, found.tolist(), strict=True))
    scores = torch.tensor([losses[ids] for ids in encoded], dtype=torch.float64)
    require_finite(scores)
    return scores


def _chain_rule(model: Objective, tokens: Tensor) -> Tensor:
    everything = torch.ones_like(tokens, dtype=torch.bool)
    return _summed_losses(
        model, tokens, everything, everything, starts_with_eod=start_token(model) is None
    )


def _leave_one_out(model: Objective, tokens: Tensor, finder: BoundaryFinder | None) -> Tensor:
    """With `finder`, what follows a token in its word is hidden too (Kauf and Ivanova, 2023)."""
    count, length = tokens.shape
    hidden = scored = torch.eye(length, dtype=torch.bool).repeat(count, 1)
    if finder:
        words = torch.tensor(np.stack([finder.starts(row)[0].cumsum() for row in tokens.numpy()]))
        is_same_word = words[:, :, None] == words[:, None]
        hidden = (is_same_word.tril() if is_backward(model) else is_same_word.triu()).flatten(0, 1)
    rows = tokens.repeat_interleave(length, 0)
    losses = _summed_losses(model, rows, hidden, scored, needs_a_token_before(model))
    return losses.view(count, length).sum(1)


def _summed_losses(
    model: Objective, tokens: Tensor, hidden: Tensor, scored: Tensor, starts_with_eod: bool
) -> Tensor:
    """(rows,) summed over the `scored` tokens, which are among the `hidden` ones."""
    if starts_with_eod:  # As in the corpus, the first token follows the end of a document.
        edge = (0, 1) if is_backward(model) else (1, 0)
        tokens = F.pad(tokens, edge, value=model.tokenizer.specials.eod)
        hidden, scored = F.pad(hidden, edge), F.pad(scored, edge)
    size = max(_TOKENS_PER_BATCH // tokens.shape[1], 1)
    longest, losses = longest_window(model), []
    for rows in torch.arange(len(tokens)).split(size):
        window, positions = frame(model, tokens[rows])
        if longest and window.length > longest:
            raise InputError(
                f"A sentence needs {window.length} positions, but the backbone has learned only "
                f"{longest}. Pre-train with a larger data.length."
            )
        asked, counted = torch.zeros_like(window.special), torch.zeros_like(window.special)
        asked[:, positions], counted[:, positions] = hidden[rows], scored[rows]
        problem = model.hide(window, asked)
        if not torch.equal(asked, counted):
            assert problem.targets is not None and problem.weights is not None
            problem.weights = problem.weights * counted.gather(1, problem.targets)
        problem = problem.to(model.device)
        losses.append(model.row_losses(problem, model(problem))["tokens"].cpu())
    return torch.cat(losses)


BLIMP = EvalKind(
    ACCURACY_METRICS | {"loss": loss()},
    score_blimp,
    BlimpOptions,
    reads="files",
    read=read_minimal_pairs,
    needs=("hide",),
)
