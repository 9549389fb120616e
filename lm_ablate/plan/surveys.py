"""Looking into input files while planning: which mends they need, and what to warn of."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from lm_ablate.evals.options import TaskData
from lm_ablate.plan.fingerprints import Fingerprints
from lm_ablate.plan.keys import stage_key
from lm_ablate.plan.stage import Stage, result_of
from lm_ablate.text.reading.corpus import Corpus
from lm_ablate.text.reading.files import is_default
from lm_ablate.text.reading.mends import REASONS
from lm_ablate.text.reading.sentences import split_sentences
from lm_ablate.text.reading.sources import TEXT_FILE
from lm_ablate.text.reading.survey import Survey, sample_of, survey, with_mends

_MENDED_KINDS = ("classification", "regression", "span", "choice")


def text_files(stage: Stage, runs: Path) -> list[Path]:
    """Those given, and those that its parents fetch."""
    files = [Path(file) for file, _ in stage.inputs][: len(stage.settings["files"] or ())]
    fetched = (path for role, path in stage.parents.items() if role.startswith("text"))
    return files + [runs / path / TEXT_FILE for path in fetched]


def corpus_of(stage: Stage, runs: Path) -> Corpus:
    return with_mends(Corpus(text_files(stage, runs), **stage.settings["reading"]), stage.mends)


def mended(names: list[str]) -> dict[str, Any]:
    """For a stage's settings."""
    return {"mended": sorted(set(names))} if names else {}


def survey_text(known: Fingerprints, corpus: Corpus, identity: Any, key: str) -> Survey:
    about = ["survey", key, identity, asdict(corpus) | {"files": None}]
    return Survey(**known.finding(about, lambda: asdict(survey(corpus, key))))


def fit_warnings(known: Fingerprints, corpus: Corpus, identity: Any, tokenizer: Path) -> list[str]:
    def find() -> list[str]:
        from lm_ablate.text.tokenizers.own import misfit_warning, read_tokenizer

        sentences = [each for text in sample_of(corpus) for each in split_sentences(text)]
        warning = misfit_warning(read_tokenizer(tokenizer), sentences, "tokenizer.path")
        return [warning] if warning else []

    about = ["fit", identity, known.of(tokenizer), asdict(corpus) | {"files": None}]
    return known.finding(about, find)


def download_warnings(found: Survey, needs_spelling: bool) -> list[str]:
    """A download's keys are made before its text can be seen, so it must be told."""
    advice = ["corpus.sentences=unicode"] * ("ends" in found.mends)
    advice += ["tokenizer.keep_spelling=true"] * needs_spelling
    return [f"Warning: the script of the downloaded text needs {each}." for each in advice]


def task_mends(known: Fingerprints, name: str, kind: str, data: TaskData, about: Any) -> list[str]:
    """Reads the task once. What is refused today is refused here, and never served from before."""
    from lm_ablate.evals.data.tasks import read_task
    from lm_ablate.evals.kinds import CUSTOM, KINDS

    is_ours = kind in KINDS and kind != CUSTOM
    if kind not in _MENDED_KINDS and (is_default(data.encoding) or not is_ours):
        return []
    return known.finding(["task", kind, about], lambda: sorted(read_task(name, kind, data).mends))


def reasons_to_redo(stages: list[Stage], runs: Path) -> list[str]:
    """For those whose work an earlier release has done from a wrong reading."""
    lines = []
    for stage in (stage for stage in stages if stage.mends):
        before = {key: value for key, value in stage.settings.items() if key != "mended"}
        if result_of(runs, f"{stage.kind}/{stage_key(stage.kind, before, stage.parents)}"):
            reasons = "; ".join(REASONS[name] for name in stage.mends)
            lines.append(f"'{stage.label}' runs again, with all that builds on it: {reasons}.")
    return lines
