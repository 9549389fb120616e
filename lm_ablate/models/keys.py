"""The keys of each shipped objective and backbone. Planning reads this, so it imports no torch."""

from dataclasses import dataclass, field
from typing import ClassVar

from lm_ablate.errors import InputError, require_positive
from lm_ablate.settings import added


def _require_a_chance(dropout: float) -> None:
    if dropout >= 1:
        raise InputError(f"backbone.dropout is {dropout}; it must be below 1.")


# The shared switches that an objective can honour, and the argument that each one fills.
SHARED_SWITCHES = {
    "targets.spans": "spans",
    "targets.unit": "unit",
    "targets.next_sentence": "next_sentence",
    "head.transform": "head_transform",
    "head.bias": "head_bias",
}


@dataclass
class NoKeys:
    switches: ClassVar[tuple[str, ...]] = ()


@dataclass
class PickerlessKeys:
    switches: ClassVar[tuple[str, ...]] = ("targets.next_sentence", "head.transform", "head.bias")


@dataclass
class MaskedKeys:
    rate: float = 0.15
    random: float = 0.1
    unchanged: float = 0.1
    final_rate: float | None = added(None)

    switches: ClassVar[tuple[str, ...]] = tuple(SHARED_SWITCHES)


@dataclass
class GPTBERTKeys(MaskedKeys):
    rate: float = 0.3
    final_rate: float | None = 0.15
    causal: float = 0.0625


@dataclass
class PermutationKeys:
    k: float = 6
    perm_size: int | None = None

    switches: ClassVar[tuple[str, ...]] = tuple(SHARED_SWITCHES)


@dataclass
class QueryMaskedKeys:
    rate: float = 0.15
    final_rate: float | None = added(None)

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
    final_shares: list[float] = added([])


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
    norm: str = added("layer")
    norm_first: bool | None = added(None)  # None is as the variant has it.
    gated: bool = added(False)
    qk_norm: bool = added(False)
    window: int = added(0)
    global_every: int = added(0)

    def __post_init__(self) -> None:
        require_positive("backbone.", self, "inner")
        _require_a_chance(self.dropout)


@dataclass
class VanillaKeys(TransformerKeys):
    variant: str = "bert"
    segments: int | None = added(None)
    positions: str = added("learned")
    rope_base: float = added(10_000.0)
    local_rope_base: float | None = added(None)
    epsilon: float | None = added(None)
    bias: bool = added(True)
    kv_heads: int | None = added(None)
    tied: bool = added(True)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("backbone.", self, "rope_base", "local_rope_base", "epsilon")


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
