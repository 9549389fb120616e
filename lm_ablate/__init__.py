"""Controlled experiments on language-model pre-training.

The names below are the public interface. Each is imported on first use, since torch and
Lightning take seconds to load and most commands need neither.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lm_ablate.backbones.base import Backbone, Problem, States
    from lm_ablate.backbones.recurrent import RecurrentNetwork
    from lm_ablate.backbones.static import StaticVectors
    from lm_ablate.backbones.vanilla import VanillaTransformer
    from lm_ablate.backbones.xl import TransformerXL
    from lm_ablate.errors import InputError
    from lm_ablate.evals.custom import Task
    from lm_ablate.evals.examples import Example, Reading
    from lm_ablate.evals.kinds import EvalKind
    from lm_ablate.evals.metric import Metric
    from lm_ablate.evals.options import EvalOptions, TaskData, TextData
    from lm_ablate.evals.outcome import Outcome
    from lm_ablate.hf.importing import from_transformers
    from lm_ablate.inspection.leaks import LeakError, check_objective
    from lm_ablate.objectives.autoregressive import AutoregressiveLM
    from lm_ablate.objectives.base import Objective
    from lm_ablate.objectives.diffusion import DiffusionLM
    from lm_ablate.objectives.electra import Electra
    from lm_ablate.objectives.elmo import ELMo
    from lm_ablate.objectives.glove import GloVe
    from lm_ablate.objectives.learner import Optimization
    from lm_ablate.objectives.masked import MaskedLM
    from lm_ablate.objectives.mixture import Mixture
    from lm_ablate.objectives.permutation import PermutationLM
    from lm_ablate.objectives.prefix import PrefixLM
    from lm_ablate.objectives.problems import make_problem
    from lm_ablate.objectives.query_masked import QueryMaskedLM
    from lm_ablate.objectives.skipgram import SkipGram
    from lm_ablate.objectives.targets import TargetPicker
    from lm_ablate.text.datamodule import CorpusDataModule
    from lm_ablate.text.window import Window
    from lm_ablate.training.model_files import load

__all__ = [
    "AutoregressiveLM",
    "Backbone",
    "CorpusDataModule",
    "DiffusionLM",
    "ELMo",
    "Electra",
    "EvalKind",
    "EvalOptions",
    "Example",
    "GloVe",
    "InputError",
    "LeakError",
    "MaskedLM",
    "Metric",
    "Mixture",
    "Objective",
    "Optimization",
    "Outcome",
    "PermutationLM",
    "PrefixLM",
    "Problem",
    "QueryMaskedLM",
    "Reading",
    "RecurrentNetwork",
    "SkipGram",
    "States",
    "StaticVectors",
    "TargetPicker",
    "Task",
    "TaskData",
    "TextData",
    "TransformerXL",
    "VanillaTransformer",
    "Window",
    "check_objective",
    "from_transformers",
    "load",
    "make_problem",
]

_HOMES = {
    "AutoregressiveLM": "objectives.autoregressive",
    "Backbone": "backbones.base",
    "CorpusDataModule": "text.datamodule",
    "DiffusionLM": "objectives.diffusion",
    "ELMo": "objectives.elmo",
    "Electra": "objectives.electra",
    "EvalKind": "evals.kinds",
    "EvalOptions": "evals.options",
    "Example": "evals.examples",
    "GloVe": "objectives.glove",
    "InputError": "errors",
    "LeakError": "inspection.leaks",
    "MaskedLM": "objectives.masked",
    "Metric": "evals.metric",
    "Mixture": "objectives.mixture",
    "Objective": "objectives.base",
    "Optimization": "objectives.learner",
    "Outcome": "evals.outcome",
    "PermutationLM": "objectives.permutation",
    "PrefixLM": "objectives.prefix",
    "Problem": "backbones.base",
    "QueryMaskedLM": "objectives.query_masked",
    "Reading": "evals.examples",
    "RecurrentNetwork": "backbones.recurrent",
    "SkipGram": "objectives.skipgram",
    "States": "backbones.base",
    "StaticVectors": "backbones.static",
    "TargetPicker": "objectives.targets",
    "Task": "evals.custom",
    "TaskData": "evals.options",
    "TextData": "evals.options",
    "TransformerXL": "backbones.xl",
    "VanillaTransformer": "backbones.vanilla",
    "Window": "text.window",
    "check_objective": "inspection.leaks",
    "from_transformers": "hf.importing",
    "load": "training.model_files",
    "make_problem": "objectives.problems",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'lm_ablate' has no attribute '{name}'")
    return getattr(import_module(f"lm_ablate.{_HOMES[name]}"), name)
