"""Writing one of our models as a folder that transformers loads without custom code."""

import logging
import tempfile
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lm_ablate.backbones.vanilla import VanillaTransformer
from lm_ablate.backbones.xl import TransformerXL
from lm_ablate.errors import InputError
from lm_ablate.hf import weights
from lm_ablate.hf.configs import their_settings
from lm_ablate.hf.importing import NEVER_PREDICTED
from lm_ablate.hf.library import quiet_transformers
from lm_ablate.hf.rotary_configs import family_of
from lm_ablate.hf.tokenizer_export import their_tokenizer
from lm_ablate.objectives.base import Objective
from lm_ablate.objectives.control import NoPretraining
from lm_ablate.objectives.gpt_bert import GPTBERT
from lm_ablate.objectives.permutation import PermutationLM
from lm_ablate.storage import require_unused_folder

log = logging.getLogger(__name__)

_PROBE_LENGTH = 16


def export(model: Objective, folder: Path) -> None:
    """`AutoModel` then gives the states of `model.encode`, which is checked before writing."""
    folder = Path(folder)
    require_unused_folder(folder)
    if not hasattr(model, "tokenizer"):
        raise InputError("The model has no tokenizer to export.")
    family, is_causal = _counterpart(model)
    with quiet_transformers() as transformers, torch.random.fork_rng(devices=[]), torch.no_grad():
        theirs = _their_model(transformers, model, family, is_causal)
        tokenizer = _tokenizer(transformers, model, family, is_causal)
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                whole = Path(scratch, "model")
                theirs.save_pretrained(whole)
                tokenizer.save_pretrained(whole)
                whole.replace(folder)  # Fails if the folder has been filled since.
        except OSError as error:
            raise InputError(f"{folder} cannot be written: {error}") from error
    if model.task_head is not None:
        log.warning("The imported task head is not exported.")


def _counterpart(model: Objective) -> tuple[str, bool]:
    """Their family of models, and whether it is to be causal."""
    backbone, name = model.backbone, type(model).__name__
    reading = model.reading(torch.zeros(1, 2, dtype=torch.long), None, None)
    if not model.is_language_model:
        reason = "it has no word vectors. Use --format word2vec or --format projector"
    elif model.encoder() is not backbone:
        reason = "its models have one stack of layers, and this one has two"
    elif reading.ranks is not None or reading.mask is not None:
        reason = "its models read both ways or left to right, and this one does neither"
    elif model.output_embedding is not backbone.output_embedding:
        reason = "its language-model heads are on the backbone, and this one is not"
    elif not isinstance(backbone, VanillaTransformer | TransformerXL):
        reason = "it has no such backbone"
    elif isinstance(backbone, VanillaTransformer) and (family := family_of(backbone)):
        if family == "llama" or not reading.causal:
            return family, reading.causal
        reason = "its ModernBERT is never causal"
    elif changed := _later_switches(backbone):
        reason = f"none of its models has this {changed} with the other switches"
    elif isinstance(backbone, TransformerXL):
        return "xlnet", reading.causal
    elif backbone.variant == "gpt2":
        if reading.causal and backbone.segment_embedding is None:
            return "gpt2", True
        reason = "its GPT-2 is always causal and has no segment embeddings"
    elif backbone.segment_embedding is not None:
        return "bert", reading.causal
    elif reading.causal:
        reason = "its only BERT without segment embeddings, DistilBERT, is never causal"
    else:
        return "distilbert", False
    raise InputError(
        f"{name} on this {type(backbone).__name__} has no counterpart in transformers: {reason}."
    )


def _later_switches(backbone: Any) -> str:
    """Those that BERT, GPT-2 and XLNet lack."""
    ours = backbone.settings | vars(backbone.design)
    classic = {"positions": "learned", "norm": "layer", "bias": True, "tied": True, "window": 0}
    classic |= {"gated": False, "qk_norm": False, "norm_first": ours.get("variant") == "gpt2"}
    changed = [key for key, value in classic.items() if ours.get(key, value) != value]
    changed += ["kv_heads"] * (ours.get("kv_heads") not in (None, ours["heads"]))
    return ", ".join(f"backbone.{key}" for key in changed)


def _why_no_head(model: Objective, family: str) -> str | None:
    if isinstance(model, NoPretraining) or not model.head.is_trained:
        return "it was never trained"
    if isinstance(model, PermutationLM) and family != "xlnet":
        return "it reads the query stream, which only XLNet has in transformers"
    if isinstance(model, GPTBERT):
        return "it predicts a masked token from the position before"
    if family == "llama" and ((bias := model.head.bias) * (bias > NEVER_PREDICTED)).any():
        return "Llama's has no bias, so it needs head.bias=false"
    needs_transform = family in ("bert", "distilbert", "modernbert")
    if (model.head.dense is not None) != needs_transform:
        return f"its counterpart needs head_transform={str(needs_transform).lower()}"
    return None


def _their_model(transformers: Any, model: Objective, family: str, is_causal: bool) -> Any:
    probe = _Probe(model)
    ours = {name: tensor.float().cpu() for name, tensor in model.state_dict().items()}
    if limit := model.backbone.longest_input():
        positions = "backbone.position_embedding.weight"
        ours[positions] = ours[positions][:limit]
    reason = _why_no_head(model, family)
    name, links = weights.LM_CLASSES[family], []
    if family == "bert" and is_causal:
        name = "BertLMHeadModel"
    elif family == "bert" and not reason and model.next_sentence is not None and model.cls_first:
        name, links = "BertForPreTraining", weights.NEXT_SENTENCE_HEAD

    kind = getattr(transformers, name)
    config = kind.config_class(**their_settings(family, model, is_causal))
    # Tied, GPT-2's head would load without a word whatever ours was.
    if (family == "gpt2" and ours["head.bias"].any()) or (family in ("gpt2", "llama") and reason):
        config.tie_word_embeddings = False
    if family == "llama":
        ours |= _as_llama_has_them(probe.backbone)
    theirs = kind(config).eval()
    links = weights.backbone_links(config) + links + ([] if reason else weights.head_links(config))
    theirs.load_state_dict(weights.to_theirs(links, ours, config.num_attention_heads), strict=False)
    if family == "gpt2" and not config.tie_word_embeddings:
        theirs.lm_head.weight.copy_(_with_bias_folded_in(ours))

    if not _agree(theirs.base_model(probe.tokens)[0], probe.states):
        raise InputError(
            f"{type(model).__name__} on this {type(model.backbone).__name__} has no counterpart in "
            f"transformers: with its weights, {config.model_type} computes other states."
        )
    is_known = ours["head.bias"] > NEVER_PREDICTED
    if not reason and not _agree(
        *(x[..., is_known] for x in (theirs(probe.tokens)[0], probe.logits))
    ):
        reason = f"{name} cannot reproduce its logits"
    if reason:
        log.warning("The language-model head is not exported: %s.", reason)
    return theirs.base_model if reason else theirs


class _Probe:
    """A few tokens, and what our model makes of them in single precision on the CPU."""

    def __init__(self, model: Objective) -> None:
        self.backbone = backbone = deepcopy(model.backbone).float().cpu().eval()
        head = deepcopy(model.head).float().cpu().eval()
        length = min(_PROBE_LENGTH, backbone.longest_input() or _PROBE_LENGTH)
        self.tokens = torch.linspace(0, backbone.vocab_size - 1, length).long()[None]
        problem = model.reading(self.tokens, None, None)
        self.states = backbone(problem).read
        self.logits = head(self.states, backbone.output_embedding)


def _agree(theirs: Tensor, ours: Tensor) -> bool:
    return torch.allclose(theirs, ours, atol=1e-3, rtol=1e-3)


def _as_llama_has_them(backbone: Any) -> dict[str, Tensor]:
    """It has no norm of the embeddings, but with rotary positions that is one of their table."""
    named = {"backbone.unembedding.weight": backbone.output_embedding}
    if backbone.variant != "gpt2":
        named["backbone.embedding.weight"] = backbone.norm(backbone.embedding.weight)
        named["backbone.norm.weight"] = backbone.final_norm.weight
    return named


def _with_bias_folded_in(ours: dict[str, Tensor]) -> Tensor:
    """GPT-2's head has no bias, but its input has a direction along which it is constant.

    A normalised state sums to zero, so after the last norm `(state / gain).sum()` is always
    `(shift / gain).sum()`. If that is too near zero to divide by, the probe will show it.
    """
    gain, shift = ours["backbone.norm.weight"].double(), ours["backbone.norm.bias"].double()
    constant = 1 / gain / (shift / gain).sum()
    return ours["backbone.embedding.weight"] + ours["head.bias"][:, None] * constant


def _tokenizer(transformers: Any, model: Objective, family: str, is_causal: bool) -> Any:
    """It frames texts as fine-tuning does. A causal model's adds nothing, to suit `generate`."""
    table = getattr(model.backbone, "segment_embedding", None)
    last = 2 if table is None else table.num_embeddings - 1
    has_segments = family in ("bert", "xlnet") and last > 0 and not is_causal
    template = None
    if not is_causal:
        pair = "$A {sep} $B:1 {sep}:1"
        template = "{cls} " + pair if model.cls_first else pair + f" {{cls}}:{min(last, 2)}"
    options: dict[str, Any] = {
        "model_input_names": ["input_ids", *["token_type_ids"] * has_segments, "attention_mask"],
        "padding_side": "left" if family == "xlnet" and not model.cls_first else "right",
    }
    if limit := model.backbone.longest_input():
        options["model_max_length"] = limit
    return their_tokenizer(transformers, model.tokenizer, template, **options)
