"""Filling a gap in the middle of held-out passages: one problem that every objective can face."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lm_ablate.backbones.base import Memory
from lm_ablate.errors import InputError
from lm_ablate.evals.options import ClozeOptions
from lm_ablate.evals.outcome import Outcome
from lm_ablate.evals.passages import frame, predicting
from lm_ablate.objectives.base import Objective
from lm_ablate.objectives.problems import make_problem
from lm_ablate.storage import digest
from lm_ablate.text.store import Split
from lm_ablate.text.stream import Indices, Stream
from lm_ablate.text.window import Window

SPAN = 3
_TOKENS_AT_ONCE = 4096


def check_cloze(model: Objective, options: ClozeOptions) -> None:
    if options.length < 2 * SPAN + 2:
        raise InputError(f"length must be at least {2 * SPAN + 2}.")
    limit = model.backbone.longest_input()
    needed = options.length + 2 * (model.layout.segments == 2)
    if limit is not None and needed > limit:
        raise InputError(
            f"length {options.length} needs {needed} positions, and pre-training reaches {limit}."
        )


def score_cloze(model: Objective, options: ClozeOptions, split: Split) -> Outcome:
    stream = Stream(split)
    gaps = choose_gaps(stream, options.passages, split.store.tokenizer.specials.eod)
    middle = options.length // 2
    uses_memory = options.memory and model.backbone.mem_len > 0
    guesses, losses, span_losses = [], [], []
    size = max(_TOKENS_AT_ONCE // options.length, 1)
    for first in range(0, len(gaps), size):
        positions = gaps[first : first + size, None] - middle + np.arange(options.length)
        window, places = frame(model, _read(stream, positions))
        with predicting(model):
            memory = _remember(model, stream, positions) if uses_memory else None
            logits, loss = _fill(model, window, places[middle : middle + 1], memory)
            span_losses += _fill(model, window, places[middle : middle + SPAN], memory)[1].tolist()
        guesses += logits[:, 0].argmax(-1).tolist()
        losses += loss.tolist()

    spans = stream.read(gaps[:, None] + np.arange(SPAN))[0]
    unigram = split.store.unigram_log_probabilities()
    pieces = model.tokenizer.pieces()
    return Outcome(
        ids=[str(gap) for gap in gaps],
        groups=[str(document) for document in stream.documents(gaps)],
        predictions=[pieces[guess] if guess < len(pieces) else "" for guess in guesses],
        values={
            "accuracy": 100.0 * (np.array(guesses) == spans[:, 0]),
            "loss": np.array(losses),
            "span_loss": np.array(span_losses),
        },
        examples_id=digest([gaps.tolist(), spans.tolist()]),
        trivial={
            "accuracy": 100 * float(np.mean(spans[:, 0] == unigram.argmax())),
            "loss": -float(unigram[spans[:, 0]].mean()),
            "span_loss": -float(unigram[spans].sum(1).mean()),
        },
        notes=[] if model.sees_both_sides else ["Sees the text on one side of the gap only."],
        details={"memory": uses_memory},
    )


def choose_gaps(stream: Stream, count: int, end_of_document: int) -> Indices:
    """They depend on the text alone, so every arm and seed is asked for the same tokens."""
    starts = stream.size - SPAN + 1
    drawn = np.random.default_rng(0).choice(starts, min(2 * count, starts), replace=False)
    spans = stream.read(drawn[:, None] + np.arange(SPAN))[0]
    return np.sort(drawn[(spans != end_of_document).all(1)][:count])


def _read(stream: Stream, positions: Indices) -> Tensor:
    """Passages run on over document ends, as windows do. Beyond the text there are only ends."""
    is_inside = (positions >= 0) & (positions < stream.size)
    return torch.from_numpy(stream.read(np.where(is_inside, positions, stream.size - 1))[0])


def _remember(model: Objective, stream: Stream, positions: Indices) -> Memory | None:
    """Read the text that precedes each passage in its lane."""
    # A recurrent state has no length, and gets as much text as a window holds.
    reach = model.layout.length if model.backbone.is_sequential else model.backbone.mem_len
    steps = np.arange(reach, 0, -1)
    is_backward = model.layout.direction == "backward"
    before = positions[:, -1:] + steps if is_backward else positions[:, :1] - steps
    window = Window.of(_read(stream, before))
    window.reversed.fill_(is_backward)
    is_causal = model.reading(window.tokens, None, None).causal or not model.reads_both_sides
    problem = make_problem(window, window.special, "content", causal=is_causal)
    memory: Memory | None = model.backbone(problem.to(model.device)).memory
    return memory


def _fill(
    model: Objective, window: Window, places: Tensor, memory: Memory | None
) -> tuple[Tensor, Tensor]:
    """Logits (batch, places, vocabulary) and the joint loss (batch,) of the hidden tokens."""
    hidden = torch.zeros_like(window.special).index_fill_(1, places, True)
    problem = model.hide(window, hidden).to(model.device)
    assert problem.labels is not None and problem.weights is not None
    logits = model.logits(model.backbone(problem, memory).read).float()
    losses = F.cross_entropy(logits.flatten(0, 1), problem.labels.flatten(), reduction="none")
    return logits, (losses.view_as(problem.weights) * problem.weights).sum(1)
