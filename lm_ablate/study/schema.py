"""The keys of a study, by section, with their types. `docs/config.md` explains each one.

Planning reads this, so it imports no torch. What needs a model to judge is checked by the
model's own class, before anything runs.
"""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from lm_ablate.errors import InputError, require_choice
from lm_ablate.text.corpus import Corpus
from lm_ablate.text.languages import LANGUAGES


def _require_positive(section: str, options: Any, *names: str) -> None:
    for name in names:
        value = getattr(options, name)
        if value is not None and value <= 0:
            raise InputError(f"{section}{name} is {value}; it must be above 0.")


def _require_a_chance(dropout: float) -> None:
    if dropout >= 1:
        raise InputError(f"backbone.dropout is {dropout}; it must be below 1.")


@dataclass
class StudyKeys:
    """One value for the whole study."""

    seeds: int = 1
    evals: list[str] = field(default_factory=lambda: ["cloze"])
    hold: str = "tokens"
    name: str | None = None
    out: str = "."

    def __post_init__(self) -> None:
        _require_positive("", self, "seeds")
        require_choice("hold", self.hold, ("tokens", "flops", "predicted"))


@dataclass
class ArmKeys:
    pretrained: str | None = None
    seed_offset: int = 0
    expect_leak: bool = False
    eval_at: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not all(0 < fraction <= 1 for fraction in self.eval_at):
            raise InputError("eval_at lists shares of the training run, such as [0.25, 0.5].")


@dataclass
class CorpusKeys:
    path: list[str] = field(default_factory=list)
    dataset: list[str] = field(default_factory=list)
    dataset_config: list[str] = field(default_factory=list)
    split: str = "train"
    revision: str | None = None
    builtin: str | None = None
    format: str = "auto"
    documents: str = "file"
    encoding: str = "utf-8"
    document_chars: int = 50_000
    heldout: float = 0.01
    phrase_marks: list[str] = field(default_factory=list)
    tokens: int | None = None
    field: str = "text"

    def __post_init__(self) -> None:
        Corpus([], self.format, self.documents, phrase_marks=self.phrase_marks)
        _require_positive("corpus.", self, "document_chars", "tokens")
        require_choice("corpus.builtin", self.builtin, (None, "sotu", *LANGUAGES))
        if not 0 < self.heldout < 1 / 3:
            raise InputError(f"corpus.heldout is {self.heldout}; it must lie between 0 and 1/3.")
        if self.dataset_config and len(self.dataset_config) != len(self.dataset):
            raise InputError("corpus.dataset_config needs one entry for each in corpus.dataset.")


@dataclass
class TokenizerKeys:
    path: str | None = None
    vocab_size: int = 4096
    algorithm: str = "unigram"
    lowercase: bool = True
    sample_chars: int = 4_000_000

    def __post_init__(self) -> None:
        _require_positive("tokenizer.", self, "vocab_size", "sample_chars")
        require_choice("tokenizer.algorithm", self.algorithm, ("unigram", "bpe", "word"))


@dataclass
class DataKeys:
    length: int = 128
    overlap: bool = False
    reuse_len: int | None = None
    segments: int | None = None  # None is 1, or what a pretrained model used.
    cls: str | None = None  # None is "last", or what a pretrained model used.
    direction: str = "forward"


@dataclass
class TargetKeys:
    spans: bool = False
    unit: str = "token"
    phrases: str | None = None
    find_phrases: bool = False
    next_sentence: bool = False


@dataclass
class HeadKeys:
    transform: bool = False


@dataclass
class TrainKeys:
    tokens: int = 0
    batch: int = 16
    rate: float = 1.5e-3
    warmup: float = 0.05
    final_rate: float = 0.0
    weight_decay: float = 0.01
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-6
    clip: float = 1.0

    def __post_init__(self) -> None:
        _require_positive("train.", self, "batch", "rate", "epsilon")
        if max(self.beta1, self.beta2) >= 1:
            raise InputError("train.beta1 and train.beta2 must be below 1.")


@dataclass
class TrainerKeys:
    """How a stage runs. Only `precision` is part of what it computes."""

    precision: str = "fp32"
    accelerator: str = "auto"
    devices: int = 1
    nodes: int = 1
    threads: int = 1  # Sums round differently on more threads, so it never follows the machine.
    workers: int = 0
    micro_batch: int | None = None
    kernels: str = "auto"
    recompute: bool = False
    checkpoint_minutes: float = 5
    keep_optimizer: bool = False
    validations: int = 8
    validation_tokens: int = 16_000

    def __post_init__(self) -> None:
        require_choice("trainer.precision", self.precision, ("fp32", "bf16"))
        require_choice("trainer.accelerator", self.accelerator, ("auto", "cpu", "gpu"))
        require_choice("trainer.kernels", self.kernels, ("auto", "plain", "eager", "compiled"))
        _require_positive("trainer.", self, "devices", "nodes", "threads", "micro_batch")


@dataclass
class LocalKeys:
    jobs: int | None = None
    jobs_per_gpu: int = 1

    def __post_init__(self) -> None:
        _require_positive("launcher.", self, "jobs", "jobs_per_gpu")


@dataclass
class SlurmKeys:
    account: str | None = None
    partition: str | None = None
    qos: str | None = None
    setup: list[str] = field(default_factory=list)
    max_jobs: int = 64
    max_restarts: int = 20
    warning_seconds: int = 180

    def __post_init__(self) -> None:
        _require_positive("launcher.", self, "max_jobs", "warning_seconds")


@dataclass
class ResourceKeys:
    """For one process: `launcher.prepare.*`, `launcher.pretrain.*` and `launcher.finetune.*`."""

    minutes: int = 240
    cpus: int = 2
    memory_gb: float = 8
    partition: str | None = None
    constraint: str | None = None
    gpu_type: str | None = None

    def __post_init__(self) -> None:
        _require_positive("a launcher's ", self, "minutes", "cpus", "memory_gb")


# The shared switches that an objective can honour, and the argument that each one fills.
SHARED_SWITCHES = {
    "targets.spans": "spans",
    "targets.unit": "unit",
    "targets.next_sentence": "next_sentence",
    "head.transform": "head_transform",
}


@dataclass
class NoKeys:
    switches: ClassVar[tuple[str, ...]] = ()


@dataclass
class PickerlessKeys:
    switches: ClassVar[tuple[str, ...]] = ("targets.next_sentence", "head.transform")


@dataclass
class MaskedKeys:
    rate: float = 0.15
    random: float = 0.1
    unchanged: float = 0.1

    switches: ClassVar[tuple[str, ...]] = tuple(SHARED_SWITCHES)


@dataclass
class PermutationKeys:
    k: float = 6
    perm_size: int | None = None

    switches: ClassVar[tuple[str, ...]] = tuple(SHARED_SWITCHES)


@dataclass
class QueryMaskedKeys:
    rate: float = 0.15

    switches: ClassVar[tuple[str, ...]] = tuple(SHARED_SWITCHES)


@dataclass
class ElectraKeys(QueryMaskedKeys):
    generator_size: float = 0.25
    weight: float = 50

    can_hide: ClassVar[bool] = False


@dataclass
class MixtureKeys(PickerlessKeys):
    parts: list[str] = field(default_factory=list)  # Their own keys are `objective.PART.KEY`.
    shares: list[float] = field(default_factory=list)
    in_turn: bool = False


@dataclass
class VectorKeys(NoKeys):
    min_count: int = 5
    rate_factor: float = 10

    is_language_model: ClassVar[bool] = False
    can_hide: ClassVar[bool] = False


@dataclass
class SkipGramKeys(VectorKeys):
    window: int = 5
    negatives: int = 5
    subsample: float = 1e-3


@dataclass
class GloVeKeys(VectorKeys):
    window: int = 15
    count_cap: float = 100
    power: float = 0.75
    cells: int = 2

    has_heldout_loss: ClassVar[bool] = False


@dataclass
class StaticKeys:
    width: int = 128

    has_attention: ClassVar[bool] = False


@dataclass
class RecurrentKeys(StaticKeys):
    layers: int = 2
    cell: str = "lstm"
    carry: bool = True
    dropout: float = 0.0
    init: str = "small"

    def __post_init__(self) -> None:
        _require_a_chance(self.dropout)


@dataclass
class TransformerKeys:
    width: int = 128
    layers: int = 2
    heads: int = 4
    inner: int | None = None
    dropout: float = 0.0
    activation: str = "gelu"
    init: str = "small"

    def __post_init__(self) -> None:
        _require_positive("backbone.", self, "inner")
        _require_a_chance(self.dropout)


@dataclass
class VanillaKeys(TransformerKeys):
    variant: str = "bert"


@dataclass
class XLKeys(TransformerKeys):
    mem_len: int = 0
    clamp_len: int = 0
    activation_dropout: bool = True


@dataclass
class PretrainedBackboneKeys:
    """All that may change in a backbone that has weights. None keeps the checkpoint's value."""

    dropout: float | None = None
    mem_len: int | None = None


FROM_CHECKPOINT = "pretrained"  # In place of a class: whatever the `pretrained` model has.
CONTROL, MIXTURE = "NoPretraining", "Mixture"
CLASS_KEYS: dict[str, dict[str, type]] = {
    "objective": {
        "MaskedLM": MaskedKeys,
        "AutoregressiveLM": PickerlessKeys,
        "PrefixLM": PickerlessKeys,
        "DiffusionLM": PickerlessKeys,
        "SelfHiddenLM": PickerlessKeys,
        "QueryMaskedLM": QueryMaskedKeys,
        "Electra": ElectraKeys,
        MIXTURE: MixtureKeys,
        "PermutationLM": PermutationKeys,
        "ELMo": PickerlessKeys,
        "SkipGram": SkipGramKeys,
        "GloVe": GloVeKeys,
        CONTROL: NoKeys,
        FROM_CHECKPOINT: NoKeys,
    },
    "backbone": {
        "VanillaTransformer": VanillaKeys,
        "TransformerXL": XLKeys,
        "RecurrentNetwork": RecurrentKeys,
        "StaticVectors": StaticKeys,
        FROM_CHECKPOINT: PretrainedBackboneKeys,
    },
}
SECTIONS: dict[str, type] = {
    "": ArmKeys,
    "corpus": CorpusKeys,
    "tokenizer": TokenizerKeys,
    "data": DataKeys,
    "targets": TargetKeys,
    "head": HeadKeys,
    "train": TrainKeys,
    "trainer": TrainerKeys,
}
LAUNCHER_SECTIONS: dict[str, dict[str, type]] = {
    "local": {"launcher": LocalKeys},
    "slurm": {"launcher": SlurmKeys}
    | dict.fromkeys(("launcher.prepare", "launcher.pretrain", "launcher.finetune"), ResourceKeys),
}
