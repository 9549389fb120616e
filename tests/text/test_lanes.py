"""Lanes and windows, read from stores whose tokens are their own positions."""

from dataclasses import fields
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from lm_ablate import CorpusDataModule, InputError, MaskedLM, PermutationLM
from lm_ablate.text.encoding import SENTENCE_START, WORD_START
from lm_ablate.text.lanes import Lanes
from lm_ablate.text.layout import Layout
from lm_ablate.text.reading.corpus import Corpus
from lm_ablate.text.store import Split, TokenStore, build_store
from tests.support import make_backbone, make_documents

LAYOUTS = [
    Layout(40, overlap, segments=segments, cls=cls, direction=direction)
    for overlap, (segments, cls), direction in product(
        [False, True], [(1, "last"), (2, "last"), (2, "first")], ["forward", "backward", "both"]
    )
]


def numbered(store):
    copy = TokenStore(store.folder)
    copy.tokens = np.arange(len(store.tokens))
    return copy


def assert_same(window, whole, rows=slice(None)):
    for field in fields(window):
        if isinstance(value := getattr(window, field.name), torch.Tensor):
            assert torch.equal(value, getattr(whole, field.name)[rows]), field.name
    assert torch.equal(window.random("targets"), whole.random("targets")[rows])


def loaded(store, rank, processes, **options):
    """What one simulated process reads in a pass."""
    data = CorpusDataModule(store, **options)
    data.trainer = SimpleNamespace(
        global_rank=rank, world_size=processes, accumulate_grad_batches=1, lightning_module=None
    )
    return data


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_a_row_is_a_pure_function_of_seed_step_and_lane(store, layout):
    lanes = Lanes(store.split("train"), layout, 6, seed=3)
    steps = [2, lanes.steps_per_pass + 1, lanes.steps_per_pass - 1]
    wholes = [lanes.window(step) for step in steps]
    for step, whole in zip(steps, wholes, strict=True):
        fresh = Lanes(store.split("train"), layout, 6, seed=3)
        assert_same(fresh.window(step, range(2, 5)), whole, slice(2, 5))
        assert whole.tokens.shape == (6, 40)
    assert not torch.equal(Lanes(lanes.split, layout, 6, seed=4).window(2).tokens, wholes[0].tokens)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_windows_hold_training_text_only_with_its_word_starts(store, layout):
    store = numbered(store)
    lanes = Lanes(store.split("train"), layout, 16)
    for step in range(0, lanes.steps_per_pass, 3):
        window = lanes.window(step)
        positions = window.tokens[~window.special].numpy()
        documents = np.searchsorted(store.offsets, positions, side="right") - 1
        assert np.isin(documents, lanes.split.documents).all()
        starts = store.flags[positions] & WORD_START > 0
        assert np.array_equal(window.word_starts[~window.special], starts)


def test_a_pass_reads_each_token_once_in_order_and_the_next_reshuffles(store):
    store = numbered(store)
    lanes = Lanes(store.split("train"), Layout(16), 4)
    steps = lanes.steps_per_pass
    read = torch.cat([lanes.window(step).tokens for step in range(steps)], 1)
    assert len(read.unique()) == read.numel() == lanes.fresh_tokens(steps)
    assert read.numel() > lanes.split.size - 4 * 17
    assert np.isin(read[:, 1:][read.diff() != 1], store.offsets).all()  # Jumps start documents.
    assert not torch.equal(lanes.window(steps).tokens, lanes.window(0).tokens)
    continues = [lanes.window(step).continues for step in (0, 1, steps - 1, steps, steps + 1)]
    assert continues == [False, True, True, False, True]


@pytest.mark.parametrize("segments", [1, 2])
def test_first_parts_join_up_so_that_memory_is_the_text_just_before(store, segments):
    split = numbered(store).split("train")
    lanes = Lanes(split, Layout(32, True, 10, segments, direction="both"), 4)
    first_parts = torch.cat([lanes.window(step).tokens[:, :10] for step in range(5)], 1)
    assert torch.equal(first_parts, Lanes(split, Layout(50, direction="both"), 4).window(0).tokens)


def test_an_odd_global_batch_is_refused(store):
    with pytest.raises(InputError, match=r"train\.batch is 3.*even"):
        CorpusDataModule(store, batch=3, length=16, direction="both")


def test_half_of_the_lanes_reverse_the_others(store):
    split = store.split("train")
    window = Lanes(split, Layout(split.size // 2, direction="both"), 4).window(0)
    assert torch.equal(window.tokens[2:], window.tokens[:2].flip(1))
    assert window.reversed.tolist() == [False, False, True, True]


def test_three_rows_per_device_are_the_same_lanes(store):
    options = {"batch": 6, "length": 32, "segments": 2, "direction": "both"}
    whole = next(iter(loaded(store, 0, 1, **options).train_dataloader()))
    for rank in range(2):
        share = next(iter(loaded(store, rank, 2, **options).train_dataloader()))
        assert_same(share, whole, slice(3 * rank, 3 * rank + 3))
    with pytest.raises(InputError, match=r"train\.batch 6 cannot be shared equally by 4"):
        loaded(store, 0, 4, **options).train_dataloader()


def test_a_model_of_reversed_lanes_encodes_one_text(store):
    model = PermutationLM(make_backbone("xl", store.tokenizer.vocab_size, mem_len=8))
    model.adopt(store.tokenizer, Layout(16, overlap=True, direction="both"))
    tokens = torch.arange(10, 40).view(3, 10)
    torch.testing.assert_close(model.encode(tokens[2:]), model.encode(tokens)[2:])


def test_ranks_and_workers_duplicate_nothing(store, monkeypatch):
    store = numbered(store)
    store.offsets = np.array([0, 256])
    monkeypatch.setattr(store, "split", lambda name: Split(name, store, np.array([0])))
    for rank, workers in product(range(2), [0, 2]):
        data = loaded(store, rank, 2, batch=4, length=8, overlap=True, workers=workers)
        read = torch.stack([window.tokens for window in data.train_dataloader()])
        lane_starts = 64 * torch.tensor([2 * rank, 2 * rank + 1])
        expected = 4 * torch.arange(15)[:, None, None] + lane_starts[:, None] + torch.arange(8)
        assert torch.equal(read, expected)


@pytest.mark.parametrize("processes", [2, 64])
def test_every_process_validates_and_all_rows_weigh_alike(store, processes):
    first_tokens = [
        next(iter(loaded(numbered(store), rank, processes, length=16).val_dataloader())).tokens[
            :, 0
        ]
        for rank in range(processes)
    ]
    rows, counts = torch.cat(first_tokens).unique(return_counts=True)
    assert len(rows) == Lanes.heldout(store.split("validation"), Layout(16)).batch
    assert len(counts.unique()) == 1


@pytest.mark.parametrize("layout", [each for each in LAYOUTS if each.segments == 2], ids=str)
def test_two_segments_are_laid_out_as_in_the_papers(store, layout):
    specials, first = store.tokenizer.specials, layout.first_part
    window = Lanes(store.split("train"), layout, 16).window(1)
    for tokens, segments, cls in zip(window.tokens, window.segments, window.cls, strict=True):
        one, two = (tokens == specials.sep).nonzero()[:, 0].tolist()
        assert tokens[cls] == specials.cls
        if layout.cls == "first":
            assert cls == first < one - 1 and one + 1 < two == 39
            assert segments.tolist() == [0] * (one + 1) + [1] * (39 - one)
        else:
            assert first < one and one + 1 < two == 38 and cls == 39
            assert segments.tolist() == [0] * (one + 1) + [1] * (38 - one) + [2]


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_next_sentence_labels_agree_with_the_text(tokenizer, tmp_path, direction):
    store = numbered(build_store(make_documents(50, 20), tokenizer, tmp_path))
    lanes = Lanes(store.split("train"), Layout(64, segments=2, direction=direction), 8)
    labels = []
    for window in map(lanes.window, range(60)):
        for tokens, special, is_next in zip(
            window.tokens, window.special, window.is_next, strict=True
        ):
            sep = int(special.byte().argmax())
            earlier, later = tokens[[sep - 1, sep + 1]].tolist()[:: -1 if window.reversed[0] else 1]
            assert is_next == (later == earlier + 1)
            documents = np.searchsorted(store.offsets, [earlier, later], side="right")
            assert is_next == (documents[0] == documents[1])
            assert store.flags[later] & SENTENCE_START or not is_next
            labels.append(bool(is_next))
    assert np.mean(labels) == pytest.approx(0.5, abs=0.07)


def test_sentences_that_stand_alone_are_refused_for_next_sentence_prediction(tokenizer, tmp_path):
    (tmp_path / "a.txt").write_text("\n\n".join(make_documents(1, 600)[0]))
    corpus = Corpus([tmp_path / "a.txt"], documents="blank_line")
    lanes = Lanes(
        build_store(corpus, tokenizer, tmp_path).split("train"), Layout(32, segments=2), 4
    )
    model = MaskedLM(make_backbone("vanilla", tokenizer.vocab_size), next_sentence=True)
    with pytest.raises(InputError, match=r"only 0% .* corpus\.documents=file"):
        model.prepare_for(lanes)


def test_a_corpus_of_one_document_is_refused(tokenizer, tmp_path):
    with pytest.raises(InputError, match="1 distinct document"):
        build_store(make_documents(1, 200), tokenizer, tmp_path)
    store = build_store(make_documents(3, 200), tokenizer, tmp_path)
    model = MaskedLM(make_backbone("vanilla", tokenizer.vocab_size), next_sentence=True)
    with pytest.raises(InputError, match="more than one document"):
        model.prepare_for(Lanes(store.split("train"), Layout(64, segments=2), 4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch": 4096}, r"too small.*train\.batch"),
        ({"batch": 0}, r"train\.batch is 0"),
        ({"seed": -1}, "seed is -1"),
        ({"reuse_len": 8}, r"data\.reuse_len has no effect"),
        ({"length": 8, "overlap": True, "reuse_len": 8}, "too little room"),
        ({"length": 4, "segments": 2}, "too little room"),
        ({"direction": "up"}, r"data\.direction"),
    ],
)
def test_impossible_windows_are_refused(store, options, message):
    with pytest.raises(InputError, match=message):
        CorpusDataModule(store, **options)


@pytest.mark.parametrize("direction", ["forward", "both"])
def test_an_echoed_window_repeats_its_opening_whatever_its_share_of_the_rows(store, direction):
    layout = Layout(32, direction=direction)
    plain, echoed = (Lanes(store.split("train"), layout, 8, echo=steps) for steps in (0, 5))
    periods = set()
    for step in range(5):
        texts = echoed.window(step).tokens
        assert torch.equal(echoed.window(step, range(3, 6)).tokens, texts[3:6])
        for row, text in zip(texts, plain.window(step).tokens, strict=True):
            periods.add(next(n for n in range(2, 17) if row.equal(text[torch.arange(32) % n])))
    assert len(periods) > 10 and torch.equal(echoed.window(5).tokens, plain.window(5).tokens)
