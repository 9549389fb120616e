"""Our tokenizers in the form that `AutoTokenizer` loads."""

import re
from dataclasses import asdict
from typing import Any

from lm_ablate.errors import InputError
from lm_ablate.text.tokenizers.base import WORD_MARK, SentencePieceTokenizer, Tokenizer
from lm_ablate.text.tokenizers.hugging_face import HuggingFaceTokenizer, parse_definition

_APART = "\x01"
_PROBES = ["The  ﬁrst café,\tZoe\u0308's “Plan B”…\n", " 我喜欢北京～ 🙂", "a <mask> [CLS] <0x41>"]


def their_tokenizer(
    transformers: Any, ours: Tokenizer, template: str | None, **options: Any
) -> Any:
    """`template` frames a pair of texts; a single one is framed alike, without B and its SEP."""
    from tokenizers.processors import TemplateProcessing

    if isinstance(ours, SentencePieceTokenizer):
        backend, probes = _from_sentencepiece(ours)
    elif isinstance(ours, HuggingFaceTokenizer):
        backend, probes = parse_definition(ours.definition), []
    else:
        raise InputError(f"A {type(ours).__name__} has no counterpart in transformers.")
    names = {role: backend.id_to_token(number) for role, number in asdict(ours.specials).items()}
    backend.no_truncation()
    backend.no_padding()
    pair = (template or "$A $B").format(**names).split()
    backend.post_processor = TemplateProcessing(
        single=[part for part in pair if not part.startswith("$B") and part != f"{names['sep']}:1"],
        pair=pair,
        special_tokens=[(names[role], getattr(ours.specials, role)) for role in ("cls", "sep")],
    )
    names["eos"] = names.pop("eod")
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        split_special_tokens=True,  # Text that spells a special stays text, as it does here.
        **{f"{role}_token": name for role, name in names.items()},
        **options,
    )
    for probe in probes:
        if theirs.encode(probe, add_special_tokens=False) != ours.encode(probe):
            raise InputError(f"The tokenizer cannot be exported: {probe!r} would get other ids.")
    return theirs


def _from_sentencepiece(ours: SentencePieceTokenizer) -> tuple[Any, list[str]]:
    """Its counterpart, and texts to try it on.

    Not by transformers' converters, which each add the habits of one published model.
    """
    import tokenizers
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    proto = ModelProto.FromString(ours.model)
    kinds, trainer = ModelProto.SentencePiece, proto.trainer_spec
    symbols = [piece.piece for piece in proto.pieces if piece.type == kinds.USER_DEFINED]
    unknown = next(i for i, piece in enumerate(proto.pieces) if piece.type == kinds.UNKNOWN)
    # A special that we added may be spelt like an ordinary piece of the user's.
    own = [piece.piece for piece in proto.pieces]
    added = [f"<{name}>" if name in own else name for name in ours.pieces()[len(own) :]]
    model: Any
    if trainer.model_type == trainer.UNIGRAM:
        scored = [(piece.piece, piece.score) for piece in proto.pieces]
        model = tokenizers.models.Unigram(scored, unknown, trainer.byte_fallback)
    elif trainer.model_type == trainer.BPE:
        model = tokenizers.models.BPE(
            {name: number for number, name in enumerate(own)},
            _merges({p.piece: p.score for p in proto.pieces if p.type == kinds.NORMAL}),
            unk_token=own[unknown],
            fuse_unk=True,
            byte_fallback=trainer.byte_fallback,
        )
    else:
        raise InputError("Only unigram and BPE SentencePiece models can be exported.")

    backend = tokenizers.Tokenizer(model)
    backend.normalizer = _normalizer(proto.normalizer_spec)
    controls = [p.piece for p in proto.pieces if p.type in (kinds.CONTROL, kinds.UNKNOWN)]
    # Their unigram model would find a control or byte piece in the text. A cut inside stops it.
    insides = [f"{re.escape(name[0])}(?={re.escape(name[1:])})" for name in controls]
    cuts = tokenizers.Regex("|".join(insides + ["<(?=0x[0-9A-F]{2}>)"] * trainer.byte_fallback))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Split(cuts, "merged_with_previous")
    decoders = tokenizers.decoders
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace(WORD_MARK, " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", int(proto.normalizer_spec.add_dummy_prefix)),
        ]
    )
    backend.add_special_tokens(controls + added)
    return backend, _PROBES + [f"a{symbol}b {symbol}" for symbol in symbols]


def _merges(scores: dict[str, float]) -> list[tuple[str, str]]:
    """SentencePiece joins any two neighbours that spell a piece, the best-scoring piece first."""
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]


def _normalizer(spec: Any) -> Any:
    from tokenizers import Regex, normalizers

    steps = []
    if spec.precompiled_charsmap:
        # `Precompiled` drops an accent whose letter it maps, so it gets each character apart.
        steps += [
            normalizers.Replace(Regex(r"\Y"), _APART),
            normalizers.Precompiled(spec.precompiled_charsmap),
            normalizers.Replace(_APART, ""),
            normalizers.NFC(),
        ]
    if spec.remove_extra_whitespaces:
        steps += [normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), "")]
    if spec.add_dummy_prefix:
        steps += [normalizers.Prepend(WORD_MARK)]
    return normalizers.Sequence([*steps, normalizers.Replace(" ", WORD_MARK)])
