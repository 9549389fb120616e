"""Readings that earlier releases got wrong.

A mend's name enters the key of a stage only if it changes what that stage makes of its files. So
what was misread is made again, and all else stays a cache hit.
"""

from pathlib import Path

from lm_ablate.errors import InputError
from lm_ablate.text.reading.files import codec_of, is_default, is_parquet, read_lines

REASONS = {
    "encoding": "a guess used to overrule the `encoding` that is set",
    "layout": "the marks of its layout used to be read as text",
    "ends": "its sentences used to end only at English and Chinese marks",
    "spelling": "its words used to be cut or miscased at İ, a joiner or a vowel sign",
    "positions": "a row of data used to be taken for the header",
    "offsets": "the answers' positions that the file gives used to be ignored",
    "underscores": "an underscore inside a word used to be taken for a blank",
    "options": "the options' letters used to be read as part of them",
    "answers": "its answers are now read from a file of their own",
    "unknown": "an imported WordPiece vocabulary's [UNK] used to count as a word",
}


def is_unicode_despite(path: Path, encoding: str) -> bool:
    """Whether a file that is to be read in a legacy `encoding` would also pass for Unicode."""
    if is_default(encoding) or encoding.lower().startswith("utf") or is_parquet(path):
        return False
    try:
        is_ascii = {line.isascii() for line in read_lines(path, "utf-8", None)}
    except InputError:
        return False
    return False in is_ascii or codec_of(path, "utf-8") != "utf-8"


def encoding_warning(files: list[Path], encoding: str, key: str) -> str:
    return (
        f"Warning: {len(files)} file(s), such as {files[0].name}, look like Unicode, and are read "
        f"as {encoding} since {key}.encoding says so. If that garbles them, save all in UTF-8."
    )
