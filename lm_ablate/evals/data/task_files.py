"""Which files hold a task's splits. Planning reads this, so it imports no torch."""

import os
import re
from pathlib import Path

from lm_ablate.errors import InputError
from lm_ablate.evals.options import CustomData, LabelledData, TaskData
from lm_ablate.text.reading.files import content_suffix, find_files
from lm_ablate.text.reading.sources import Tell

_ARCHIVE_ENDINGS = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
_DATA_SUFFIXES = {".tsv", ".tab", ".csv", ".txt", ".json", ".jsonl", ".ndjson", ".parquet"}
_DEV_NAMES = {"dev", "validation", "valid", "val"}
_SHARD_NUMBER = re.compile(r"-\d+-of-\d+.*")


def task_files(name: str, data: TaskData) -> dict[str, Path]:
    """Every file that will be read, by a name that stays the same when the folder moves."""
    path = task_path(name, data)
    if isinstance(data, CustomData):  # Its class may read any of them.
        files = find_files([str(path)], f"evals.{name}.path")
        root = os.path.commonpath([file.parent for file in files] or [path])
        return {file.relative_to(root).as_posix(): file for file in files}
    if path.is_file():
        if not is_archive(path):
            split_files(name, data, path)  # For its complaints.
        return {path.name: path}
    files = [file for each in split_files(name, data, path).values() for file in each]
    return {file.relative_to(path).as_posix(): file for file in files}


def fetch_task(name: str, data: TaskData, folder: Path, tell: Tell = lambda *_: None) -> None:
    """Write the task's `builtin` or `dataset` so that `path=folder` reads it."""
    from lm_ablate.evals.data import century, download

    folder.mkdir(parents=True, exist_ok=True)
    if data.builtin:
        century.write_task(folder)
    else:
        download.write_dataset(name, data, folder, tell)


def task_path(name: str, data: TaskData) -> Path:
    if not data.path:
        raise InputError(f"evals.{name}.path is not set. Give the task's folder or file.")
    path = Path(data.path).expanduser()
    if not path.exists():
        raise InputError(f"evals.{name}.path: '{data.path}' does not exist.")
    return path


def is_archive(path: Path) -> bool:
    return path.is_file() and path.name.lower().endswith(_ARCHIVE_ENDINGS)


def split_files(name: str, data: TaskData, path: Path) -> dict[str, list[Path]]:
    """The files of `test`, and of `train` unless that is to be cut from `test`."""
    key = f"evals.{name}"
    if not isinstance(data, LabelledData):
        return {"test": _data_files(path, key, data)}
    if path.is_file():
        if data.test_share is None:
            raise InputError(
                f"{key}.path is the single file {path}. Give a folder with a train and a test "
                f"file, or set {key}.test_share (such as 0.2) to report that share of it."
            )
        return {"test": [path]}
    entries = _entries(path, data)
    while len(entries) == 1 and entries[0].is_dir() and not _reported(entries, data):
        entries = _entries(entries[0], data)  # Such as the folder that an archive unpacks to.
    chosen = {"test": _reported(entries, data)}
    if data.test_share is None:
        names = named_splits([entry.name for entry in entries], data.train_split, data)
        chosen = {"train": [entry for entry in entries if entry.name in names]} | chosen
    for split, found in chosen.items():
        if not found:
            raise InputError(_absence(key, split, data, path, entries))
        _require_one_copy(found, data, f"{key}.{split}_split")
    if set(chosen.get("train", [])) & set(chosen["test"]):
        raise InputError(f"{key}.train_split and {key}.test_split name the same files.")
    return {
        split: [file for entry in found for file in _data_files(entry, key, data)]
        for split, found in chosen.items()
    }


def named_splits(names: list[str], split: str, data: TaskData) -> list[str]:
    """The names that fit `split` best: itself, those that start with it, those that end with it.

    So `dev` finds `dev-v2.0.json` or `cmrc_dev.json`, but never `bert_dev_predictions.json`.
    """
    if split in names:
        return [split]
    wanted = _words(split)
    words = {name: _words(name.split(".")[0]) for name in names}
    starting = [name for name in names if wanted and words[name][: len(wanted)] == wanted]
    ending = [name for name in names if wanted and words[name][-len(wanted) :] == wanted]
    dotted = [name for name in names if wanted in map(_words, name.split(".")[1:])]
    return starting or ending or dotted * data.has_any_file_names


def reported_splits(names: list[str], data: LabelledData) -> list[str]:
    if data.test_split:
        return named_splits(names, data.test_split, data)
    return named_splits(names, "test", data) or named_splits(names, "dev", data)


def subset_in(text: str, data: TaskData) -> str:
    """The subset that a file's path or an example's id names; empty if none."""
    words = _words(text)
    return next((subset for subset in data.subsets if subset.casefold() in words), "")


def _words(text: str) -> list[str]:
    words = re.findall(r"[^\W\d_]+|\d+", text.casefold())
    return ["dev" if word in _DEV_NAMES else word for word in words]


def _entries(folder: Path, data: TaskData) -> list[Path]:
    visible = [each for each in sorted(folder.iterdir()) if not each.name.startswith((".", "__"))]
    return [each for each in visible if each.is_dir() or _is_data(each, data)]


def _is_data(file: Path, data: TaskData) -> bool:
    is_about_data = file.name.casefold().startswith(("readme", "license", "licence"))
    return (data.has_any_file_names or content_suffix(file) in _DATA_SUFFIXES) and not is_about_data


def _reported(entries: list[Path], data: LabelledData) -> list[Path]:
    names = reported_splits([entry.name for entry in entries], data)
    return [entry for entry in entries if entry.name in names]


def _data_files(entry: Path, key: str, data: TaskData) -> list[Path]:
    if entry.is_file():
        return [entry]
    # Not resolved: a file's subset and format are told by the name that it has here.
    below = (file for file in sorted(entry.rglob("*")) if file.is_file() and _is_data(file, data))
    files = [
        file
        for file in below
        if not any(part.startswith((".", "__")) for part in file.relative_to(entry).parts)
    ]
    if not files:
        raise InputError(f"{key}.path: {entry} holds no TSV, CSV, JSON or Parquet file.")
    return files


def _require_one_copy(entries: list[Path], data: TaskData, key: str) -> None:
    """Shards and subsets belong together. `train.csv` and `train_old.csv` do not."""
    seen: dict[str, str] = {}
    for entry in entries:
        whole = _SHARD_NUMBER.sub("", entry.name)
        if seen.setdefault(subset_in(entry.name, data), whole) != whole:
            names = ", ".join(each.name for each in entries)
            raise InputError(f"{entry.parent} holds {names}. Set {key} to the one to read.")


def _absence(key: str, split: str, data: LabelledData, path: Path, entries: list[Path]) -> str:
    wanted = data.train_split if split == "train" else data.test_split or "test or dev"
    names = ", ".join(entry.name for entry in entries[:10]) or "no TSV, CSV, JSON or Parquet file"
    remedy = f", or {key}.test_share to train on a part of the reported split"
    return (
        f"{key}.path: nothing in {path} is named {wanted}; it holds {names}. "
        f"Set {key}.{split}_split to the file's name{remedy if split == 'train' else ''}."
    )
