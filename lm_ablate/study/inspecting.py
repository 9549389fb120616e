"""`check` and `show`: a study's arms, looked at without any text or training."""

from pathlib import Path

from lm_ablate.errors import InputError, raise_problems
from lm_ablate.inspection import picture
from lm_ablate.inspection.leaks import LeakError, check_objective
from lm_ablate.objectives.base import Objective
from lm_ablate.study.model import Study
from lm_ablate.study.preflight import outline_model


def judge_leaks(model: Objective, is_expected: bool) -> str:
    """What the check found, unless that is not what the arm says."""
    if not model.is_language_model and not is_expected:
        return "learns from pairs of words, so it has no context to leak."
    try:
        check_objective(model)
    except LeakError as leak:
        if is_expected:
            return f"leaks, as expected. {leak}"
        raise LeakError(f"{leak} If that is meant, set expect_leak=true.") from leak
    if is_expected:
        raise InputError("expect_leak is set, but the check finds no leak.")
    return "no leak found."


def check_study(study: Study) -> None:
    problems = []
    for arm in study.arms:
        try:
            if not arm.trains:
                print(f"{arm.name}: does not pre-train.")
            elif model := outline_model(arm):
                print(f"{arm.name}: {judge_leaks(model, arm.settings['expect_leak'])}", flush=True)
            else:
                print(f"{arm.name}: is checked by `run`, once its pretrained model is fetched.")
        except InputError as error:
            problems.append(f"{arm.name}: {error}")
    raise_problems(problems)


def show_study(study: Study, sentence: str, seed: int, image: Path | None) -> str:
    words, panels = picture.words_of(sentence), []
    if seed < 0:
        raise InputError(f"--seed is {seed}; it cannot be negative.")
    for arm in study.arms:
        if not arm.trains or not (model := outline_model(arm)) or not model.is_language_model:
            continue
        for _, pose in model.posers():
            name = type(getattr(pose, "__self__", model)).__name__
            title = name if len(study.arms) == 1 else arm.name
            panels += picture.panels_of(model, pose, words, seed, title)
    if not panels:
        raise InputError(
            "There is nothing to show: no arm pre-trains a language model from scratch."
        )
    if image:
        picture.save_image(panels, image)
    return picture.as_text(panels)
