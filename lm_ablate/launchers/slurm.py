"""A Slurm cluster."""

from dataclasses import dataclass, field
from typing import ClassVar

from lm_ablate.errors import raise_problems, require_positive
from lm_ablate.launchers.base import Launcher, Work
from lm_ablate.plan.stage import NEEDS_NETWORK


@dataclass
class Resources:
    """For one process: `launcher.prepare.*`, `launcher.pretrain.*` and `launcher.finetune.*`."""

    minutes: int = 240
    cpus: int = 2
    memory_gb: float = 8
    partition: str | None = None
    constraint: str | None = None
    gpu_type: str | None = None

    def __post_init__(self) -> None:
        require_positive("a launcher's ", self, "minutes", "cpus", "memory_gb")


@dataclass
class SlurmLauncher(Launcher):
    account: str | None = None
    partition: str | None = None
    qos: str | None = None
    setup: list[str] = field(default_factory=list)
    max_jobs: int = 64
    max_restarts: int = 20
    warning_seconds: int = 180
    prepare: Resources = field(default_factory=Resources)
    pretrain: Resources = field(default_factory=Resources)
    finetune: Resources = field(default_factory=Resources)

    spans_nodes: ClassVar[bool] = True

    def __post_init__(self) -> None:
        require_positive("launcher.", self, "max_jobs", "warning_seconds")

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
