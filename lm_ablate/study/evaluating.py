"""The stage that scores one model on one eval."""

import math
from dataclasses import asdict
from typing import Any

import numpy as np

from lm_ablate.evals.cloze import score_cloze
from lm_ablate.evals.finetune import FineTuning
from lm_ablate.evals.heldout import score_heldout
from lm_ablate.evals.options import (
    KINDS,
    BlimpOptions,
    ClozeOptions,
    EvalOptions,
    HeldoutOptions,
    PlantedOptions,
    WordsimOptions,
)
from lm_ablate.evals.outcome import Outcome
from lm_ablate.evals.perturbation import score_mask_shift, score_reach
from lm_ablate.evals.planted import score_planted
from lm_ablate.objectives.base import Objective
from lm_ablate.storage import write_record
from lm_ablate.study.job import Job
from lm_ablate.study.pretraining import snapshot_folder
from lm_ablate.study.search import as_cost
from lm_ablate.text.store import Split
from lm_ablate.training import progress
from lm_ablate.training.fit import Schedule, fit
from lm_ablate.training.journal import Diverged
from lm_ablate.training.model_files import load


def evaluate(job: Job) -> None:
    settings = job.stage.settings
    classes = [each.load() for each in job.stage.classes.values()]
    model = load(snapshot_folder(job.parent("model"), settings["at"]), classes)
    values, split = dict(settings["options"]), settings["split"]
    if "seeds" in settings:
        values["micro_batch"] = job.stage.runtime["micro_batch"]
    options = KINDS[values["kind"]](**values)
    if options.is_zero_shot:
        model.to(job.runner().device)
    if store := job.store():
        outcome = _score_on_the_corpus(model, options, store.split(split))
    elif isinstance(options, BlimpOptions):
        from lm_ablate.evals.blimp import score_blimp

        outcome = score_blimp(model, options, job.parent("task"), split)
    elif isinstance(options, WordsimOptions):
        from lm_ablate.evals.wordsim import score_wordsim

        outcome = score_wordsim(model, options, job.parent("task"), split)
    else:
        outcome = _finetune(model, options, job)
    # An outcome takes NaN for an absent example, so an overflow must not get that far.
    if "loss" in outcome.values and not all(np.isfinite(v).all() for v in outcome.values.values()):
        raise Diverged("the model's loss is NaN or infinite")
    outcome.save(job.folder)


def _score_on_the_corpus(model: Objective, options: EvalOptions, text: Split) -> Outcome:
    if isinstance(options, HeldoutOptions):
        return score_heldout(model, options, text)
    if isinstance(options, ClozeOptions):
        return score_cloze(model, options, text)
    if isinstance(options, PlantedOptions):
        return score_planted(model, options, text)
    return (score_reach if options.kind == "reach" else score_mask_shift)(model, text)


def _finetune(model: Objective, options: Any, job: Job) -> Outcome:
    settings, runner = job.stage.settings, job.runner()
    seed = int(np.random.SeedSequence(settings["seeds"]).generate_state(1)[0])
    tuning = FineTuning(model, options, job.parent("task"), seed, job.task())

    def validate() -> float:
        score = tuning.outcome("validation").scores()[settings["metric"]]
        return math.inf if score is None else as_cost(settings["metric"], score)

    schedule = Schedule(
        tuning.steps,
        tuning.accumulation,
        tag_prefix=f"{job.stage.runtime['name']}/",
        validate=validate,
        validations=settings.get("validations", 0),
        prune_against=settings.get("prune_against", ()),
    )
    history = fit(tuning.module, tuning.loader, schedule, runner)
    write_record(job.folder / progress.TRAINING_FILE, asdict(history), progress.FORMAT)
    tuning.module.to(runner.device)  # Lightning hands it back on the CPU.
    return tuning.outcome(settings["split"])
