"""The heads of fine-tuned transformers models, as ours."""

from typing import Any

from torch import nn

from lm_ablate.evals.finetune.heads import BertSpanHead, ClassificationHead, XLNetSpanHead
from lm_ablate.hf.configs import require_values
from lm_ablate.hf.weights import Link, module, tensor

# The activation, their dense layer and their classifier.
_CLASSIFIERS = {
    "BertForSequenceClassification": ("tanh", "bert.pooler.dense", "classifier"),
    "DistilBertForSequenceClassification": ("relu", "pre_classifier", "classifier"),
    "XLNetForSequenceClassification": ("tanh", "sequence_summary.summary", "logits_proj"),
}
_XLNET_POOLING = {
    "summary_type": "last",
    "summary_use_proj": True,
    "summary_activation": "tanh",
    "summary_proj_to_labels": False,
}
_XLNET_SPAN_LINKS = [
    *module("task_head.start", "start_logits.dense"),
    *module("task_head.end_dense", "end_logits.dense_0"),
    *module("task_head.end_norm", "end_logits.LayerNorm"),
    *module("task_head.end", "end_logits.dense_1"),
    *module("task_head.null_dense", "answer_class.dense_0"),
    *tensor("task_head.null.weight", "answer_class.dense_1.weight"),
]


def task_head_for(architecture: str, config: Any) -> tuple[nn.Module | None, list[Link]]:
    """A new head of that class's shape, if we have one, and where its weights are."""
    width = config.hidden_size
    if architecture in _CLASSIFIERS:
        if config.model_type == "xlnet":
            require_values(config, _XLNET_POOLING)
        activation, dense, classifier = _CLASSIFIERS[architecture]
        names = [str(config.id2label[label]) for label in range(config.num_labels)]
        links = module("task_head.dense", dense) + module("task_head.classifier", classifier)
        return ClassificationHead(width, len(names), activation, label_names=names), links
    if architecture in ("BertForQuestionAnswering", "DistilBertForQuestionAnswering"):
        return BertSpanHead(width), module("task_head.positions", "qa_outputs")
    if architecture == "XLNetForQuestionAnswering":
        return XLNetSpanHead(width), _XLNET_SPAN_LINKS
    # GPT-2's heads read text without SEP and CLS. XLNet's simple one has BERT's form, but reads
    # the passage first.
    if architecture in ("GPT2ForQuestionAnswering", "XLNetForQuestionAnsweringSimple"):
        head = ClassificationHead(width, 2, None, other_framing=True)
        return head, module("task_head.classifier", "qa_outputs")
    if architecture == "GPT2ForSequenceClassification":
        head = ClassificationHead(width, config.num_labels, None, other_framing=True)
        return head, tensor("task_head.classifier.weight", "score.weight")
    return None, []
