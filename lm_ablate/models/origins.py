"""Finding the user's classes that a saved model was made of. Its folder holds no code."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from lm_ablate.errors import InputError
from lm_ablate.models.registry import foreign_classes
from lm_ablate.models.user_code import UserClass
from lm_ablate.storage import read_record

FORMAT = 1
RECORD_FILE = "model.json"


def classes_of(
    run: Path, named: Iterable[UserClass], folders: Iterable[Path], remedy: str
) -> list[UserClass]:
    """Those `named`, or else those in or just below `folders` that are as the run had them.

    `remedy` says how to name one, with `{}` in its place.
    """
    if not (run / RECORD_FILE).is_file():
        return []
    known, found = {each.name: each for each in named}, []
    stage = (run / "stage.json").read_text("utf-8") if (run / "stage.json").is_file() else ""
    for name in sorted(foreign_classes(read_record(run / RECORD_FILE, FORMAT))):
        unchanged = (each for each in _defining(name, folders) if each.digest in stage)
        if (user := known.get(name) or next(unchanged, None)) is None:
            raise InputError(
                f"{run} was made with your class {name}, and no file here has it as it was then. "
                f"{remedy.format(f'FILE.py:{name}')}"
            )
        found.append(user)
    return found


def _defining(name: str, folders: Iterable[Path]) -> Iterator[UserClass]:
    definition = re.compile(rf"^class {re.escape(name)}\b".encode(), re.MULTILINE)
    for file in (f for each in folders for at in ("*.py", "*/*.py") for f in sorted(each.glob(at))):
        with suppress(OSError, InputError):  # Other files are none of our business.
            if definition.search(file.read_bytes()):
                yield UserClass.read(file, name)
