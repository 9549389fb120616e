"""Tasks in the layouts of public data sets: each gives its right examples, or advice that works."""

import json
import random

import pytest

from lm_ablate.errors import InputError
from lm_ablate.evals.data.readers.choice_options import fill_in_option
from lm_ablate.evals.data.tasks import read_task
from tests.evals.tasks import options_of, write_files

ROWS = [("a good film", "1"), ("too long", "0"), ('he said "no"', "0"), ("fine", "1")]
PAIRS = "a,1~b~1\nc~d~2\ne~f~3\ng~h~4\n"
QUESTION = {"question": "Which melts?"}


def read(folder, files, kind="classification", **settings):
    """A text stands for both splits."""
    files = files if isinstance(files, dict) else {"train.txt": files, "test.txt": files}
    return read_task("t", kind, options_of(kind, path=write_files(folder, files), **settings))


def labelled(reading, split="train"):
    return [(*e.texts, reading.facts["labels"][e.label]) for e in reading.splits[split]]


@pytest.mark.parametrize("delimiter", ["\t", ",", ";", "|", " ||| ", "_!_"])
@pytest.mark.parametrize("header", [None, False])
@pytest.mark.parametrize("column", [1, 2])
def test_no_row_is_lost_without_a_header(tmp_path, delimiter, header, column):
    text = "".join(delimiter.join(row[:: 2 * column - 3]) + "\n" for row in ROWS)
    reading = read(tmp_path, text, header=header, label_column=str(column))
    assert labelled(reading) == ROWS


def test_any_table_without_a_header_is_read_whole_or_refused(tmp_path):
    whole = 0
    for seed in range(200):
        rng = random.Random(seed)
        names = rng.sample(rng.choice([["0", "1", "2"], ["target", "label", "other", "class"]]), 2)
        rows = [(f"text number {n}", names[n % 2]) for n in range(rng.randint(4, 9))]
        rng.shuffle(rows)
        delimiter = rng.choice("\t,;")
        text = "".join(delimiter.join(row) + "\n" for row in rows)
        try:
            reading = read(tmp_path, text, label_column=rng.choice([None, "2"]))
        except InputError as error:
            assert "t.header=false" in str(error), seed
        else:
            assert labelled(reading) == rows, seed
            whole += 1
        assert labelled(read(tmp_path, text, header=False, label_column="2")) == rows
    assert whole > 50


def test_columns_by_position_with_empty_cells_and_quotes(tmp_path):
    text = 'ab01\t1\t\tHe painted "Closed".\nab01\t0\t*\t"Mira lent to.\n'
    reading = read(tmp_path, text, header=False, label_column="2", text_columns=["4"])
    assert labelled(reading) == [('He painted "Closed".', "1"), ('"Mira lent to.', "0")]
    text = '"3","Mill","Dry, and ""brief"""\n"1","Pact","Fares"\n'
    reading = read(tmp_path, text, label_column="1", text_columns=["2", "3"])
    assert labelled(reading) == [("Mill", 'Dry, and "brief"', "3"), ("Pact", "Fares", "1")]


def test_a_space_separates_only_if_told_and_two_separators_must_be_told_apart(tmp_path):
    text = "".join(f"{label} {words}\n" for words, label in ROWS)
    with pytest.raises(InputError, match=r"t\.delimiter"):
        read(tmp_path, text)
    assert labelled(read(tmp_path, text, delimiter="space", header=False, label_column="1")) == ROWS
    with pytest.raises(InputError, match=r"',' or ';'\. Set evals\.t\.delimiter"):
        read(tmp_path, "a, b;1\nc, d;0\n", header=False, label_column="2")


@pytest.mark.parametrize(
    ("kind", "text", "texts"),
    [
        ("lambada", "n~text\n1~one, two\n", ["one, two"]),
        ("blimp", "sentence_good~sentence_bad\nI am, too~I is, too\n", ["I am, too", "I is, too"]),
        ("wordsim", "word1~word2~score\n" + PAIRS, ["a,1", "b"]),
        ("wordsim", PAIRS, ["a,1", "b"]),
    ],
)
@pytest.mark.parametrize("delimiter", ["~", "<>"])
def test_every_eval_that_reads_tables_takes_a_delimiter(tmp_path, kind, text, texts, delimiter):
    reading = read(tmp_path, {"t.txt": text.replace("~", delimiter)}, kind, delimiter=delimiter)
    assert texts in [example.texts for example in reading.splits["test"]]


def test_a_ragged_row_suggests_a_delimiter(tmp_path):
    with pytest.raises(InputError, match=r"line 3: 3 cell.*set evals\.t\.delimiter\.$"):
        read(tmp_path, "text,label\na,x\nb,c,y\n")


def test_headers_are_still_headers(tmp_path):
    numbered = read(tmp_path, "0,1\na,x\nb,y\n", label_column="1")
    assert labelled(numbered) == [("a", "x"), ("b", "y")]
    assert len(labelled(read(tmp_path, "text,target\na,target\nb,other\n"))) == 2
    text = "Quality\t#1 String\t#2 String\n1\ta\tb\n0\tc\td\n"
    with pytest.raises(InputError, match=r"label_column\. The columns are: 'Quality', '#1 String'"):
        read(tmp_path, text)
    with pytest.raises(InputError, match="seems to start with a header"):
        read(tmp_path, text, label_column="1")


def test_scores_are_no_classes_unless_they_are_listed(tmp_path):
    text = "text,label\na,0\nb,0.5\nc,1.0\n"
    with pytest.raises(InputError, match=r"line 3: '0\.5'.*kind=regression"):
        read(tmp_path, text)
    assert len(labelled(read(tmp_path, text, labels=["0", "0.5", "1"]))) == 3


def test_a_folder_for_each_label(tmp_path):
    files = {
        f"{s}/{k}/{n}.txt": f"A {k},\nlabel {n}"
        for s in ("train", "test")
        for k in "ab"
        for n in (0, 1)
    }
    expected = [(f"A {k},\nlabel {n}", k) for k in "ab" for n in (0, 1)]
    assert labelled(read(tmp_path, files)) == expected
    files |= {"train/unsup/0.txt": "?", "train/urls_a.txt": "x\ny\n"}
    with pytest.raises(InputError, match=r"skip_labels=\[unsup\]"):
        read(tmp_path, files)
    reading = read(tmp_path, files, skip_labels=["unsup"])
    assert labelled(reading) == expected and "urls_a.txt" in str(reading.notes)
    bare = {name[5:-4]: text for name, text in files.items() if name.startswith("test")}
    with pytest.raises(InputError, match="test_share"):
        read(tmp_path / "bare", bare)
    assert labelled(read(tmp_path / "bare", bare, test_share=0.5), "test") == expected


@pytest.mark.parametrize(
    ("texts", "answers"),
    [
        (("{}_text.txt", "a, b\nc\n"), ("{}_labels.txt", "1\r\n0\r\n\r\n")),
        (("{}.jsonl", '{"text": "a, b"}\n{"text": "c"}'), ("{}.labels", "label\n1\n0")),
        (("{}.csv", 'id,text\n7,"a, b"\n8,c\n'), ("{}_labels.csv", "id,label\n8,0\n7,1\n")),
    ],
)
def test_labels_in_a_file_of_their_own(tmp_path, texts, answers):
    files = {
        name.format(split): text for name, text in (texts, answers) for split in ("train", "val")
    }
    assert labelled(read(tmp_path, files)) == [("a, b", "1"), ("c", "0")]
    with pytest.raises(InputError, match=r"train.* has 2 example.*train.*labels.* has 1 answer"):
        read(tmp_path, files | {answers[0].format("train"): "1\n"})


@pytest.mark.parametrize(
    "row",
    [
        QUESTION | {"options": ["A)nail", "B)ice", "C)coin"], "rationale": "B", "correct": "B"},
        QUESTION | {"options": ["(a) nail", "(b) ice", "(c) coin"], "answer": ["B"]},
        QUESTION | {"A": "nail", "B": "ice", "C": "coin", "Answer": "B"},
        QUESTION | {"options": {"A": "nail", "B": "ice", "C": "coin"}, "answer": "ice"},
        QUESTION
        | {"choices": {"text": ["nail", "ice", "coin"], "label": [3, 1, 2]}, "answerKey": 1},
        QUESTION | {"mc1_targets": {"choices": ["nail", "ice", "coin"], "labels": [0, 1, 0]}},
        QUESTION | {"options": "['nail', 'ice', 'coin']", "answer": "B"},
        {"goal": "Which melts?", "sol1": "nail", "sol2": "ice", "sol3": "coin", "label": "b"},
        {"questions": [QUESTION | {"options": ["nail", "ice", "coin"], "gold_label": "B"}]},
        {
            "question": {
                "stem": "Which melts?",
                "choices": [
                    {"text": t, "label": str(n)} for n, t in enumerate(["nail", "ice", "coin"], 1)
                ],
            },
            "answerKey": "2",
        },
    ],
)
def test_questions_without_a_passage(tmp_path, row):
    (example,) = read(tmp_path, json.dumps(row), "choice").splits["test"]
    assert (example.texts, example.label) == (["", "Which melts?", "nail", "ice", "coin"], 1)


def test_many_options_and_no_header(tmp_path):
    row = QUESTION | {"options": [f"o{n}" for n in range(40)], "answer": "o33"}
    assert read(tmp_path, json.dumps(row), "choice").splits["test"][0].label == 33
    columns = {"question_column": "1", "answer_column": "4", "header": False}
    (example,) = read(tmp_path, "Which melts?,nail,ice,B\n", "choice", **columns).splits["test"]
    assert (example.texts[1:], example.label) == (["Which melts?", "nail", "ice"], 1)


@pytest.mark.parametrize(
    ("question", "filled"),
    [
        ("What is x_1?", "What is x_1? it"),
        ("When max_len is x_{n}, __init__ _ .", "When max_len is x_{n}, __init__ it ."),
        ("Is rain_log_2 behind the _.", "Is rain_log_2 behind the it."),
        ("渡船在_开出。", "渡船在it开出。"),
        ("It opens at____every day.", "It opens atitevery day."),
    ],
)
def test_an_underscore_inside_a_word_is_no_blank(question, filled):
    assert fill_in_option(question, "it") == filled


@pytest.mark.parametrize("header", ["", '{"header": {"dataset": "Harbour"}}\n'])
@pytest.mark.parametrize(
    "given",
    [
        {"answers": ["velm"], "detected_answers": [{"text": "velm", "char_spans": [[20, 23]]}]},
        {
            "answers": ["Velm"],
            "detected_answers": {"text": ["Velm"], "char_spans": [{"start": [20], "end": [23]}]},
        },
        {"answers": [{"text": "Velm", "start": 20}]},
    ],
)
def test_a_file_s_own_offsets_are_used(tmp_path, header, given):
    row = {
        "context": "Velm is small. Sail Velm.",
        "qas": [{"question": "Where?", "qid": "t1"} | given],
    }
    reading = read(tmp_path, header + json.dumps(row), "span")
    (example,) = reading.splits["test"]
    assert (example.id, example.span, example.answers[0].lower()) == ("t1", [20, 24], "velm")
    assert ("about the file" in str(reading.notes)) == bool(header)


WORDS = "".join(
    f"{n}\t{w}\t_\t{p}\t_\t_\t0\troot\t_\t_\n" for n, w, p in [(1, "Zoë", "X"), (2, "ran", "Y")]
)


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("probe", f"# text = Zoë ran\n{WORDS}\n{WORDS}"),
        ("tagging", "Zoë B-PER\nran O\n\nSo O\nZoë B-PER\n"),
        ("regression", "sentence1\tsentence2\tscore\nZoë\tb\t1.5\n\nc\td\t2\n"),
    ],
)
def test_ordinary_variants_give_the_clean_files_examples(tmp_path, kind, text):
    clean = read(tmp_path, text, kind).splits
    assert len(clean["test"]) == 2
    for variant in (
        text.encode("utf-8-sig"),
        text.replace("\n", "\r\n").encode("utf-16"),
        text.replace("\n\n", "\n \t\n"),
        text.rstrip(),
    ):
        assert read(tmp_path, variant, kind).splits == clean


@pytest.mark.parametrize("kind", ["classification", "regression", "wordsim"])
@pytest.mark.parametrize("size", [0, 2, 4, 200])
def test_a_truncated_parquet_file_is_called_that(tmp_path, kind, size):
    content = (b"PAR1\x15\x04\xff" + b"some long text " * 20)[:size]
    with pytest.raises(InputError, match="Parquet file. It is cut short"):  # noqa: RUF043
        read(tmp_path, {"train.parquet": content, "test.parquet": content}, kind)
