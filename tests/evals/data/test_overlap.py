import random

import pytest

from lm_ablate.evals.data import overlap
from lm_ablate.evals.data.overlap import RUN, measure_overlap
from lm_ablate.text.store import build_store
from tests.evals.tasks import prepared
from tests.support import NOUNS, make_documents


def document(store, split, number=0):
    at = store.split(split).documents[number]
    return store.tokens[store.offsets[at] : store.offsets[at + 1]].tolist()


def measured(store, tmp_path, passages):
    rows = [
        {"title": title, "context": text, "question": "?", "answer": ""}
        for title, text in passages.items()
    ]
    _, folder = prepared(tmp_path, "span", {"dev.jsonl": rows}, test_share=1, epochs=0)
    return measure_overlap(store, folder.folder)


def test_only_the_training_split_counts(tokenizer, tmp_path):
    rng = random.Random(0)  # Bare words, since the usual sentences share long runs by chance.
    documents = [[" ".join(rng.choices(NOUNS, k=50))] for _ in range(20)]
    store = build_store(documents, tokenizer, tmp_path / "store")
    passages = {s: store.tokenizer.decode(document(store, s)) for s in ("train", "test")}
    result = measured(store, tmp_path, passages)
    assert result["articles"] == {"train": 100}
    assert result["examples_mostly_seen"] == 1
    assert result["note"].endswith("above all in train.")


def test_the_count_equals_a_plain_search_across_chunks(store, tmp_path, monkeypatch):
    monkeypatch.setattr(overlap, "_CHUNK", 101)
    rng, sentences = random.Random(0), make_documents()
    passages = {}
    for number in range(40):
        at = rng.randrange(25)
        copied = rng.choice(sentences)[at : at + rng.randint(1, 5)]
        passages[f"t{number}"] = " ".join([f"n{number}", *copied, "novel"])
    count = len(store.split("train").documents)
    training = [document(store, "train", number) for number in range(count)]
    runs = {tuple(ids[at : at + RUN]) for ids in training for at in range(len(ids) - RUN + 1)}
    seen = total = 0
    for ids in map(store.tokenizer.encode, [*passages.values(), "?"]):
        starts = [at for at in range(len(ids)) if tuple(ids[at : at + RUN]) in runs]
        seen += len({at + offset for at in starts for offset in range(RUN)})
        total += len(ids)
    assert 0.2 < seen / total < 0.9
    assert measured(store, tmp_path, passages)["seen_percent"] == pytest.approx(100 * seen / total)


def test_texts_too_short_to_judge_are_declared(store, tmp_path):
    assert "100% is in texts too short" in measured(store, tmp_path, {"t": "The cat."})["note"]
