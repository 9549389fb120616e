"""The `evals.NAME.*` settings that several kinds of eval share. Each kind's module adds its own.

A class named `...Data` holds the settings that decide the examples, and one named `...Options`
holds all of an eval's settings.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from annotated_types import Interval

from lm_ablate.errors import InputError, require_choice
from lm_ablate.settings import (
    AUTO,
    LARGEST,
    Auto,
    Count,
    FractionBelowOne,
    NonNegative,
    Positive,
    PositiveFraction,
    Setting,
    Trait,
    Whole,
    settings_of,
)
from lm_ablate.text.reading.corpus import TextFormat

TEXT_READING = tuple(each.name for each in fields(TextFormat))
FEWEST_FINETUNING_STEPS = 200  # Fine-tuning for fewer steps gets a warning.
_RATE_OUTSIDE_A_STUDY = 2e-4  # For `auto`, which only a study can search.

MetricNames = Annotated[list[str], Trait.NOT_IN_KEY]
SequenceLength = Annotated[int, Interval(ge=8, le=LARGEST)]


class OptionGroup:
    """Some of an eval's settings. `__post_init__` checks them against each other.

    It must call `super().__post_init__()`, so that each base of a class gets its turn. The ranges
    and choices of single settings are enforced by the study that reads them.
    """

    unused_settings: ClassVar[tuple[str, ...]] = ()  # Inherited fields that a study cannot set.

    def __post_init__(self) -> None:
        pass

    def _require(self, holds: bool, key: str, demand: str) -> None:
        if not holds:
            raise InputError(f"{key} is {getattr(self, key)}; it must {demand}.")


def offered_settings(options: type[OptionGroup]) -> dict[str, Setting]:
    declared = settings_of(options).items()
    return {name: each for name, each in declared if name not in options.unused_settings}


@dataclass
class EvalOptions(OptionGroup):
    """The settings of every eval.

    Args:
        kind: What the eval does: one of the built-in kinds, or your own as `FILE.py:Name`.
        title: The eval's title in the report.
        metrics: The metrics that the report's table shows. If it is empty, the table shows the
            kind's own metrics, without those for single subsets or lengths. `scores.csv` always
            has all of them.
        skip: Leaves the eval out for this arm.
        get_from: Where the eval's files can be obtained. The error that asks for `path` quotes it.
        pretrain_seeds: Only the models of the study's first so many seeds get this eval. By default
            all of them do.
    """

    kind: str = ""
    title: Annotated[str | None, Trait.NOT_IN_KEY] = None
    metrics: MetricNames = field(default_factory=list)
    skip: Annotated[bool, Trait.NOT_IN_KEY] = False
    get_from: Annotated[str | None, Trait.NOT_IN_KEY] = None
    pretrain_seeds: Annotated[Count | None, Trait.NOT_IN_KEY] = None


@dataclass
class TextData(OptionGroup, TextFormat):
    """Where an eval's held-out text comes from.

    Args:
        path: Files with a text of the eval's own, which are read as a corpus is. By default the
            eval scores documents that are held out of the corpus.
        shared: Scores all arms on one held-out text, even if their corpora differ.
        validation_share: The fraction of the text at `path` that is set aside for tuning, and is
            not reported.
    """

    path: str | None = None
    shared: bool = True
    validation_share: FractionBelowOne = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in (*TEXT_READING, "validation_share"):
            if not self.path and getattr(self, key) != getattr(TextData, key):
                raise InputError(f"{key} has no effect without the eval's own `path`.")


@dataclass
class TextOptions(EvalOptions, TextData):
    """The settings of an eval that scores held-out text."""


@contextmanager
def corpus_errors_named_for(owner: str) -> Iterator[None]:
    """Makes the corpus reader's errors name `owner.KEY`, for when it reads an eval's own text."""
    try:
        yield
    except InputError as error:
        message = str(error)
        for key in ("path", *TEXT_READING):
            message = message.replace(f"corpus.{key}", f"{owner}.{key}")
        raise InputError(message) from error


@dataclass
class ScoringLimit(OptionGroup):
    """A limit on the scored examples.

    Args:
        test_examples: The most examples that are scored, and the most that are used for
            validation. Whole groups of related examples are taken, except that `blimp` takes pairs
            from every paradigm.
    """

    test_examples: Count | None = None


@dataclass
class ExampleLimits(ScoringLimit):
    """These decide the examples, and are also part of `Recipe`, so that `finetune.KEY` sets them.

    Args:
        train_examples: The most examples that are trained on. Whole groups of related examples are
            taken.
    """

    train_examples: Count | None = None


@dataclass
class TaskData(ScoringLimit):
    """Where a task's examples come from. Subclasses add all else that decides how they are read.

    Args:
        path: The task's folder, a zip or tar archive of one, or a single file.
        dataset: The data set on the Hugging Face Hub that is downloaded if there is no `path`.
        dataset_config: The configuration of that data set. `*` takes all of them.
        revision: The branch, tag or commit of that data set.
        builtin: Data that is built on this machine if there is no `path`. `sotu` gives the
            `century` task.
        encoding: The files' encoding: any Python codec, such as `gb18030`.
        quotes: What quotation marks in a table mean. With `csv` they enclose cells, and with
            `literal` they are part of the text. `auto` tells the two apart, or asks.
        validation_share: The fraction of the training data that is set aside for choosing the
            learning rate and other settings. It is never trained on.
        subsets: Words in the files' paths that divide the scored examples, such as
            `[matched, mismatched]`. Each gets a metric `accuracy_WORD`. Only `classification`,
            `choice`, `completion` and `blimp` take them.
        main_subset: The subset that `accuracy` covers. By default it covers all examples.
        published_train: The size of the published training set, by which it is recognised.
        published_test: The size of the published split that is reported, as a list with one entry
            for each subset. Data of any other size is marked in the column's title.
        other_title: The title that replaces `title` if the data does not have the published size.
    """

    path: str | None = None
    dataset: str | None = None
    dataset_config: str | None = None
    revision: str | None = None
    builtin: Literal["sotu"] | None = None
    encoding: str = "utf-8"
    quotes: Literal["auto", "csv", "literal"] = "auto"
    validation_share: FractionBelowOne = 0.05
    subsets: list[str] = field(default_factory=list)
    main_subset: str | None = None
    published_train: Count | None = None
    published_test: list[Count] = field(default_factory=list)
    other_title: str | None = None

    has_training: ClassVar[bool] = False  # Whether it needs examples to train on.
    has_any_file_names: ClassVar[bool] = False  # Such as `eng.train` or `emerging.test.annotated`.
    may_have_label_folders: ClassVar[bool] = False  # A folder per label, with a file per example.
    finds_own_files: ClassVar[bool] = False  # Its reader is given `path`, and no split's files.
    scores_subsets: ClassVar[bool] = False  # Errors may then suggest `subsets`.
    is_checked_for_overlap: ClassVar[bool] = True  # With the training text.
    is_capped_evenly: ClassVar[bool] = False  # A limit takes from every group, and not whole ones.

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("main_subset", self.main_subset, (None, *self.subsets))
        sizes = (0, len(self.subsets) or 1)
        self._require(len(self.published_test) in sizes, "published_test", "hold a size per subset")

    def listed_files(self) -> dict[str, Path]:
        """By name, the files that it reads, if other settings than `path` say which."""
        return {}

    def _refuse_subsets(self, what: str) -> None:
        self._require(not self.subsets, "subsets", f"be empty for {what}")


@dataclass
class FileOptions(EvalOptions, TaskData):
    """The settings of an eval that reads its examples from files."""


@dataclass
class UnsplitData(TaskData):
    """Examples that come without a training split.

    Args:
        validation_share: The fraction of the examples that is set aside for tuning, and is not
            reported.
    """

    validation_share: FractionBelowOne = 0.0


@dataclass
class LabelledData(TaskData, ExampleLimits):
    """Examples with one split to train on and another to report.

    Args:
        train_split: The name of the training split, or of its file or folder in `path`.
        test_split: The name of the reported split. By default it is `test`, or else `dev`.
        test_share: Reports this fraction of `test_split`, and trains on the rest of it. 1 leaves
            nothing to train on, and so needs `epochs=0`.
        group_column: Rows with the same value in this column always stay in the same split, and
            are resampled together for confidence intervals.
    """

    train_split: str = "train"
    test_split: str | None = None
    test_share: PositiveFraction | None = None
    group_column: str | None = None

    has_training: ClassVar[bool] = True


@dataclass
class DelimitedData(TaskData):
    """Examples that may come as a table.

    Args:
        delimiter: What separates a table's cells: any text, or `tab`. `space` cuts a line once,
            after its first word, or with `label_column=2` before its last. By default the table's
            content decides.
    """

    delimiter: str | None = None


@dataclass
class RowData(LabelledData, DelimitedData):
    """Files with one example in each row.

    Args:
        header: Whether a table has a header. By default its content decides. Without a header,
            columns are named by their position, from 1.
    """

    header: bool | None = None


@dataclass
class TableData(RowData):
    """Rows with a text or a pair of texts, and a label or a score.

    Args:
        text_columns: The column of the text, or the two columns of a pair, by name or position. By
            default they are found by their names.
        label_column: The column of the label or score, by name or position. By default it is found
            by its name.
    """

    text_columns: list[str] = field(default_factory=list)
    label_column: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(len(self.text_columns) <= 2, "text_columns", "name one column or two")


@dataclass
class QuestionData(RowData):
    """Rows with a passage, a question and its answer.

    Args:
        passage_column: The column of the passage. By default it is found by its name.
        question_column: The column of the question. By default it is found by its name.
        answer_column: The column of the answer. By default it is found by its name.
    """

    passage_column: str | None = None
    question_column: str | None = None
    answer_column: str | None = None


@dataclass
class WordData(LabelledData):
    """Files with one word on each line."""

    has_any_file_names: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._refuse_subsets("labelled words")
        self._require(not self.group_column, "group_column", "be unset: documents are the groups")


@dataclass
class Recipe(ExampleLimits):
    """How to fine-tune. `finetune.KEY` sets one of these for every task.

    Args:
        length: The sequence length: the most tokens in one input. With learned positions, it may
            not exceed the length of pre-training.
        batch: The batch size: the examples, or a span task's windows, in one optimiser step.
        micro_batch: The most examples that are computed at once. A smaller number saves memory by
            accumulating gradients.
        epochs: The number of passes over the training data, which may be fractional. 0 scores an
            imported head as it is.
        steps: The number of optimiser steps. If it is set, it replaces `epochs`.
        rate: The peak learning rate. `auto` searches for each arm's best. With a list, each model
            is fine-tuned at every rate, and the best on the validation data is reported.
        warmup: The learning rate's linear warm-up: a fraction of the steps if it is below 1, and
            otherwise a number of steps.
        optimizer: `adamw`, or `muon` for the backbone's hidden matrices and AdamW for the rest,
            whatever pre-training used.
        weight_decay: The weight decay, which spares biases and norms.
        layer_decay: Layer-wise learning rate decay: each layer's rate as a fraction of that of the
            layer above. The embeddings and the head get the full rate.
        layer_decay_on: What `layer_decay` scales. `gradients` scales them after clipping, as
            XLNet's code does, and Adam undoes most of that.
        dropout: The dropout probability in the backbone and the head, whatever pre-training used.
        bidirectional: Lifts an autoregressive model's causal mask. It is an error in an arm that
            has no such mask.
        frozen: Freezes the backbone, and trains only the head and ELMo's mix of layers.
        prune_heads: Also scores the fine-tuned model with fewer and fewer attention heads.
        oracle: Also scores this many evenly spaced checkpoints on the reported split, and gives the
            best one's scores as `METRIC_oracle`. Many papers report that figure, which is
            optimistic.
        seeds: The number of fine-tuning runs for each pre-trained model.
    """

    length: SequenceLength = 128
    batch: Count = 32
    micro_batch: Annotated[Count | None, Trait.NOT_IN_KEY] = None
    epochs: NonNegative = 2
    steps: Whole | None = None
    rate: Positive | list[Positive] | Auto = AUTO
    warmup: NonNegative = 0.1
    optimizer: Literal["adamw", "muon"] = "adamw"
    weight_decay: NonNegative = 0.01
    layer_decay: PositiveFraction = 1.0
    layer_decay_on: Literal["rates", "gradients"] = "rates"
    dropout: FractionBelowOne = 0.1
    bidirectional: bool = False
    frozen: bool = False
    prune_heads: bool = False
    oracle: Whole = 0
    seeds: Annotated[Count, Trait.NOT_IN_KEY] = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(self.trains or not self.oracle, "oracle", "be 0 without training steps")
        if self.frozen:
            self._require(self.optimizer == "adamw", "optimizer", "be adamw for a frozen backbone")
        self._require(not self.steps or self.warmup <= self.steps, "warmup", "be at most `steps`")
        if len(self.rates) > 1:
            self._require(self.trains, "rate", "be one number if there are no training steps")
        if isinstance(self, LabelledData) and self.trains:  # `finetune.*` alone has no data.
            if len(self.rates) > 1 or self.rate == AUTO:
                demand = "be above 0, since the learning rate is chosen on that part. Or set `rate`"
                self._require(self.validation_share > 0, "validation_share", demand)
            if self.test_share == 1:
                raise InputError(
                    "test_share is 1, which leaves nothing to train on. Set epochs to 0."
                )

    @property
    def rates(self) -> list[float]:
        if self.rate == AUTO:
            return [_RATE_OUTSIDE_A_STUDY]
        return self.rate if isinstance(self.rate, list) else [self.rate]

    def steps_over(self, items: int) -> int:
        by_epochs = math.ceil(self.epochs * math.ceil(items / self.batch))
        return by_epochs if self.steps is None else self.steps

    @property
    def trains(self) -> bool:
        return (self.epochs if self.steps is None else self.steps) > 0


@dataclass
class Extensible:
    """For the kinds of task to which a user can add metrics.

    Args:
        torchmetrics: Further metrics from torchmetrics, each as `torchmetrics.NAME._target_` with
            its arguments beside it.
    """

    torchmetrics: dict[str, dict[str, Any]] = field(default_factory=dict)
