"""`data`: how a study's corpus and tasks are read."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, replace
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lm_ablate.commands.selection_view import preview
from lm_ablate.config.arm import Arm
from lm_ablate.config.study import Study
from lm_ablate.errors import InputError, noted_in, raise_problems
from lm_ablate.evals.data import groups
from lm_ablate.evals.data.examples import Example, Reading
from lm_ablate.evals.data.readers.choice_options import fill_in_option
from lm_ablate.evals.data.tasks import divide_task, read_task
from lm_ablate.evals.options import corpus_errors_named_for
from lm_ablate.parallel import in_parallel
from lm_ablate.pipeline.inputs import InputPlan
from lm_ablate.pipeline.surveys import (
    fit_warnings,
    opened_shards,
    reading_warnings,
    shard_notes,
    word_warnings,
)
from lm_ablate.pipeline.text_stages import shard_corpus
from lm_ablate.settings import field_values, fields_of, part_of
from lm_ablate.store.folders import StageFolder
from lm_ablate.text.reading.chunks import Documents, chunks_of
from lm_ablate.text.reading.corpus import (
    Corpus,
    CorpusFormat,
    TextFormat,
    document_of,
    find_corpus_files,
)
from lm_ablate.text.reading.documents import is_as_written, text_of
from lm_ablate.text.reading.files import find_files
from lm_ablate.text.reading.sentences import chinese_sentences
from lm_ablate.text.reading.sources import TASK_FILES, TEXT_FILE, write_builtin
from lm_ablate.text.reading.survey import count_formats, script_without_spaces, unspaced_script
from lm_ablate.text.splits import SPLITS
from lm_ablate.text.token_shards.corpus import ShardFormat, ShardText
from lm_ablate.text.tokenizers.interface import WORD_MARK, Tokenizer
from lm_ablate.text.tokenizers.loading import read_tokenizer

Description = dict[str, Any]  # As `data --json` prints it.

_MAX_CHARS = 200_000_000  # A few seconds' worth.
_DOCUMENTS, _SENTENCES, _EXAMPLES, _SHOWN_CHARS, _SHOWN_LABELS = 3, 8, 5, 200, 20
_TEXT_UNITS = {"documents": "documents", "sentences": "sentences", "characters": "characters"}
_SHARD_UNITS = {"tokens": "tokens", "files": "file(s)"}
_TASK_UNITS = {"train": "to train on", "test": "to report"}
_NOT_FETCHED = {"notes": ["It is still to be fetched. `lm-ablate run` does that."]}


def with_named_evals(resolve: Callable[[list[str]], Study], settings: list[str]) -> Study:
    """The study, with those evals added whose files are given on the command line."""
    found = (re.match(r"\+*evals\.([\w-]+)\.(path|kind)=", word) for word in settings)
    named = [match[1] for match in found if match]
    if not named:
        return resolve(settings)
    # An eval's own keys are unknown until it is listed.
    theirs = tuple(f"evals.{name}." for name in named)
    try:
        without = resolve([word for word in settings if not word.lstrip("+").startswith(theirs)])
    except InputError:
        return resolve(settings)  # It is listed, and these keys say what it is.
    if set(named) <= set(without.evals):
        return resolve(settings)
    listed = [name for name in without.evals if name != "heldout"]
    return resolve([*settings, f"evals=[{','.join(dict.fromkeys(listed + named))}]"])


def read_data(study: Study) -> Description:
    """Describes each corpus and eval once. An arm that reads other files gets its own entry."""
    with ExitStack() as stack:
        return _read_data(study, stack)


def _read_data(study: Study, stack: ExitStack) -> Description:
    plan = InputPlan(study)
    problems: list[str] = []
    seen: set[str] = set()
    found: Description = {"corpus": None, "evals": {}, "other_corpora": {}}
    corpora: dict[str, Description] = {}
    texts: dict[str, Corpus | ShardText | None] = {}

    def is_new(*what: Any) -> bool:
        was_seen = repr(what) in seen
        seen.add(repr(what))
        return not was_seen

    for arm in study.arms:
        source = [arm.corpus.path, arm.corpus.dataset, arm.corpus.builtin]
        formats = [part_of(arm.corpus, each) for each in (CorpusFormat, ShardFormat)]
        reading = repr([source, formats, arm.tokenizer.path])
        with noted_in(problems):
            if reading in corpora:  # This arm may need words where the first did not.
                _word_warnings(corpora[reading].get("unspaced_script"), arm)
            elif any(source) and is_new(reading):
                corpora[reading], texts[reading] = _describe_corpus(plan, arm, stack)
                if found["corpus"] is None:
                    found["corpus"] = corpora[reading]
                else:
                    found["other_corpora"][arm.name] = corpora[reading]
            if arm.corpus.selects and (text := texts.get(reading)) and is_new(reading, arm.name):
                kept = preview(arm, text.rows(), isinstance(text, Corpus) or text.is_whole)
                corpora[reading].setdefault("selections", {})[arm.name] = asdict(kept)
                corpora[reading]["choices"].append(kept.line(arm))
        for name in arm.evals:
            with noted_in(problems):
                keys = _reading_keys(arm, name)
                if keys and is_new(name, keys):
                    title = f"{name} ({arm.name})" if name in found["evals"] else name
                    found["evals"][title] = _describe_eval(plan, arm, name, keys)
    raise_problems(problems)
    if not (found["corpus"] or found["evals"]):
        raise InputError("There is nothing to read. Set corpus.path, or evals.NAME.path.")
    return found


def _reading_keys(arm: Arm, name: str) -> Description:
    task = arm.evals[name]
    if task.kind.reads == "files":
        return field_values(task.data)
    if not task.values.get("path"):
        return {}
    return {key: task.values[key] for key in ("path", *fields_of(TextFormat))}


def _word_warnings(script: str | None, arm: Arm) -> list[str]:
    return word_warnings(script, arm.model.target_unit, arm.tokenizer.algorithm)


def _describe_corpus(
    plan: InputPlan, arm: Arm, stack: ExitStack
) -> tuple[Description, Corpus | ShardText | None]:
    """Also gives the corpus, which can be read until `stack` closes."""
    if arm.corpus.format == "tokens":
        return _describe_shards(plan, arm, stack)
    format = field_values(part_of(arm.corpus, CorpusFormat))
    if paths := arm.corpus.path:
        files = find_corpus_files(paths, arm.corpus.encoding)
        if sum(file.stat().st_size for file in files) < _MAX_CHARS:  # In the order that a run has.
            files.sort(key=plan.fingerprints.of)
        text = Corpus(files, **format)
        found = _describe_training_text(plan, arm, text)
        if skipped := sorted(file.name for file in set(find_files(paths, "")) - set(files)):
            found["notes"].append(
                f"{len(skipped)} file(s) without text are left out, such as {skipped[0]}."
            )
        return found, text
    if corpus := plan.corpus_at_hand(arm):
        return _describe_training_text(plan, arm, corpus), corpus
    if not (builtin := arm.corpus.builtin):
        return _NOT_FETCHED, None
    folder = Path(stack.enter_context(TemporaryDirectory()))
    write_builtin(folder, builtin, arm.corpus.field)
    text = Corpus([folder / TEXT_FILE], **format)
    return _describe_training_text(plan, arm, text), text


def _describe_shards(
    plan: InputPlan, arm: Arm, stack: ExitStack
) -> tuple[Description, ShardText | None]:
    corpus = shard_corpus(arm.corpus, plan.has_sources(arm))
    found: Description = {"files": len(corpus.shards), "notes": shard_notes(corpus)}
    if not (tokenizer := plan.tokenizer_of_shards(arm)):
        found["notes"].append("`lm-ablate run` reads them with the pretrained model's tokenizer.")
        return found, None
    text = stack.enter_context(opened_shards(corpus, tokenizer))
    layouts = Counter(
        array.layout if file.is_table else f"{array.layout}, {array.type_name}"
        for file, array in zip(corpus.shards, text.arrays, strict=True)
    )
    found["choices"] = [f"Format: {name}, in {count:,} file(s)" for name, count in layouts.items()]
    if not text.is_whole:
        found["notes"].append("The count of tokens is of the tables' first rows.")
    found["unspaced_script"] = script_without_spaces(text.sample())
    found["notes"] += _word_warnings(found["unspaced_script"], arm)
    first = list(islice(text.parts(), _DOCUMENTS))
    found["samples"] = _count([document_of(part.text) for part in first])[1]
    found["choices"] += _framing_lines(text.tokenizer)
    return found | {"tokens": text.raw.size}, text


def _framing_lines(tokenizer: Tokenizer) -> list[str]:
    pieces = tokenizer.pieces()
    return [
        f"Documents {edge} with {pieces[number].removeprefix(WORD_MARK)} (id {number})"
        for edge, number in (("start", tokenizer.bos), ("end", tokenizer.specials.eod))
        if number is not None
    ]


def _describe_training_text(plan: InputPlan, arm: Arm, corpus: Corpus) -> Description:
    found, identity = _describe_text(corpus, "corpus"), list(map(str, corpus.files))
    found["unspaced_script"] = unspaced_script(corpus)
    found["notes"] += _word_warnings(found["unspaced_script"], arm)
    if found["documents"] < len(SPLITS):
        found["notes"].append(
            f"A run needs {len(SPLITS)} documents, to hold some out. Add text, or set "
            "corpus.documents to line or blank_line."
        )
    if path := arm.tokenizer.path:
        tokenizer = read_tokenizer(Path(path))
        pieces, sentence = tokenizer.pieces(), found["samples"][0][0]
        found["pieces"] = [pieces[number] for number in tokenizer.encode(sentence)]
        found["choices"] += _framing_lines(tokenizer)
        found["notes"] += fit_warnings(plan.fingerprints, corpus, identity, Path(path))
    return found


def _describe_text(corpus: Corpus, key: str) -> Description:
    totals: Counter[str] = Counter()
    samples: list[list[str]] = []
    notes = reading_warnings(corpus, key)
    for counts, first in in_parallel(_count, chunks_of(corpus), 2):
        totals, samples = totals + counts, (samples + first)[:_DOCUMENTS]
        if totals["characters"] > _MAX_CHARS:
            notes.append(f"The counts are of its first {totals['characters']:,} characters.")
            break
    choices = [
        f"Format: {name}, in {count:,} file(s)" for name, count in count_formats(corpus).items()
    ]
    choices += [f"Sentences: {corpus.sentences}", f"White space: {corpus.whitespace}"]
    return dict(totals) | {"choices": choices, "notes": notes, "samples": samples}


def _count(documents: Documents) -> tuple[Counter[str], list[list[str]]]:
    counts: Counter[str] = Counter()
    samples: list[list[str]] = []
    for document in documents:
        sentences: list[str] = []
        for sentence in document:
            sentences += [sentence] if sentence.isascii() else chinese_sentences(sentence)
        size = len(text_of(document)) if is_as_written(document) else sum(map(len, document))
        counts.update(documents=1, sentences=len(sentences), characters=size)
        if len(samples) < _DOCUMENTS:
            samples.append(sentences[:_SENTENCES])
    return counts, samples


def _describe_eval(plan: InputPlan, arm: Arm, name: str, keys: Description) -> Description:
    kind, owner = arm.evals[name].kind, f"evals.{name}"
    if kind.reads != "files":
        files = find_corpus_files([keys.pop("path")], keys["encoding"], owner)
        with corpus_errors_named_for(owner):
            text = _describe_text(Corpus(files, **keys), owner)
        return text | {"train": 0, "test": text["documents"], "labels": []}
    data, label = arm.evals[name].data, arm.evals[name].options.kind
    if not data.path:
        fetched = plan.stages[plan.task(arm, name)["task"]].parents["files"]
        if not StageFolder(plan.study.runs, fetched).is_done:
            return _NOT_FETCHED
        data = replace(data, path=str(plan.study.runs / fetched / TASK_FILES))
    reading = read_task(name, label, data, kind)
    used = divide_task(name, reading, data)[0]
    splits = dict(reading.splits)
    if fraction := getattr(data, "test_share", 0):
        splits["train"], splits["test"] = groups.cut(splits["test"], fraction, "test")
    labels = reading.facts.get("labels", [])
    every = list(chain.from_iterable(splits.values()))
    counts = Counter(
        labels[each.label] for each in splits.get("train", every) if labels and each.label >= 0
    )
    if label == "probe":
        labels = sorted({answer for each in every for answer in each.answers})
    return {split: len(splits.get(split, ())) for split in ("train", "test")} | {
        "used": {split: len(examples) for split, examples in used.items()},
        "labels": labels,
        "label_counts": dict(counts),
        "choices": reading.choices,
        "notes": list(dict.fromkeys(reading.notes)),
        "samples": [
            {"split": split, "id": each.id} | _as_the_model_gets_it(each, label, reading)
            for split, examples in splits.items()
            for each in examples[:_EXAMPLES]
        ],
    }


def _as_the_model_gets_it(example: Example, kind: str, reading: Reading) -> Description:
    texts = example.texts
    if kind == "choice":
        filled = [fill_in_option(texts[1], option) for option in texts[2:]]
        return {"passage": texts[0], "options": filled, "label": example.label}
    if kind == "span":
        cut = texts[0][slice(*example.span)] if example.span else None
        return {"texts": texts, "span": example.span, "target": cut, "answers": example.answers}
    if kind == "regression":
        return {"texts": texts, "label": float(example.answers[0])}
    if kind == "classification":
        return {"texts": texts, "label": reading.facts["labels"][example.label]}
    if example.answers:
        return {"texts": texts, "answers": example.answers}
    return {"texts": texts}


def as_text(found: Description) -> str:
    parts = {"corpus": found["corpus"]} | {
        f"corpus ({k})": v for k, v in found["other_corpora"].items()
    }
    parts |= {f"evals.{name}": each for name, each in found["evals"].items()}
    return "\n\n".join("\n".join(_lines(name, each)) for name, each in parts.items() if each)


def _lines(name: str, found: Description) -> Iterator[str]:
    units = _TEXT_UNITS if "documents" in found else _SHARD_UNITS | _TASK_UNITS
    yield f"{name}: " + ", ".join(f"{found[k]:,} {unit}" for k, unit in units.items() if k in found)
    if used := found.get("used"):
        yield "  A run uses: " + ", ".join(f"{used[split]:,} for {split}" for split in SPLITS)
    if labels := found.get("labels"):
        counts = found["label_counts"]
        shown = [f"{each!r} ({counts.get(each, 0):,})" if counts else repr(each) for each in labels]
        more = f", and {len(shown) - _SHOWN_LABELS:,} more" if len(shown) > _SHOWN_LABELS else ""
        yield f"  Labels: {', '.join(shown[:_SHOWN_LABELS])}{more}"
    for line in (*found.get("choices", ()), *found["notes"]):
        yield "  " + "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)
    samples = found.get("samples", [])
    if "labels" in found:  # An eval has more samples than fit on a screen.
        samples = samples[::2]
    for number, sample in enumerate(samples, 1):
        yield f"  Sample {number}"
        for title, value in _sample_fields(sample):
            if value != "":
                yield f"    {title}: {_quoted(value)}"
    if "pieces" in found:
        yield f"  The first sentence in pieces: {_quoted(found['pieces'])}"


def _sample_fields(sample: Description | list[str]) -> Iterator[tuple[str, Any]]:
    """A title and a value for each line of a task's example, or of a document's sentences."""
    if not isinstance(sample, dict):
        yield from (("sentence", sentence) for sentence in sample)
        return
    for key, value in sample.items():
        if key in ("texts", "options"):
            yield from ((key.removesuffix("s"), each) for each in value)
        else:
            yield key, value


def _quoted(value: Any) -> str:
    """Quoted, so that no escape sequence reaches the terminal."""
    text = repr(value)
    return text if len(text) <= _SHOWN_CHARS else f"{text[:_SHOWN_CHARS]}…"
