"""WordPiece, byte-level BPE and unigram tokenizers behind our interface."""

from dataclasses import astuple

import numpy as np
import pytest

from lm_ablate.text.encoding import WORD_START
from lm_ablate.text.store import build_store
from lm_ablate.text.tokenizers.base import load_tokenizer
from lm_ablate.text.tokenizers.hugging_face import HuggingFaceTokenizer
from tests.hf.models import their_tokenizer
from tests.support import make_documents


@pytest.fixture(params=["bert", "gpt2", "xlnet"])
def pair(request, tmp_path):
    theirs = their_tokenizer(request.param)
    theirs("Leaves truncation and padding switched on.", max_length=4, truncation=True)
    HuggingFaceTokenizer.from_transformers(theirs, len(theirs)).save(tmp_path)
    return theirs, load_tokenizer(tmp_path)


def test_ids_are_theirs(pair):
    theirs, ours = pair
    for text in ["The cat, the  café.", "", " 北京 cat\n"]:
        assert ours.encode(text) == theirs.encode(text, add_special_tokens=False)
    for role in ("pad", "mask", "cls", "sep"):
        assert getattr(theirs, f"{role}_token_id") in (None, getattr(ours.specials, role))
    assert len(set(astuple(ours.specials)[:4])) == 4
    assert max(astuple(ours.specials)) < ours.vocab_size == len(ours.pieces())


def test_text_that_spells_a_special_stays_text(pair):
    _, ours = pair
    text = "cat [CLS] [SEP] <mask> <eod> <|endoftext|> <|mask|>"
    assert not set(ours.encode(text)) & set(astuple(ours.specials))
    assert "[cls]" in ours.decode(ours.encode(text)).lower().replace(" ", "")


def test_offsets_cover_each_word_without_its_space(pair):
    text = "The  café cat, Zoë"
    ids, offsets = pair[1].encode_with_offsets(text)
    assert ids == pair[1].encode(text)
    assert (10, 13) in offsets and offsets[-1][1] == len(text)
    assert all(start < stop for start, stop in offsets)


def test_a_store_holds_running_text_with_word_starts(pair, tmp_path):
    _, ours = pair
    store = build_store([["the cat, dogs.", "cat naps"], *make_documents(3, 1)], ours, tmp_path)
    stop = store.offsets[1] - 1
    assert store.tokens[:stop].tolist() == ours.encode("the cat, dogs. cat naps")
    words = np.split(store.tokens[:stop], np.flatnonzero(store.flags[:stop] & WORD_START)[1:])
    assert "|".join(ours.decode(word).strip() for word in words) == "the|cat|,|dogs|.|cat|naps"


def test_added_specials_take_no_row_of_a_padded_embedding():
    ours = HuggingFaceTokenizer.from_transformers(their_tokenizer("gpt2"), rows=270)
    assert astuple(ours.specials) == (270, 271, 272, 273, 259)


def test_a_users_added_word_keeps_its_id():
    theirs = their_tokenizer("bert")
    theirs.add_tokens(["zebra"])
    ours = HuggingFaceTokenizer.from_transformers(theirs, len(theirs))
    assert ours.encode("a zebra") == theirs.encode("a zebra", add_special_tokens=False)


def test_the_unknown_token_is_known_as_such():
    theirs = their_tokenizer("bert")
    ours = HuggingFaceTokenizer.from_transformers(theirs, len(theirs))
    assert ours.encode("☃") == ours.unknown_ids() == [theirs.unk_token_id]
