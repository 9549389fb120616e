"""Pre-training runs that have learnt little beyond how frequent each token is."""

from statistics import fmean

from lm_ablate.study_results import Measurement, StudyResults

# A masked LM that has learnt only to copy its unmasked targets is about 8% below unigram.
UNIGRAM_MARGIN = 0.10
_LAST_SHARE = 0.1  # Of the curve, over which the final training loss is averaged.


def near_unigram(results: StudyResults) -> list[Measurement]:
    """Held-out scores of that kind. Overfitting gives them too."""
    return [
        run
        for run in results.measurements
        if run.eval == "heldout" and "loss" in run.trivial
        if (loss := run.scores.get("loss")) is not None and _is_near(loss, run)
    ]


def stuck_arms(results: StudyResults) -> set[str]:
    """Those with a run whose training loss stayed up there too."""
    curves = {(run.arm, run.seed): run.curve for run in results.pretrainings}
    stuck = set()
    for run in near_unigram(results):
        curve = curves.get((run.arm, run.seed), ())
        losses = [point.train_loss for point in curve if point.train_loss is not None]
        last = losses[-max(round(_LAST_SHARE * len(losses)), 1) :]
        if not last or _is_near(fmean(last), run):
            stuck.add(run.arm)
    return stuck


def _is_near(loss: float, heldout: Measurement) -> bool:
    return loss > (1 - UNIGRAM_MARGIN) * heldout.trivial["loss"]
