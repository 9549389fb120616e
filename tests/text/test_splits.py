"""A source document is held out whole, and is the unit of resampling."""

import json

import numpy as np
import pytest

from lm_ablate.evals.data.heldout_text import write_given_text, write_unread_text
from lm_ablate.evals.material import Material
from lm_ablate.evals.zero_shot.words import RunningText
from lm_ablate.text.lanes import Lanes
from lm_ablate.text.layout import Layout
from lm_ablate.text.reading import chunks
from lm_ablate.text.reading.corpus import Corpus
from lm_ablate.text.splits import assign_splits
from lm_ablate.text.store import build_store
from lm_ablate.text.stream import Stream
from tests.evals.tasks import sensitive_model

PART = 12_000  # Tokens.
VALIDATION, TEST = 1, 2


def divided(parts_of_each, seed=0):
    """Each part's source, and the division."""
    source = np.repeat(np.arange(len(parts_of_each)), parts_of_each)
    hashes = np.random.default_rng(seed).integers(0, 2**64, len(source), np.uint64)
    return source, assign_splits(
        hashes, np.full(len(source), PART), np.diff(source, prepend=-1) == 0, 0.01
    )


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("books", "articles", "least", "most_held"),
    [(89, 0, 8, 0.19), (89, 1000, 3, 0.13), (20, 0, 3, 0.4)],
)
def test_books_are_held_out_whole_and_are_not_too_few(books, articles, least, most_held, seed):
    sizes = [*np.random.default_rng(seed).integers(8, 45, books), *[1] * articles]
    source, (splits, groups, in_stretches) = divided(sizes, seed)
    firsts = np.searchsorted(source, source)
    assert np.array_equal(splits, splits[firsts]) and np.array_equal(
        groups[splits != 1], firsts[splits != 1]
    )
    assert len({*source[(splits == TEST) & (source < books)]}) >= least and not in_stretches
    assert (splits == VALIDATION).mean() >= 0.01 and (splits > 0).mean() <= most_held


@pytest.mark.parametrize(
    ("sizes", "units"), [([23], 5), ([23, 1], 5), ([9000], 20), ([900] * 10, 20)]
)
def test_long_files_are_held_out_in_stretches_apart_from_each_other(sizes, units):
    source, (splits, groups, in_stretches) = divided(sizes)
    tested = np.flatnonzero(splits == TEST)
    opens_a_run = (np.diff(tested, prepend=-2) > 1) | (np.diff(source[tested], prepend=-1) > 0)
    assert np.array_equal(np.unique(groups[tested]), tested[opens_a_run])
    assert in_stretches and abs(opens_a_run.sum() - units) <= 1
    assert (splits > 0).mean() < (0.025 if units == 20 else 0.36)


def test_a_few_books_stay_whole_and_a_lone_one_is_resampled_in_stretches():
    source, (splits, groups, in_stretches) = divided([70, 40, 40])
    assert not splits[source == 0].any() and len({*zip(source, splits, strict=True)}) == 3
    assert in_stretches and np.bincount(groups[splits == TEST]).max() == 2


def books_in(folder, count):
    """Each word of book n is `wn`, and no two parts are alike."""
    texts = [" ".join(f"W{n} {f'w{n} ' * 5}{at}." for at in range(40)) for n in range(count)]
    (file := folder / "books.jsonl").write_text("\n".join(map(json.dumps, texts)))
    return Corpus([file], document_chars=200)


def book_of(text):
    return text.split()[0].lower()


def assert_same_partition(one, other):
    assert len({*one}) == len({*other}) == len({*zip(one, other, strict=True)})


def test_the_store_and_the_held_out_text_name_the_source(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_CHARS", 300)  # So that a book spans several chunks.
    corpus = books_in(tmp_path, 30)
    store = build_store(corpus, tokenizer, tmp_path / "store")
    books = np.array(
        [book_of(tokenizer.decode(store.tokens[at : at + 9])) for at in store.offsets[:-1]]
    )
    sides = [{*books[store.split(name).documents]} for name in ("train", "validation", "test")]
    assert sum(map(len, sides)) == 30 and len(sides[2]) >= 4

    test = store.split("test")
    stream, lanes = Stream(test), Lanes.heldout(test, Layout(16))
    starts = np.cumsum(test.lengths) - test.lengths
    assert_same_partition(stream.documents(starts), books[test.documents])
    assert {*lanes.documents(0, range(lanes.batch))} == {*stream.documents(starts)}

    write_unread_text("e", [corpus], [store], tmp_path / "text")
    material = Material(tmp_path / "text")
    own = [book_of(each.texts[0]) for each in material.examples]
    assert len({each.id for each in material.examples}) == len(test.documents)
    assert {*own[: len(sides[2])]} == sides[2]
    assert_same_partition([each.group for each in material.examples], own)
    model = sensitive_model(tokenizer)
    text = RunningText(model, material.examples, 1)
    words = text.words()
    assert_same_partition(text.sources(words), [own[number] for number in words.documents])


@pytest.mark.parametrize("count", [1, 2, 8])
def test_an_evals_own_text_is_divided_and_grouped_by_source(tmp_path, count):
    corpus = books_in(tmp_path, count)
    write_given_text("e", corpus, 0.3, tmp_path / "text")
    test, validation = (
        Material(tmp_path / "text", name).examples for name in ("test", "validation")
    )
    assert len(test) + len(validation) == len(list(corpus))
    books = [[book_of(each.texts[0]) for each in examples] for examples in (test, validation)]
    assert count == 1 or not {*books[0]} & {*books[1]}
    if count == 8:
        assert_same_partition([each.article for each in test], books[0])
    else:
        assert len({each.group for each in test}) == len(test) > 1
