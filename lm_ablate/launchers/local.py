"""This machine: a stage on each core, or on each GPU if there are any."""

from dataclasses import dataclass

from lm_ablate.launchers.base import Launcher, Work
from lm_ablate.settings import Count


@dataclass
class LocalLauncher(Launcher):
    jobs: Count | None = None
    jobs_per_gpu: Count = 1

    def launch(self, work: Work) -> None:
        work.run(work.stages, self.jobs, self.jobs_per_gpu)
