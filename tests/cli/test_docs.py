"""The manual's programs run, and its links, keys and paths exist.

Blocks marked `sh` are run. Those marked `bash` need a cluster, a download or real data, so their
commands are only resolved.
"""

import json
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from lm_ablate.cli.arguments import parse_arguments
from lm_ablate.config.resolve import resolve_study
from tests.support import NOUNS, PUBLISHED, REPOSITORY, RESULTS

BRIEF = ["seeds=1", "train.tokens=1024", "evals.heldout.tokens=512"]
TINY = ["scale=smoke", "tokenizer.vocab_size=330"]
PAGES = {
    file.relative_to(REPOSITORY).as_posix(): file.read_text("utf-8")
    for file in [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").rglob("*.md"))]
}
CODE_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)


def sections(text):
    """For each heading's anchor, the text from there to the next heading."""
    code = [range(*block.span()) for block in CODE_BLOCK.finditer(text)]
    lines = re.finditer(r"^#+ (.*)", text, re.MULTILINE)
    headings = [line for line in lines if not any(line.start() in block for block in code)]
    ends = [*(heading.start() for heading in headings[1:]), len(text)]
    return {
        re.sub(r"[^\w -]", "", heading[1]).lower().replace(" ", "-"): text[heading.start() : end]
        for heading, end in zip(headings, ends, strict=True)
    }


def blocks(place, *languages):
    """The code blocks of a page, or with `PAGE#ANCHOR` those of one section."""
    page, _, anchor = place.partition("#")
    text = sections(PAGES[page])[anchor] if anchor else PAGES[page]
    return [code for language, code in CODE_BLOCK.findall(text) if language in languages]


def commands(texts):
    lines = "".join(texts).replace("\\\n", " ").splitlines()
    split = (shlex.split(line, comments=True) for line in lines)
    return [words[1:] for words in split if words and words[0].endswith("lm-ablate")]


def follow(place, here, settings=(), model=None):
    """Save the blocks that start with a file's name, and run the commands."""
    (here.folder / "my_text").mkdir(exist_ok=True)
    shutil.copy("text.jsonl", "my_text")
    for text in blocks(place, "yaml", "python"):
        if re.match(r"# \w", text):
            here.write(text.splitlines()[0].removeprefix("# "), text)
    given = commands(blocks(place, "sh"))
    assert given, place
    for words in given:
        if model:
            words = [word.replace("runs/pretrain/KEY", str(here.stage(model))) for word in words]
        if words[0] in ("run", "tune"):
            words = [*words, *BRIEF, *settings]
        here.run(*words)


def execute(code, replacements):
    """Runs a program of the manual, and returns its variables."""
    for old, new in replacements.items():
        assert old in code
        code = code.replace(old, new)
    variables = {}
    exec(code, variables)
    return variables


def test_the_readme(here):
    follow("README.md", here, TINY)
    assert {arm for arm, *_ in here.scores("ablation")} == {"AdamW", "Muon", "no memory", "memory"}

    # The README quotes the report of the shipped study `defaults`.
    ours, shipped = (
        resolve_study(study, ["corpus.path=my_text"]) for study in ("ablation.yaml", "defaults")
    )
    assert [arm.settings for arm in ours.arms] == [arm.settings for arm in shipped.arms]


@pytest.mark.slow  # .ci/install follows it too.
def test_the_tutorial_in_real_processes(here):
    subprocess.run([sys.executable, REPOSITORY / ".ci/tutorial.py"], check=True)
    assert "Scores by rung" in here.report("table.md", "comb")
    assert (here.folder / "my-model/config.json").exists()


@pytest.mark.lengthy
def test_the_first_study_from_the_shell_and_from_python(here):
    follow("docs/guides/studies.md", here)
    assert "no memory" in here.report("table.md", "memory")

    (code,) = blocks("docs/guides/python.md#running-a-study", "python")
    found = execute(code, {'"scale=smoke"': f'"scale=smoke", *{BRIEF}'})["found"]
    assert set(found.scores.arm) == {"BERT", "DAE + XL", "XLNet", "no memory"}


@pytest.mark.lengthy
def test_comparing_a_table(here):
    page = "docs/guides/compare.md"
    here.write("scores.csv", *blocks(page, "csv"))
    compared, power = (here.run(*words).output for words in commands(blocks(page, "sh")))
    assert "muon is better than adamw in val_loss at 1B tokens" in compared
    assert power == "No comparison is open.\n"
    assert execute(*blocks(page, "python"), {})["found"].effects.verdict.item() == "better"


@pytest.mark.lengthy
def test_own_text(here):
    follow("docs/guides/text.md", here, TINY)
    assert ("run", 0, "cloze", "loss") in here.scores("adhoc")
    assert "Slopes" in here.report("table.md", "scaling")

    (code,) = blocks("docs/guides/python.md#your-own-lightning-trainer", "python")
    assert execute(code, {"max_steps=1000": "max_steps=2"})["model"].steps_done == 2


@pytest.mark.lengthy
def test_own_tasks(here):
    for split in ("train", "dev"):
        here.write(f"reviews/{split}.tsv", (here.folder / f"pets/{split}.tsv").read_text())
    rows = [
        {"context": f"The {noun} is old.", "question": "What?", "answer": noun} for noun in NOUNS
    ]
    here.write("manuals.json", json.dumps(rows))
    follow("docs/guides/tasks.md", here, TINY)
    assert {name for _, _, name, _ in here.scores("mine")} == {"reviews", "manuals", "heldout"}


@pytest.mark.lengthy
def test_word_vectors_and_elmo(here):
    here.write("my_text/names.txt", "The sailor sees Old Tom.")
    follow("docs/reference/models.md#word-vectors-recurrent-networks-and-elmo", here, TINY)
    assert len({arm for arm, *_ in here.scores("history")}) == 8  # Two arms have no such evals.
    follow("docs/guides/trained-models.md#exporting-token-vectors", here, model="skip-gram, seed 0")
    assert (here.folder / "vectors.txt").exists()
    follow("docs/reference/models.md#elmo", here, TINY)
    assert len({arm for arm, *_ in here.scores("adhoc")}) == 4


def test_showing_loading_and_generating(here):
    follow("docs/reference/models.md#drawing-the-masks", here)
    assert (here.folder / "masks.svg").exists()

    here.run("run", here.study("evals: []"))
    follow("docs/guides/trained-models.md#generating-text", here, model="run, seed 0")
    (code,) = blocks("docs/guides/trained-models.md#loading-a-model", "python")
    variables = execute(code, {"runs/pretrain/KEY": str(here.stage("run, seed 0"))})
    assert variables["states"].shape[:2] == variables["tokens"].shape


@pytest.mark.lengthy
def test_the_recipes(here):
    follow("docs/guides/training.md#comparing-recipes", here)
    arms = {arm for arm, *_ in here.scores("today")}
    assert arms == {"classic", "Muon", "modern", "causal first"}
    assert "factors at once: backbone" not in here.report("table.md", "today")


@pytest.mark.lengthy
def test_the_tuning(here):
    follow("docs/guides/training.md#searching-other-hyperparameters", here)
    assert "best settings of its own search" in here.report("table.md", "tuned")


@pytest.mark.lengthy
def test_the_ladder(here):
    (text,) = blocks("docs/guides/ladders.md", "yaml")
    here.write("climb.yaml", re.sub(r"(\d)M\b", r"\1k", text))
    (here.folder / "my_text").mkdir()
    shutil.copy("text.jsonl", "my_text")
    run, power = commands(blocks("docs/guides/ladders.md", "sh"))
    here.run(*run, *TINY, "seeds=1", "evals=[heldout]")
    here.run(*power)
    assert "Scores by rung" in here.report("table.md", "climb")


@pytest.mark.lengthy
def test_the_users_own_classes_from_outside_the_checkout(here, monkeypatch):
    for split, count in (("train", 20), ("test", 5)):
        lines = (
            f"{n} the {noun} {'old ' * i}\n" for n, noun in enumerate(NOUNS) for i in range(count)
        )
        here.write(f"ratings/{split}.txt", "".join(lines))
    follow("docs/guides/extending.md", here)
    assert ("infill", 0, "cloze", "chain_loss") in here.scores("infill")
    assert {arm for arm, _, _, metric in here.scores("rating") if metric == "absolute_loss"} == {
        "transformer",
        "bag",
    }
    assert 0 < float(here.scores("adhoc")["run", 0, "alike", "cosine"]) <= 1
    assert len((here.folder / "infill.py").read_text().splitlines()) <= 30

    planned = here.run("run", "rating.yaml", "scale=smoke", *BRIEF, "--dry-run").output
    here.write("rating.py", (here.folder / "rating.py").read_text() + "# edited\n")
    again = here.run("run", "rating.yaml", "scale=smoke", *BRIEF, "--dry-run").output
    changed = {tuple(line.split()) for line in set(again.splitlines()) - set(planned.splitlines())}
    assert {line[0]: line[-1] for line in changed if line[0] in ("eval", "pretrain")} == {
        "eval": "2"
    }

    monkeypatch.syspath_prepend(here.folder)
    (code,) = (text for text in blocks("docs/guides/extending.md", "python") if "Trainer" in text)
    model = execute(code, {})["model"]
    del sys.modules["infill"]
    assert model.steps_done == 20


def test_the_commands_that_are_not_run_resolve(here):
    for page in PAGES:
        for words in commands(blocks(page, "bash")):
            options = parse_arguments([word for word in words if "$" not in word])
            if words[0] == "run" and not options.words[0].endswith(".yaml"):
                if "=" in options.words[0]:
                    assert resolve_study(None, options.words).arms
                else:
                    assert resolve_study(options.words[0], options.words[1:]).arms


@pytest.mark.parametrize("name", PUBLISHED)
def test_each_published_report_is_linked_and_has_its_command(name):
    assert f"(../results/{name}/table.md)" in PAGES["docs/results.md"]
    table = (RESULTS / name / "table.md").read_text("utf-8")
    (command,) = commands([table.split("```")[1]])
    pages = ("docs/reference/methods.md", "docs/reference/transfer.md")
    assert command in commands(text for page in pages for text in blocks(page, "bash"))


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    source = REPOSITORY / page
    prose = CODE_BLOCK.sub("", PAGES[page])
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = source.parent / file if file else source
        assert target.exists(), file
        if anchor:
            assert anchor in sections(target.read_text("utf-8")), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    table = sections(PAGES["README.md"])["manual"]
    assert set(re.findall(r"\]\((docs/[^)]+)\)", table)) == PAGES.keys() - {"README.md"}


@pytest.mark.parametrize("page", PAGES)
def test_the_files_and_modules_that_a_page_names_exist(page):
    text = PAGES[page]
    files = re.findall(r"(?<![\w/~.])(?:tests|tools|sweeps|conf)/[\w/.]*\w", text)
    assert [file for file in files if not (REPOSITORY / file).exists()] == []
    for module in re.findall(r"python -m ([\w.]+)", text):
        path = REPOSITORY.joinpath(*module.split("."))
        assert path.with_suffix(".py").exists() or (path / "__main__.py").exists(), module


def test_the_keys_that_the_manual_names_exist(here):
    listed = set(re.findall(r"(?<= )([\w.]+)=", here.run("list", "keys").output))
    owners = "corpus|tokenizer|data|objective|targets|head|backbone|train|trainer|finetune|launcher"
    prose = CODE_BLOCK.sub("", "".join(PAGES.values()))
    named = set(re.findall(rf"`'?((?:{owners})\.[a-z_0-9]+)[`=:]", prose))
    file_names = {"tokenizer.json", "tokenizer.model", "train.tsv", "train.csv"}
    listed |= {key.rpartition(".")[0] for key in listed}  # Such as `launcher.pretrain`.
    assert len(named) > 50
    assert named - listed - file_names - {"objective.step"} == set()  # The tutorial's own class.
