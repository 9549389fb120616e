"""The leak check: change one token of the text, and see which predictions move.

It trusts neither masks nor the objective's own account of its targets. A slot's target is the
token whose change alters its label.
"""

import graphlib
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lm_ablate.backbones.base import Problem
from lm_ablate.errors import InputError
from lm_ablate.inspection.routes import route_in_window, route_through_memory
from lm_ablate.inspection.specimen import make_specimen, other_token
from lm_ablate.objectives.base import Objective, Poser
from lm_ablate.objectives.parts.memory import LaneMemory
from lm_ablate.text.window import Window

_MOVED = 1e-6  # What a state cannot see leaves it bit for bit the same.


class LeakError(InputError):
    """A prediction can see what it is to predict."""


def check_objective(model: Objective, **layout: Any) -> None:
    """Raise a `LeakError` that names the target and the path, if the model can see its labels.

    `layout` changes the model's own, with the keywords of `CorpusDataModule`, as in
    `overlap=True`. The model is left alone: a small twin of it is what runs.
    """
    if not model.is_language_model:
        raise InputError(f"{type(model).__name__} has no context to leak, and cannot be checked.")
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        twin, lanes = make_specimen(model, replace(model.layout, **layout), Path(folder))
        windows = [lanes.window(0), lanes.window(1)]
        posers = [pose for _, pose in twin.posers()]
        for pose in posers:
            _require_repeatable(twin, pose, windows[0])
            _check_steps(twin, [pose], windows[:1])
        if twin.backbone.mem_len:
            for pair in product(posers, repeat=2):
                _check_steps(twin, pair, windows)
        if twin.can_hide:
            bare = replace(Window.plain(lanes.window(0).tokens[:2]), special=windows[0].special[:2])
            hidden = torch.zeros_like(bare.special).index_fill_(1, torch.arange(2, 5), True)
            _check_steps(twin, [lambda w: twin.hide(w, hidden & ~w.special)], [bare], "`hide`: ")
        _check_padding(twin, windows[0].tokens)


@dataclass
class _Run:
    problems: list[Problem]
    predictions: Tensor  # (rows, slots, width) in the last step

    @property
    def labels(self) -> Tensor:
        assert self.problems[-1].labels is not None
        return self.problems[-1].labels

    @property
    def weights(self) -> Tensor:
        assert self.problems[-1].weights is not None
        return self.problems[-1].weights


def _run(model: Objective, posers: Sequence[Poser], windows: Sequence[Window]) -> _Run:
    memory = LaneMemory()
    problems = [model.problem_for(w, pose) for pose, w in zip(posers, windows, strict=True)]
    return _Run(problems, [model(problem, memory) for problem in problems][-1].read)


def _changed(windows: Sequence[Window], position: int) -> list[Window]:
    """With each row's token at that position of the last window changed wherever it is."""
    if len(windows) > 1 and not windows[-1].first_part:  # They share text only by chance.
        return [*windows[:-1], *_changed(windows[-1:], position)]
    token, is_text = windows[-1].tokens[:, position, None], ~windows[-1].special[:, position, None]
    return [
        replace(w, tokens=torch.where((w.tokens == token) & is_text, other_token(token), w.tokens))
        for w in windows
    ]


def _check_steps(
    model: Objective, posers: Sequence[Poser], windows: Sequence[Window], where: str = ""
) -> None:
    base, last = _run(model, posers, windows), windows[-1]
    if not base.predictions.isfinite().all():
        raise InputError(f"{where}{type(model).__name__}'s states are NaN or infinite.")
    # (rows, slots, positions): whether the token there is a slot's label, and moves its prediction.
    is_label = torch.zeros(*base.labels.shape, last.length, dtype=torch.bool)
    moves = torch.zeros_like(is_label)
    for position in range(last.length):
        run = _run(model, posers, _changed(windows, position))
        if run.labels.shape == base.labels.shape:
            # An objective may choose its targets by what they are. Then the slots do not compare.
            is_alike = (run.weights == base.weights).all(1) & (
                (run.labels != base.labels).sum(1) <= 2
            )
            is_alike &= (last.tokens == last.tokens[:, position, None]).sum(1) == 1
            is_label[..., position] = (run.labels != base.labels) & is_alike[:, None]
            moves[..., position] = (run.predictions - base.predictions).abs().amax(-1) > _MOVED
    revealed = base.problems[-1].revealed
    is_label &= ((base.weights > 0) & (True if revealed is None else ~revealed))[..., None]

    name = type(model).__name__
    for row, slot, position in (is_label & moves).nonzero().tolist():
        alone = _run(model, posers, [*windows[:-1], _changed(windows, position)[-1]])
        if (alone.predictions - base.predictions)[row, slot].abs().max() > _MOVED:
            route = route_in_window(base.problems[-1], row, slot, position, last.tokens)
        else:
            earlier = int((windows[0].tokens[row] == last.tokens[row, position]).nonzero()[0])
            route = route_through_memory(base.problems[0], row, earlier)
        raise LeakError(
            f"{where}{name}'s prediction of the target at position {position} (of "
            f"{last.length}) depends on its own label: {route}."
        )
    for row in range(last.batch):
        if cycle := _cycle(is_label[row], moves[row]):
            raise LeakError(
                f"{where}{name}'s targets depend on each other's labels in a cycle, so their "
                f"losses add up to no likelihood: position {' is seen by '.join(map(str, cycle))}."
            )


def _cycle(is_label: Tensor, moves: Tensor) -> list[int]:
    targets = is_label.any(0)
    sees = {
        p: (moves[s] & targets).nonzero()[:, 0].tolist() for s, p in is_label.nonzero().tolist()
    }
    try:
        graphlib.TopologicalSorter(sees).prepare()
    except graphlib.CycleError as error:
        return list(error.args[1])
    return []


def _check_padding(model: Objective, tokens: Tensor) -> None:
    for side, pads in (("leading", slice(0, 2)), ("trailing", slice(-2, None))):
        padding = torch.zeros_like(tokens, dtype=torch.bool)
        padding[:, pads] = True
        inputs = (tokens, torch.where(padding, other_token(tokens), tokens))
        before, after = (model.encode(each, None, padding) for each in inputs)
        if len(moved := (((after - before).abs().amax(-1) > _MOVED) & ~padding).nonzero()):
            raise LeakError(
                f"In fine-tuning, the state at position {int(moved[0, 1])} depends on {side} "
                f"padding: {type(model).__name__}.reading or {type(model.backbone).__name__} "
                "ignores `padding`."
            )


def _require_repeatable(model: Objective, pose: Poser, window: Window) -> None:
    first, second = (vars(pose(window)) for _ in range(2))
    if any(isinstance(x, Tensor) and not x.equal(second[name]) for name, x in first.items()):
        raise InputError(
            f"{type(model).__name__}.pose gives two problems for one window. Take its chance from "
            "`window.random`, so that runs resume exactly and can be checked."
        )
