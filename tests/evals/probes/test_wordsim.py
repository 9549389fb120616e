import itertools
import random

import numpy as np
import pytest
import torch
from scipy.stats import spearmanr

from lm_ablate import InputError, SkipGram, StaticVectors
from lm_ablate.evals.example_scores import spearman_by_example
from lm_ablate.evals.material import Material
from lm_ablate.evals.probes.wordsim import score_wordsim
from lm_ablate.inspection.vectors import named_vectors, write_projector, write_word2vec
from lm_ablate.text.layout import Layout
from lm_ablate.text.tokenizers.training import train_tokenizer
from tests.evals.tasks import prepared, sensitive_model
from tests.support import NOUNS, make_documents, real_data


@pytest.fixture(scope="module")
def model():
    tokenizer = train_tokenizer(make_documents(), vocab_size=400, algorithm="word")
    torch.manual_seed(0)
    model = SkipGram(StaticVectors(tokenizer.vocab_size, 8))
    model.adopt(tokenizer, Layout())
    return model


def pairs_file():
    rng = random.Random(0)
    pairs = itertools.combinations([*NOUNS, "Old", "zebra"], 2)
    return {"pairs.tsv": "".join(f"{a}\t{b}\t{rng.randint(0, 20) / 2}\n" for a, b in pairs)}


def test_gensim_reads_our_export_and_scores_it_as_we_do(model, tmp_path):
    keyed = pytest.importorskip("gensim.models").KeyedVectors
    options, folder = prepared(tmp_path, "wordsim", pairs_file())
    outcome = score_wordsim(model, options, Material(folder.folder))
    write_word2vec(model, tmp_path / "vectors.txt")
    theirs = keyed.load_word2vec_format(tmp_path / "vectors.txt")
    _, spearman, unknown = theirs.evaluate_word_pairs(tmp_path / "files" / "pairs.tsv")
    assert outcome.scores() == pytest.approx({"spearman": spearman[0], "coverage": 100 - unknown})
    assert "45 of 55 pairs" in outcome.notes[0]
    assert (
        theirs["cat"]
        == model.encode(torch.tensor([model.tokenizer.encode("cat")]))[0, 0].detach().numpy()
    ).all()
    with pytest.raises(InputError, match="exists"):
        write_word2vec(model, tmp_path / "vectors.txt")


def test_the_projector_gets_a_name_for_each_vector(tokenizer, tmp_path):
    model = sensitive_model(tokenizer)
    write_projector(model, tmp_path / "logs")
    (table,), (names, vectors) = tmp_path.rglob("tensors.tsv"), named_vectors(model)
    assert np.loadtxt(table) == pytest.approx(vectors.numpy())
    assert table.with_name("metadata.tsv").read_text().splitlines() == names
    assert "cat" in names and not any("<" in name or " " in name for name in names)
    assert "tensors.tsv" in (tmp_path / "logs" / "projector_config.pbtxt").read_text()


def test_words_in_pieces_count_only_if_asked(tokenizer, tmp_path):
    model, found = sensitive_model(tokenizer), []
    for split_words in (False, True):
        options, folder = prepared(tmp_path, "wordsim", pairs_file(), split_words=split_words)
        found.append(score_wordsim(model, options, Material(folder.folder)))
    whole = sum(len(tokenizer.encode(word)) == 1 for word in [*NOUNS, "Old", "zebra"])
    scored = [np.isfinite(each.values["spearman"]).sum() for each in found]
    assert scored == [whole * (whole - 1) / 2, 55] and whole < 11
    assert found[0].scores()["coverage"] == found[1].scores()["coverage"]
    assert found[0].examples_id != found[1].examples_id


@pytest.mark.parametrize("seed", range(5))
def test_the_values_have_spearmans_mean_and_the_jackknifes_error(seed):
    first, second = np.random.default_rng(seed).integers(8, size=(2, 30)).astype(float)
    values = spearman_by_example(first, second)
    without = [spearmanr(np.delete(first, n), np.delete(second, n))[0] for n in range(30)]
    assert values.mean() == pytest.approx(spearmanr(first, second)[0])
    assert values.var(ddof=1) / 30 == pytest.approx(29 * np.var(without))


@pytest.mark.parametrize(
    "text",
    [
        "# A comment\n\ncat\tdog\t7.5\r\nsea\t河\t1\n",
        "cat dog 7.5\nsea  河 1.0",
        '"cat" "dog" 7.5\n"sea" "河" 1',
        "cat;dog;7,5\n;;\nsea;河;1\n",
        "Word 1,Word 2,Human (mean)\ncat,dog,7.5\nsea,河,1\n",
        "A title\n# Word 1\tWord 2\tHuman (mean)\ncat\tdog\t7.5\nsea\t河\t1\n",
        "word1\tword2\tPOS\tSimLex999\tconc(w1)\ncat\tdog\tN\t7.5\t2\nsea\t河\tN\t1\t3\n",
        '{"word1": "cat", "word2": "dog", "score": 7.5}\n{"word1":"sea","word2":"河","score":1}',
    ],
)
def test_the_usual_layouts_are_read(tmp_path, text):
    examples = prepared(tmp_path, "wordsim", {"pairs.txt": text})[1].examples("test")
    assert [e.texts + e.answers for e in examples] == [["cat", "dog", "7.5"], ["sea", "河", "1.0"]]


@pytest.mark.parametrize("line", ["a\tb\thigh", "a\tb\tnan", "a\tb", "a,b,7,5"])
def test_a_bad_line_is_named(tmp_path, line):
    with pytest.raises(InputError, match="line 2"):
        prepared(tmp_path, "wordsim", {"pairs.txt": f"cat\tdog\t1\n{line}\n"})


def test_the_published_pairs_are_recognised(tmp_path):
    _, folder = prepared(tmp_path, "wordsim", path=str(real_data("wordsim353/wordsim353.tsv")))
    assert folder.record["is_published_data"] and folder.size("test") == 353
