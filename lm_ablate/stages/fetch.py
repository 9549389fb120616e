"""The stages that may need the network."""

from lm_ablate.errors import InputError
from lm_ablate.evals.data.task_files import fetch_task
from lm_ablate.models.files import load_any, save
from lm_ablate.stages.job import Job
from lm_ablate.text.reading.sources import TASK_FILES, write_builtin, write_dataset
from lm_ablate.training.progress import write_progress


def download(job: Job) -> None:
    def tell(share: float | None, bytes_fetched: int) -> None:
        write_progress(job.folder, share, None, bytes_fetched)

    if (corpus := job.stage.settings.get("corpus")) is None:
        runtime = job.stage.runtime
        data = job.eval_kind(runtime["kind"]).data(**runtime["data"])
        try:
            fetch_task(runtime["name"], data, job.folder / TASK_FILES, tell)
        except InputError as error:
            raise InputError(f"{error}{runtime['advice']}") from error
    elif "builtin" in corpus:
        write_builtin(job.folder, **corpus)
    else:
        write_dataset(job.folder, **corpus, tell=tell)


def import_model(job: Job) -> None:
    model = load_any(job.stage.runtime["pretrained"], job.inherited())
    save(model, job.folder)
