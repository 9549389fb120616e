"""This machine: a stage on each core, or on each GPU if there are any."""

from dataclasses import dataclass

from lm_ablate.errors import require_positive
from lm_ablate.launchers.base import Launcher, Work


@dataclass
class LocalLauncher(Launcher):
    jobs: int | None = None
    jobs_per_gpu: int = 1

    def __post_init__(self) -> None:
        require_positive("launcher.", self, "jobs", "jobs_per_gpu")

    def launch(self, work: Work) -> None:
        work.run(work.stages, self.jobs, self.jobs_per_gpu)
