"""Finding users' files and reading them as lines, whatever their compression."""

import bz2
import codecs
import glob
import gzip
import io
import lzma
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, cast

from lm_ablate.errors import InputError

_BLOCK = 1 << 16
MAX_LINE_CHARS = 200_000_000
_COMPRESSED_SUFFIXES = {".gz", ".bz2", ".xz", ".zst", ".zstd"}
_MARKS = {  # UTF-32's come first, since one of them starts with UTF-16's.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_CONTROL_BYTE = re.compile(b"[\x00-\x08\x0e-\x1a]")
# Windows and Office hide theirs by an attribute, which a copy loses.
_HIDDEN = re.compile(r"\..*|~\$.*|desktop\.ini|thumbs\.db", re.IGNORECASE | re.DOTALL)
_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError)


def find_files(patterns: Sequence[str], key: str) -> list[Path]:
    """The files that the paths, folders or globs name, without hidden ones found on the way."""
    found: dict[Path, None] = {}
    for pattern in patterns:
        matches = _matches(Path(pattern).expanduser()) if pattern else []
        files = [file for match in matches for file in _files_below(match)]
        if not files:
            fault = "holds no files" if matches else "does not exist"
            raise InputError(f"{key}: '{pattern}' {fault}.")
        found |= dict.fromkeys(file.resolve() for file in files)
    return list(found)


def _matches(path: Path) -> list[Path]:
    """The part of the path that exists is taken literally, since a name may hold brackets."""
    if path.exists():
        return [path]
    root = next(parent for parent in path.parents if parent.exists())
    names = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    return [root / name for name in sorted(names) if not _HIDDEN.fullmatch(Path(name).name)]


def _files_below(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    for folder, folders, names in os.walk(path, followlinks=True):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        yield from (Path(folder, name) for name in sorted(names) if not _HIDDEN.fullmatch(name))


def content_suffix(path: Path) -> str:
    """`.jsonl` for both `a.jsonl` and `a.JSONL.gz`."""
    inner = path.with_suffix("") if path.suffix.lower() in _COMPRESSED_SUFFIXES else path
    return inner.suffix.lower()


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        magic = file.read(10)
    if magic.startswith(b"\x1f\x8b"):
        return cast(IO[bytes], gzip.open(path))
    if magic.startswith(b"BZh") and magic[4:] in (b"1AY&SY", b"\x17rE8P\x90"):
        return bz2.open(path)
    if magic.startswith(b"\xfd7zXZ\x00"):
        return lzma.open(path)
    if magic.startswith(b"\x28\xb5\x2f\xfd"):
        import pyarrow

        return io.BufferedReader(pyarrow.input_stream(str(path), compression="zstd"))
    return path.open("rb")


def first_bytes(path: Path, count: int = 8192) -> bytes:
    try:
        with open_bytes(path) as file:
            return file.read(count)
    except _DAMAGE as error:
        raise InputError(f"{path} cannot be read: {error}") from error


def is_parquet(path: Path) -> bool:
    return first_bytes(path, 4) == b"PAR1"


def is_binary(path: Path, encoding: str = "utf-8") -> bool:
    start = first_bytes(path)
    is_wide = re.match(r"utf.?(16|32)", _encoding_of(start, encoding), re.IGNORECASE)
    # One stray zero, as some exports leave, does not make a text binary.
    return len(_CONTROL_BYTE.findall(start)) > 1 + len(start) // 25 and not is_wide


def _encoding_of(start: bytes, default: str) -> str:
    return next((name for mark, name in _MARKS.items() if start.startswith(mark)), default)


def _is_utf8_beyond_ascii(path: Path) -> bool:
    decoder, is_ascii = codecs.getincrementaldecoder("utf-8")(), True
    try:
        with open_bytes(path) as file:
            while block := file.read(_BLOCK):
                is_ascii &= decoder.decode(block).isascii()
        decoder.decode(b"", final=True)
    except UnicodeError:
        return False
    return not is_ascii


class _Raw(io.RawIOBase):
    """A text reader asks at each line whether its file is closed, which gzip answers in Python."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._source.readinto1(buffer)


def read_lines(
    path: Path, encoding: str, key: str | None, limit: int = MAX_LINE_CHARS
) -> Iterator[str]:
    """Lines, ending in "\\n" whatever the file uses. One over `limit` arrives in several parts.

    `key` is the config section whose `encoding` would mend a file that cannot be decoded, or
    None if there is no such setting.
    """
    encoding = _encoding_of(first_bytes(path, 4), encoding)
    number = 1
    try:
        if not codecs.lookup(encoding).name.startswith("utf") and _is_utf8_beyond_ascii(path):
            encoding = "utf-8"  # A folder may mix them, and cp1252 would garble it in silence.
        # Escaping bad bytes lets the error name their line; a strict decoder fails by the block.
        with open_bytes(path) as source:
            file = io.TextIOWrapper(
                io.BufferedReader(_Raw(source), _BLOCK), encoding, "surrogateescape"
            )
            while line := file.readline(limit):
                if not line.isascii():
                    line.encode()  # Raises for an escaped byte.
                    line = line.lstrip("\ufeff")  # Joined files keep their marks.
                yield line
                number += line.endswith("\n")
    except UnicodeError as error:
        remedy = (
            f"Set {key}.encoding, for example to gb18030 (Chinese) or cp1252 (Western European)."
            if key
            else "Save it as UTF-8."
        )
        raise InputError(f"{path}, line {number}: not valid {encoding}. {remedy}") from error
    except LookupError as error:
        raise InputError(f"{key}.encoding: there is no encoding '{encoding}'.") from error
    except _DAMAGE as error:
        raise InputError(f"{path} is damaged near line {number}: {error}") from error
