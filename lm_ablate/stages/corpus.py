"""The stages that read a corpus: the tokenizer, the token store and the held-out text."""

from dataclasses import replace
from pathlib import Path

from lm_ablate.evals.data import heldout_text
from lm_ablate.plan.stage import Stage
from lm_ablate.stages.job import Job
from lm_ablate.text.collocations import find_phrases
from lm_ablate.text.reading.corpus import Corpus
from lm_ablate.text.reading.files import read_lines
from lm_ablate.text.reading.sources import TEXT_FILE
from lm_ablate.text.store import TokenStore, build_store
from lm_ablate.text.tokenizers.base import SentencePieceTokenizer, load_tokenizer
from lm_ablate.text.tokenizers.training import train_tokenizer
from lm_ablate.text.units import PhraseList
from lm_ablate.training.machine import usable_cores

_MOST_WORKERS = 8  # About as many as one reader keeps busy.


def read_text(job: Job) -> None:
    name, settings = job.stage.runtime["name"], job.stage.settings
    if settings:
        share = settings.get("validation_share", 0.0)
        heldout_text.write_given_text(name, _corpus(job.stage, job.runs), share, job.folder)
        return
    stores = job.stage.runtime["stores"]
    corpora = {repr(corpus := _corpus(store, job.runs)): corpus for store in stores}
    opened = [TokenStore(job.runs / store.path) for store in stores]
    heldout_text.write_unread_text(name, list(corpora.values()), opened, job.folder, _workers())


def make_tokenizer(job: Job) -> None:
    if training := job.stage.settings.get("training"):
        train_tokenizer(_corpus(job.stage, job.runs), **training, workers=_workers()).save(
            job.folder
        )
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
    corpus = _corpus(job.stage, job.runs)
    numbers = settings.get("sources", [0] * len(corpus.files))
    first, *others = (
        replace(
            corpus, files=[file for file, n in zip(corpus.files, numbers, strict=True) if n == own]
        )
        for own in range(max(numbers) + 1)
    )
    build_store(
        first,
        tokenizer,
        job.folder,
        settings["heldout"],
        others=others,
        **units,
        workers=_workers(),
        resumes=True,
    )


def _workers() -> int:
    return min(usable_cores(), _MOST_WORKERS)


def _corpus(stage: Stage, runs: Path) -> Corpus:
    files = [Path(file) for file, _ in stage.inputs][: len(stage.settings["files"] or ())]
    files += [runs / p / TEXT_FILE for role, p in stage.parents.items() if role.startswith("text")]
    return Corpus(files, **stage.settings["reading"])
