"""How long a plan's fine-tunings are, and which have too few steps to learn from."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import mean
from typing import Any, NamedTuple

from lm_ablate.config.study import Arm
from lm_ablate.evals.data.examples import Example, TaskFolder
from lm_ablate.evals.data.tasks import divide_task, read_task
from lm_ablate.evals.options import FEWEST_STEPS, SpanOptions
from lm_ablate.plan.graph import Plan
from lm_ablate.plan.stage import StageFolder

_CHARACTERS_PER_TOKEN = 3.5  # No tokenizer has been trained yet.
_OPTIONS = 4  # Of a multiple choice, each a row of its own.


class Length(NamedTuple):
    steps: int  # At one rate.
    tokens: float  # At all of them.


def finetuning_lengths(plan: Plan) -> dict[tuple[str, str], Length]:
    """By arm and eval, where they can be known."""
    lengths = {}
    read: dict[str, Sequence[Example] | None] = {}  # By the task's stage.
    for arm in plan.study.arms:
        for name in filter(arm.is_finetuned_on, arm.evals):
            options: Any = arm.options_of(name)
            if (path := plan.task(arm, name)["task"]) not in read:
                read[path] = _training_examples(plan, arm, name, path)
            count = _items(examples := read[path], options)
            steps = options.steps if count is None else options.steps_over(count)
            row = options.length
            if examples:
                characters = (sum(map(len, each.texts)) for each in examples[:1000])
                row = mean(min(each / _CHARACTERS_PER_TOKEN, row) for each in characters)
            rows = options.batch * (_OPTIONS if options.kind == "choice" else 1)
            if steps:
                lengths[arm.label, name] = Length(steps, steps * rows * row * len(options.rates))
    return lengths


def short_finetuning_warnings(plan: Plan, lengths: dict[tuple[str, str], Length]) -> list[str]:
    arms: dict[tuple[str, int], list[str]] = defaultdict(list)
    for (arm, name), length in lengths.items():
        if length.steps < FEWEST_STEPS:
            arms[name, length.steps].append(arm)
    return [
        f"Warning: {name} gets about {steps} fine-tuning step(s)"
        + ("" if len(names) == len(plan.study.arms) else f" in {', '.join(names)}")
        + f", and under {FEWEST_STEPS} are too few to learn from. Raise evals.{name}.epochs or "
        f"evals.{name}.train_examples."
        for (name, steps), names in arms.items()
    ]


def _training_examples(plan: Plan, arm: Arm, name: str, path: str) -> Sequence[Example] | None:
    """None if they are still to be downloaded."""
    if (folder := StageFolder(plan.study.runs, path)).is_done:
        return TaskFolder(folder.folder).examples("train")
    options: Any = arm.options_of(name)
    if not options.path:
        return None
    reading = read_task(name, options.kind, options, arm.kind_of(name))
    return divide_task(name, reading, options)[0]["train"]


def _items(examples: Sequence[Example] | None, options: Any) -> int | None:
    if examples is None:
        return min(filter(None, [options.train_examples, options.published_train]), default=None)
    if not isinstance(options, SpanOptions):
        return len(examples)
    room = options.length - options.question_tokens
    beyond = (len(example.texts[0]) / _CHARACTERS_PER_TOKEN - room for example in examples)
    return sum(1 + math.ceil(max(tokens, 0) / options.window_step) for tokens in beyond)
