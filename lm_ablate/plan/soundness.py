"""Whether a stage's files are still those that it wrote, from inputs that are still the same."""

import hashlib
import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from lm_ablate.errors import InputError
from lm_ablate.plan.fingerprints import Fingerprints
from lm_ablate.plan.stage import FORMAT, OVERLAP_FILE, StageFolder, result_of
from lm_ablate.storage import digest, file_digest, read_record, signature_of, write_record
from lm_ablate.text.reading.sources import TASK_FILES

CONTENTS_FILE = "contents.json"
REPORTED = {
    "task": ["task.json"],
    "text": ["task.json"],
    "overlap": [OVERLAP_FILE],
    "check": [],
    "pretrain": ["training.json"],
    "eval": ["result.json", "examples.parquet"],
}
# These go on changing, or have a check of their own.
_NOT_PRODUCTS = re.compile(
    r"log\.txt|lock\..*|\..*|(contents|job|progress|stage|done|failed|warning-.*|loaded-.*)\.json"
    r"|(checkpoint|fork)-.*"
)
_PRODUCT_FOLDERS = ("at-", TASK_FILES)  # The others are loggers'.
_SPOTS, _SPOT_BYTES = 16, 1024
_ANY_FORMAT = 10**6  # A later release's file is not a damaged one.


def record_contents(folder: Path) -> None:
    files = {}
    for file in sorted(folder.rglob("*")):
        parts = file.relative_to(folder).parts
        is_inside = len(parts) > 1
        is_aside = (
            not parts[0].startswith(_PRODUCT_FOLDERS)
            if is_inside
            else _NOT_PRODUCTS.fullmatch(parts[0])
        )
        if file.is_file() and not is_aside:
            files["/".join(parts)] = [file_digest(file), _spots(file), signature_of(file)]
    write_record(folder / CONTENTS_FILE, {"files": files}, FORMAT)


def damage_in_result(folder: Path, known: Fingerprints) -> str | None:
    """Of the files that a report reads. Weights may have been deleted to make room."""
    names = ["done.json", *REPORTED.get(folder.parent.name, ())]
    return next(_damaged(folder, known, names), None)


def damage_in_product(folder: Path, known: Fingerprints) -> str | None:
    """Of all that another stage might read."""
    if (recorded := _recorded(folder)) is None:
        return _damage_without_a_record(folder, known)
    return next(_damaged(folder, known, ["done.json", *recorded]), None)


def sound_result(runs: Path, path: str, known: Fingerprints) -> StageFolder | None:
    found = result_of(runs, path)
    return found if found and not damage_in_result(found.folder, known) else None


def note_load(folder: Path, file: Path) -> None:
    """A record for each, since ranks and loader workers write side by side."""
    if not (record := folder / f"loaded-{digest(str(file))}.json").exists():
        write_record(record, {"file": str(file), "content": file_digest(file)}, FORMAT)


def changed_loads(folder: Path, known: Fingerprints) -> Iterator[Path]:
    """Files that the user's code read while the stage ran. One that is gone may have moved."""
    for record in sorted(folder.glob("loaded-*.json")):
        with suppress(InputError):
            load = read_record(record, FORMAT)
            if (file := Path(load["file"])).is_file() and known.of(file) != load["content"]:
                yield file


def _recorded(folder: Path) -> dict[str, list] | None:
    with suppress(OSError, InputError):
        return read_record(folder / CONTENTS_FILE, FORMAT)["files"]
    return None


def _damaged(folder: Path, known: Fingerprints, names: list[str]) -> Iterator[str]:
    recorded = _recorded(folder) or {}
    for name in names:
        file = folder / name
        if not file.is_file():
            yield f"{name} is missing"
        elif not (
            _is_as_recorded(file, known, *recorded[name]) if name in recorded else _opens(file)
        ):
            yield f"{name} is damaged"


def _is_as_recorded(
    file: Path, known: Fingerprints, content: str, spots: str, signature: list[int]
) -> bool:
    """All of it is read only if it has been written to or copied, and then only once."""
    return _spots(file) == spots and (signature_of(file) == signature or known.of(file) == content)


def _spots(file: Path) -> str:
    """Against a disk that loses data without a write."""
    found = hashlib.sha256()
    with file.open("rb") as opened:
        size = opened.seek(0, os.SEEK_END)
        for start in range(0, size, max(size // _SPOTS, _SPOT_BYTES)):
            opened.seek(start)
            found.update(opened.read(_SPOT_BYTES))
    return found.hexdigest()[:16]


def _opens(file: Path) -> bool:
    try:
        if file.suffix == ".parquet":
            import pyarrow.parquet

            pyarrow.parquet.read_metadata(file)
        elif file.suffix == ".pt":
            return zipfile.ZipFile(file).testzip() is None
        else:
            read_record(file, _ANY_FORMAT)
    except (OSError, ValueError, zipfile.BadZipFile):
        return False
    return True


def _damage_without_a_record(folder: Path, known: Fingerprints) -> str | None:
    """Earlier releases kept no checksums. What is found sound gets them now."""
    from lm_ablate.text.store import TokenStore
    from lm_ablate.text.tokenizers.base import load_tokenizer

    kind = folder.parent.name
    names = ["done.json", *REPORTED.get(kind, ())]
    names += ["weights.pt", "model.json"] * (kind in ("pretrain", "import"))
    if damage := next(
        _damaged(folder, known, [*names, *(f.name for f in folder.glob("*.parquet"))]), None
    ):
        return damage
    try:
        if kind == "store":
            TokenStore(folder).verify()
        elif kind in ("tokenizer", "pretrain", "import"):
            load_tokenizer(folder)
    except (OSError, ValueError):
        return "its files are damaged"
    with suppress(OSError):
        record_contents(folder)
    return None
