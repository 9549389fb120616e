"""The stages that read a task, and look for its text in the corpus."""

from dataclasses import replace

from lm_ablate.evals.data import overlap
from lm_ablate.evals.data.tasks import prepare_task
from lm_ablate.plan.stage import FORMAT, OVERLAP_FILE
from lm_ablate.stages.job import Job
from lm_ablate.storage import write_record
from lm_ablate.text.reading.sources import TASK_FILES
from lm_ablate.text.store import TokenStore


def read_task(job: Job) -> None:
    stage = job.stage
    path = stage.runtime["path"] or str(job.parent("files") / TASK_FILES)
    kind = job.eval_kind(stage.settings["kind"])
    data = replace(kind.data(**stage.settings["data"]), path=path)
    prepare_task(stage.runtime["name"], stage.settings["kind"], data, job.folder, kind)


def measure_overlap(job: Job) -> None:
    found = overlap.measure_overlap(TokenStore(job.parent("store")), job.parent("task"))
    write_record(job.folder / OVERLAP_FILE, found, FORMAT)
