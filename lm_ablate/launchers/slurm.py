"""A Slurm cluster."""

from dataclasses import dataclass, field
from typing import ClassVar

from lm_ablate.errors import raise_problems
from lm_ablate.launchers.base import Launcher, Work
from lm_ablate.plan.stage import NEEDS_NETWORK
from lm_ablate.settings import Count, Positive, Whole


@dataclass
class Resources:
    """For one process: `launcher.prepare.*`, `launcher.pretrain.*` and `launcher.finetune.*`."""

    minutes: Count = 240
    cpus: Count = 2
    memory_gb: Positive = 8
    partition: str | None = None
    constraint: str | None = None
    gpu_type: str | None = None


@dataclass
class SlurmLauncher(Launcher):
    account: str | None = None
    partition: str | None = None
    qos: str | None = None
    setup: list[str] = field(default_factory=list)
    max_jobs: Count = 64
    max_restarts: Whole = 20
    warning_seconds: Count = 180
    prepare: Resources = field(default_factory=Resources)
    pretrain: Resources = field(default_factory=Resources)
    finetune: Resources = field(default_factory=Resources)

    spans_nodes: ClassVar[bool] = True

    def launch(self, work: Work) -> str:
        from lm_ablate.launchers.slurm_arrays import submit

        # Compute nodes may have no network, and a bad file is best found while the user watches.
        if early := [stage for stage in work.stages if stage.kind in (*NEEDS_NETWORK, "task")]:
            work.run(early)
        raise_problems(
            each["cause"]
            if each["fault"] == "input"
            else "{label}: {cause} (see {log})".format(**each)
            for each in work.failures.values()
        )
        return submit(self, work)
