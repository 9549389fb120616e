"""The stages that come before training: each turns inputs into files in its folder."""

from dataclasses import replace
from pathlib import Path

from lm_ablate.errors import InputError
from lm_ablate.evals import heldout_text
from lm_ablate.evals.examples import TaskFolder
from lm_ablate.evals.task_files import fetch_task
from lm_ablate.evals.tasks import prepare_task
from lm_ablate.storage import write_record
from lm_ablate.study.blueprint import check_model
from lm_ablate.study.inspecting import judge_leaks
from lm_ablate.study.job import Job
from lm_ablate.study.stage import FORMAT, OVERLAP_FILE, Stage
from lm_ablate.text.collocations import find_phrases
from lm_ablate.text.corpus import Corpus
from lm_ablate.text.files import read_lines
from lm_ablate.text.lanes import Lanes
from lm_ablate.text.sources import TEXT_FILE, write_builtin, write_dataset
from lm_ablate.text.store import TokenStore, build_store
from lm_ablate.text.tokenizer import SentencePieceTokenizer, load_tokenizer
from lm_ablate.text.tokenizer_training import train_tokenizer
from lm_ablate.text.units import PhraseList
from lm_ablate.training import model_files

_TASK_FILES = "files"


def download(job: Job) -> None:
    if (corpus := job.stage.settings.get("corpus")) is None:
        runtime = job.stage.runtime
        data = job.eval_kind(runtime["kind"]).data(**runtime["data"])
        try:
            fetch_task(runtime["name"], data, job.folder / _TASK_FILES)
        except InputError as error:
            raise InputError(f"{error}{runtime['advice']}") from error
    elif "builtin" in corpus:
        write_builtin(job.folder, **corpus)
    else:
        write_dataset(job.folder, **corpus)


def import_model(job: Job) -> None:
    from lm_ablate.hf.importing import load_any

    model = load_any(job.stage.runtime["pretrained"])
    model_files.save(model, job.folder)


def read_task(job: Job) -> None:
    stage = job.stage
    path = stage.runtime["path"] or str(job.parent("files") / _TASK_FILES)
    kind = job.eval_kind(stage.settings["kind"])
    data = replace(kind.data(**stage.settings["data"]), path=path)
    prepare_task(stage.runtime["name"], stage.settings["kind"], data, job.folder, kind)


def read_text(job: Job) -> None:
    name, settings = job.stage.runtime["name"], job.stage.settings
    if settings:
        share = settings.get("validation_share", 0.0)
        heldout_text.write_given_text(name, _corpus(job.stage, job.runs), share, job.folder)
        return
    stores = job.stage.runtime["stores"]
    corpora = {repr(corpus := _corpus(store, job.runs)): corpus for store in stores}
    opened = [TokenStore(job.runs / store.path) for store in stores]
    heldout_text.write_unread_text(name, list(corpora.values()), opened, job.folder)


def make_tokenizer(job: Job) -> None:
    if training := job.stage.settings.get("training"):
        train_tokenizer(_corpus(job.stage, job.runs), **training).save(job.folder)
    else:
        SentencePieceTokenizer.from_file(Path(job.stage.inputs[0][0])).save(job.folder)


def make_store(job: Job) -> None:
    tokenizer = load_tokenizer(job.parent("tokenizer"))
    settings = job.stage.settings
    phrases = find_phrases(_corpus(job.stage, job.runs)) if settings.get("find_phrases") else []
    if "phrases" in settings:
        phrases += read_lines(Path(job.stage.inputs[-1][0]), "utf-8", None)
    listed = PhraseList(phrases) if phrases else None
    units = {"segment": settings.get("segment", False), "phrases": listed}
    build_store(_corpus(job.stage, job.runs), tokenizer, job.folder, settings["heldout"], **units)


def measure_overlap(job: Job) -> None:
    from lm_ablate.evals import overlap

    found = overlap.measure_overlap(TokenStore(job.parent("store")), job.parent("task"))
    write_record(job.folder / OVERLAP_FILE, found, FORMAT)


def check_arm(job: Job) -> None:
    """Try an arm against its real tokenizer and text, before any arm trains."""
    settings = job.stage.settings
    store = job.store()
    model = job.new_model()
    trains = "data.overlap" in settings
    own = {n: job.stage.classes.get(f"evals.{n}") for n in settings["evals"]}
    check_model(
        model, settings["train.batch"], settings["evals"], {n: c for n, c in own.items() if c}
    )
    for role in (role for role in job.stage.parents if role.startswith("evals.")):
        TaskFolder(job.parent(role)).require_examples("validation")  # To choose its rate on.
    if store and trains:
        text = store.split("train").sample(settings["corpus.tokens"], seed=0)
        lanes = Lanes(text, model.layout, settings["train.batch"])
        model.prepare_for(lanes)
        for _, pose in model.posers():
            pose(lanes.window(0, range(1)))
        for name in ("validation", "test"):
            Lanes.heldout(store.split(name), model.layout).window(0)
        judge_leaks(model, settings["expect_leak"])


def _corpus(stage: Stage, runs: Path) -> Corpus:
    files = [Path(file) for file, _ in stage.inputs][: len(stage.settings["files"] or ())]
    files += [runs / p / TEXT_FILE for role, p in stage.parents.items() if role.startswith("text")]
    return Corpus(files, **stage.settings["reading"])
