"""One way to fold text and to tell its words, for tokenizers and phrases that `keep_spelling`."""

import unicodedata

import sentencepiece

from lm_ablate.text.reading.sentences import HAN

_NON_JOINER = "\u200c"
WORD = rf"[\w--[{HAN}]]+"  # For `regex.V1`, whose letters include vowel signs and joiners.


def folded(text: str, lowercase: bool = True) -> str:
    """Python would lower İ to two characters, which no word is typed with."""
    text = unicodedata.normalize("NFKC", text)
    return text.replace("İ", "i").lower() if lowercase else text


def normalizer(lowercase: bool) -> sentencepiece.SentencePieceNormalizer:
    """SentencePiece's own, which would leave İ a capital and make the non-joiner a space."""
    usual = sentencepiece.SentencePieceNormalizer(rule_name=rule_name(lowercase))
    rules = {old: new for old, new in usual.Decompile() if old != _NON_JOINER}
    if lowercase:
        rules = {old: new.replace("İ", "i") for old, new in rules.items()} | {"İ": "i"}
    return sentencepiece.SentencePieceNormalizer(
        norm_map=list(rules.items()),
        add_dummy_prefix=True,
        escape_whitespaces=True,
        remove_extra_whitespaces=True,
    )


def rule_name(lowercase: bool) -> str:
    return "nmt_nfkc_cf" if lowercase else "nmt_nfkc"
