"""The stage that trains what a ladder's rungs have in common: all but their cooldowns."""

import logging
from contextlib import suppress
from dataclasses import replace

import torch

from lm_ablate.models.building import count_steps
from lm_ablate.stages.job import Job
from lm_ablate.stages.pretrain import fork_step, last_fork, prepare_training
from lm_ablate.training.checkpoints import forks_in
from lm_ablate.training.fit import fit
from lm_ablate.training.journal import Diverged

log = logging.getLogger(__name__)


def grow_trunk(job: Job) -> None:
    """Leaves a fork for each rung. A rung that lacks its own goes on from an earlier one."""
    settings = job.stage.settings
    torch.manual_seed(settings["seed"])
    store, model = job.store(), job.new_model()
    assert store is not None
    lengths = [
        count_steps(model, settings | {"train.tokens": tokens}, job.stage.classes)
        for tokens in settings["budgets"]
    ]
    data, schedule = prepare_training(model, store, lengths[-1], job)
    earlier = forks_in(job.runs / path for path in job.stage.runtime["earlier"])
    wanted = {fork_step(model, steps) for steps in lengths}
    for file in (earlier[step] for step in wanted & earlier.keys() if job.rank == 0):
        with suppress(FileExistsError):
            (job.folder / file.name).hardlink_to(file)
    if missing := wanted - earlier.keys() - {0}:
        start = last_fork(earlier, min(missing))
        try:
            fit(
                model,
                data,
                replace(schedule, steps=max(missing), forks=missing, fork=start),
                job.runner(),
            )
        except Diverged as error:  # The rungs that end before that are sound.
            log.warning("The trunk ends early: %s.", error)
