"""The arguments and the exit status of `lm-ablate`."""

import argparse
import logging
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from lm_ablate import commands
from lm_ablate.errors import InputError
from lm_ablate.training.stopping import Stopped

_EXAMPLES = """examples:
  lm-ablate run demo
  lm-ablate run xlnet scale=tiny corpus.path=text/ 'evals=[cloze,sst2]' evals.sst2.path=SST-2/
  lm-ablate run objective=mlm,ar,plm backbone=vanilla,xl corpus.path=text/ seeds=3
  lm-ablate run xlnet scale=base launcher=slurm --dry-run
  lm-ablate status xlnet
  lm-ablate check objective=my_objective.py:MyObjective backbone=xl data.overlap=true
  lm-ablate show "the cat sat on the mat" objective=plm objective.k=3

exit status: 0 done, 1 a stage failed, 2 bad input, 128+N stopped by signal N"""


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options, rest = parser.parse_known_args(arguments)
    # argparse alone cannot take `key=value` words on both sides of a flag.
    if rest and ("words" not in options or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    options.words = [*getattr(options, "words", []), *rest]
    logging.basicConfig(format="%(message)s")
    try:
        status: int = options.command(options)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # As after `| head`.
        sys.stdout = None
        return 128 + signal.SIGPIPE
    except OSError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Stopped as stop:
        return 128 + stop.signal_number
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lm-ablate",
        description="Controlled experiments on language-model pre-training.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(
        name: str, command: Callable[[argparse.Namespace], int], text: str
    ) -> argparse.ArgumentParser:
        sub = subparsers.add_parser(name, help=text, description=text)
        sub.set_defaults(command=command)
        if command not in (commands.export, commands.bench, commands.generate):
            if command is commands.show:
                sub.add_argument("sentence", help="in quotes; each word stands for a token")
            words = "a study in sweeps/ or a file, then settings such as seeds=3 or out=FOLDER"
            sub.add_argument("words", nargs="*", metavar="STUDY key=value", help=words)
            sub.add_argument(
                "--config-dir", type=Path, help="a folder with config groups of your own"
            )
        return sub

    run = add("run", commands.run, "run what is missing of a study, then report")
    run.add_argument("--dry-run", action="store_true", help="print the plan and its cost")
    run.add_argument("--cfg", nargs="?", const="job", help="print each arm's resolved settings")
    run.add_argument(
        "-m", "--multirun", action="store_true", help="accepted; a comma list is always a grid"
    )
    add("tune", commands.tune, "search the study's `tune` block, with the same budget for each arm")
    add("status", commands.status, "show what is done, running, queued and failed")
    add("report", commands.report, "write the table and page from whatever has finished")
    add("cancel", commands.cancel, "stop a study's Slurm jobs, and its stages on this machine")
    clean = add("clean", commands.clean, "list the stages that no study uses")
    clean.add_argument("--yes", action="store_true", help="delete them")
    add("check", commands.check, "check each arm's objective and backbone for leaks; needs no text")
    show = add("show", commands.show, "draw who sees whom in a sentence, from the real masks")
    show.add_argument("--image", type=Path, help="also write a .png, .svg or .pdf")
    show.add_argument("--seed", type=int, default=0, help="decides the targets and their order")
    generate = add("generate", commands.generate, "continue a prompt, or fill each ___ in it")
    generate.add_argument("model", help="a run's folder, or a Hugging Face model")
    generate.add_argument("prompt")
    generate.add_argument("--tokens", type=int, default=40, help="at most (default: 40)")
    generate.add_argument("--temperature", type=float, default=0.0, help="default: 0, greedy")
    generate.add_argument("--top-p", type=float, default=1.0)
    generate.add_argument("--seed", type=int, default=0)
    generate.add_argument("--no-cache", action="store_true", help="recompute keys and values")
    export = add("export", commands.export, "write a model for transformers, or its token vectors")
    export.add_argument("run", type=Path, help="a pre-training run's folder, as `status` shows it")
    export.add_argument("target", type=Path, help="a new folder, or for word2vec a new file")
    export.add_argument(
        "--format",
        choices=["transformers", "word2vec", "projector"],
        default="transformers",
        help="the last two are token vectors, as text or for TensorBoard (default: transformers)",
    )
    for sub in (generate, export):
        sub.add_argument(
            "--classes",
            nargs="+",
            default=[],
            metavar="FILE.py:Class",
            help="your own, if it has any",
        )
    bench = add("bench", commands.bench, "time our training steps beside those of transformers")
    bench.add_argument(
        "what",
        nargs="?",
        default="steps",
        choices=["steps", "batches", "corpus", "finetune", "vectors"],
        help="pre-training steps (the default), building batches, preparing a corpus, "
        "fine-tuning BERT-Tiny, or word vectors beside gensim's",
    )
    bench.add_argument("paths", nargs="*", metavar="PATH", help="the corpus, or SST-2's folder")
    for flag, choices in (("--shape", ["narrow", "base"]), ("--objective", ["plm", "mlm", "ar"])):
        bench.add_argument(flag, nargs="+", choices=choices, default=choices, help="default: all")
    bench.add_argument("--pairs", help="for `vectors`: the file of rated word pairs")
    bench.add_argument("--passes", type=int, default=1, help="for `vectors` (default: 1)")
    bench.add_argument("--threads", type=int, default=1, help="for each side (default: 1)")
    bench.add_argument("--device", choices=["auto", "cpu", "gpu"], default="auto")
    bench.add_argument("--json", action="store_true", help="print a list of objects")
    return parser
