"""Preparing a corpus in chunks, on several cores and in several tries, changes no token."""

import json

import numpy as np
import pytest

from lm_ablate.errors import InputError
from lm_ablate.text import store as store_module
from lm_ablate.text.reading import chunks
from lm_ablate.text.reading.chunks import sample_sentences
from lm_ablate.text.reading.corpus import Corpus
from lm_ablate.text.store import build_store
from tests.support import make_documents


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    """Rows, and a text whose only ends of documents are where it is cut."""
    monkeypatch.setattr(chunks, "CHUNK_CHARS", 3000)
    texts = [" ".join(each) for each in make_documents(60)]
    (rows := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, texts[:30])))
    (book := tmp_path / "b.txt").write_text("\n\n".join(texts[30:]))
    corpus = Corpus([rows, book], document_chars=700)
    assert {bool(p.documents) for each in chunks.chunks_of(corpus) for p in each.pieces} == {
        False,
        True,
    }
    return corpus


def assert_same(store, other):
    for name in ("tokens", "flags", "offsets", "unigram_counts"):
        np.testing.assert_array_equal(getattr(store, name), getattr(other, name))
    np.testing.assert_array_equal(*(s.hashes(s.split("test").documents) for s in (store, other)))


@pytest.mark.parametrize("workers", [1, 3])
def test_chunks_give_what_one_stream_gives(corpus, tokenizer, tmp_path, workers):
    whole = build_store(list(corpus), tokenizer, tmp_path / "whole")
    assert_same(build_store(corpus, tokenizer, tmp_path / "parts", workers=workers), whole)
    assert sample_sentences(corpus, 2000, workers) == sample_sentences(list(corpus), 2000)


def test_a_second_try_encodes_only_what_is_missing(corpus, tokenizer, tmp_path, monkeypatch):
    whole = build_store(list(corpus), tokenizer, tmp_path / "whole")
    write, written = store_module._write_part, []

    def failing_once(*arguments):
        written.append(arguments[-1])
        if len(written) == 3:
            raise KeyboardInterrupt
        write(*arguments)

    monkeypatch.setattr(store_module, "_write_part", failing_once)
    with pytest.raises(KeyboardInterrupt):
        build_store(corpus, tokenizer, tmp_path / "parts", resumes=True)
    assert_same(build_store(corpus, tokenizer, tmp_path / "parts", resumes=True), whole)
    assert len(written) == len(set(written)) + 1
    assert not (tmp_path / "parts" / "parts").exists()


def test_a_workers_complaint_reaches_the_user(corpus, tokenizer, tmp_path):
    with corpus.files[0].open("a") as file:
        file.write('\n"A [[phrase that never ends."')
    marked = Corpus(corpus.files, phrase_marks=["[[", "]]"])
    with pytest.raises(InputError, match=r"a\.jsonl"):
        build_store(marked, tokenizer, tmp_path / "parts", workers=2)


def test_small_files_share_a_chunk_and_keep_their_own_ends(tmp_path):
    files = [tmp_path / f"{number}.txt" for number in range(20)]
    for file in files:
        file.write_text(f"File {file.stem}")
    (chunk,) = chunks.chunks_of(Corpus(files))
    assert list(chunk) == [[f"File {number}"] for number in range(20)]
