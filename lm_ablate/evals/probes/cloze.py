"""Filling a gap in the middle of held-out passages: one problem that every objective can face."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lm_ablate.backbones.base import Memory
from lm_ablate.errors import InputError
from lm_ablate.evals.material import EncodedText, Material
from lm_ablate.evals.options import ClozeOptions
from lm_ablate.evals.outcome import Outcome
from lm_ablate.evals.probes.asking import is_backward, predicts_in_turn, remember
from lm_ablate.evals.probes.passages import frame, longest_window, predicting, require_finite
from lm_ablate.objectives.base import Objective
from lm_ablate.storage import digest
from lm_ablate.text.encoding import WORD_START
from lm_ablate.text.stream import Indices, Stream
from lm_ablate.text.window import Window

Text = Stream | EncodedText

SPAN = 3
_TOKENS_AT_ONCE = 4096


def check_cloze(model: Objective, options: ClozeOptions) -> None:
    if options.length < 2 * SPAN + 2:
        raise InputError(f"length must be at least {2 * SPAN + 2}.")
    limit = longest_window(model)
    needed = options.length + 2 * (model.layout.segments == 2)
    if limit is not None and needed > limit:
        raise InputError(
            f"length {options.length} needs {needed} positions, and pre-training reaches {limit}."
        )


def score_cloze(model: Objective, options: ClozeOptions, material: Material) -> Outcome:
    stream, unigram = material.stream(model.tokenizer)
    gaps = choose_gaps(stream, options.passages, model.tokenizer.specials.eod)
    if not len(gaps):
        raise InputError(f"The held-out text has no document of {SPAN} tokens or more.")
    middle = options.length // 2
    uses_memory = options.memory and model.backbone.mem_len > 0
    is_in_turn = predicts_in_turn(model)
    guesses: list[int] = []
    found = []
    size = max(_TOKENS_AT_ONCE // options.length, 1)
    for first in range(0, len(gaps), size):
        positions = gaps[first : first + size, None] - middle + np.arange(options.length)
        window, places = frame(model, _read(stream, positions))
        span = places[middle : middle + SPAN]
        with predicting(model):
            memory = _remember(model, stream, positions) if uses_memory else None
            logits, alone = _fill(model, window, span[:1], memory)
            at_once = chained = _fill(model, window, span, memory)[1]
            if not is_in_turn:
                later = [_fill(model, window, span[n:], memory)[1][:, :1] for n in range(1, SPAN)]
                chained = torch.cat([at_once[:, :1], *later], 1)
        guesses += logits[:, 0].argmax(-1).tolist()
        found.append(torch.stack([each.sum(1) for each in (alone, at_once, chained)], 1).cpu())
    require_finite(stacked := torch.cat(found))
    losses, span_losses, chain_losses = stacked.double().numpy().T

    spans, flags = stream.read(gaps[:, None] + np.arange(SPAN))
    starts_word = flags[:, 0] & WORD_START > 0
    parts = {"word_start_loss": starts_word, "word_inside_loss": ~starts_word}
    examples_id, pieces = digest([gaps.tolist(), spans.tolist()]), model.tokenizer.pieces()
    of_tokens, of_spans = -unigram[spans[:, 0]], -float(unigram[spans].sum(1).mean())
    return Outcome(
        ids=[str(gap) for gap in gaps],
        groups=[str(document) for document in stream.documents(gaps)],
        predictions=[pieces[guess] if guess < len(pieces) else "" for guess in guesses],
        values={
            "accuracy": 100.0 * (np.array(guesses) == spans[:, 0]),
            "loss": losses,
            "span_loss": span_losses,
            "chain_loss": chain_losses,
        }
        | {name: np.where(part, losses, np.nan) for name, part in parts.items()},
        examples_id=examples_id,
        trivial={
            "accuracy": 100 * float(np.mean(spans[:, 0] == unigram.argmax())),
            "loss": float(of_tokens.mean()),
            "span_loss": of_spans,
            "chain_loss": of_spans,
        }
        | {name: float(of_tokens[part].mean()) for name, part in parts.items() if part.any()},
        notes=[] if model.sees_both_sides else ["Sees the text on one side of the gap only."],
        details={"memory": uses_memory},
        # Arms that segment Chinese find other words in the same tokens.
        questions=dict.fromkeys(parts, digest([examples_id, starts_word.tolist()])),
        scorers={"span_loss": "in turn" if is_in_turn else "independent"},
    )


def choose_gaps(stream: Text, count: int, end_of_document: int) -> Indices:
    """They depend on the text alone, so every arm and seed is asked for the same tokens."""
    starts = max(stream.size - SPAN + 1, 0)
    drawn = np.random.default_rng(0).choice(starts, min(2 * count, starts), replace=False)
    spans = stream.read(drawn[:, None] + np.arange(SPAN))[0]
    return np.sort(drawn[(spans != end_of_document).all(1)][:count])


def _read(stream: Text, positions: Indices) -> Tensor:
    """Passages run on over document ends, as windows do. Beyond the text there are only ends."""
    is_inside = (positions >= 0) & (positions < stream.size)
    return torch.from_numpy(stream.read(np.where(is_inside, positions, stream.size - 1))[0])


def _remember(model: Objective, stream: Text, positions: Indices) -> Memory | None:
    """Read the text that precedes each passage in its lane."""
    # A recurrent state has no length, and gets as much text as a window holds.
    reach = model.layout.length if model.backbone.is_sequential else model.backbone.mem_len
    steps = np.arange(reach, 0, -1)
    before = positions[:, -1:] + steps if is_backward(model) else positions[:, :1] - steps
    return remember(model, _read(stream, before), reach)


def _fill(
    model: Objective, window: Window, places: Tensor, memory: Memory | None
) -> tuple[Tensor, Tensor]:
    """Logits (batch, places, vocabulary), and the losses (batch, places) in the order given."""
    hidden = torch.zeros_like(window.special).index_fill_(1, places, True)
    problem = model.hide(window, hidden).to(model.device)
    assert problem.labels is not None and problem.weights is not None
    logits = model.logits(model.backbone(problem, memory).read).float()
    losses = F.cross_entropy(logits.flatten(0, 1), problem.labels.flatten(), reduction="none")
    losses = losses.view_as(problem.weights) * problem.weights
    if problem.targets is None:  # A problem made by hand, whose slots are in the lane's order.
        return logits, losses[:, places.argsort().argsort()]
    at_place = problem.targets[..., None] == places.to(model.device)
    return logits, (losses[..., None] * at_place).sum(1)
