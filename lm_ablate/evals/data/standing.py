"""Whether scores on a task's examples may stand beside published ones, and if not, why."""

from collections import Counter
from dataclasses import dataclass

from lm_ablate.evals.data.examples import Splits
from lm_ablate.evals.options import LabelledData, TaskData

OTHER_DATA = "(other data)"  # Such a column never stands beside the published scores.


@dataclass
class Standing:
    notes: list[str]
    is_published_data: bool = False
    title_suffix: str = ""
    title: str | None = None  # Replaces the eval's own.


def judge(data: TaskData, read: Splits, whole: Splits, kept: Splits) -> Standing:
    """The examples are given as the files hold them, as they were divided, and after the caps."""
    found = Counter(example.subset for example in read["test"])
    absent = [subset for subset in data.subsets if subset not in found]
    notes = [_sizes(whole, kept), *(f"The {subset} split is absent." for subset in absent)]
    is_own_split = isinstance(data, LabelledData) and data.test_share not in (None, 1)
    if is_own_split:
        notes.append("Training and scored examples are cut from one split, by article or group.")
    is_capped = any(len(kept[split]) < len(whole[split]) for split in ("train", "test"))
    if not data.published_test:
        return Standing(notes, title_suffix="(subset)" if is_capped else "")

    published = dict(zip(data.subsets or [""], data.published_test, strict=True))
    if any(published.get(subset) != size for subset, size in found.items()):
        notes.append(
            f"These are not the published data, whose reported split has "
            f"{sum(data.published_test):,} examples."
        )
        return Standing(notes, title_suffix=OTHER_DATA, title=data.other_title)
    if is_own_split:
        return Standing(notes, title_suffix="(own split)")
    is_other_training = "train" in read and len(read["train"]) != data.published_train
    if is_other_training and data.published_train:
        notes.append(f"The published training set has {data.published_train:,} examples.")
    if is_capped or absent or is_other_training or len(whole["test"]) < len(read["test"]):
        return Standing(notes, title_suffix="(subset)")
    return Standing(notes, is_published_data=True)


def _sizes(whole: Splits, kept: Splits) -> str:
    def size(split: str) -> str:
        used, present = len(kept[split]), len(whole[split])
        return f"{used:,}" if used == present else f"{used:,} of {present:,}"

    if not whole["train"]:
        return f"Scored on {size('test')} examples."
    # Not "trained on": the recipe may have no steps, or too few to meet them all.
    return f"Scored on {size('test')} examples, with {size('train')} to train on."
