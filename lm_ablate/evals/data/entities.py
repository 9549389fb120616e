"""From words' tags to entities, and back. torchmetrics has no F1 of entities."""

from collections.abc import Iterable, Sequence

OUTSIDE = "O"
Entity = tuple[str, int, int]  # Its type, its first word, and the word after its last.


def entities_of(tags: Sequence[str]) -> list[Entity]:
    """As CoNLL's scorer reads them: an inner tag that continues nothing starts an entity."""
    entities: list[Entity] = []
    is_open = False
    for at, tag in enumerate(tags):
        place, _, kind = tag.partition("-")
        if tag == OUTSIDE:
            is_open = False
            continue
        if is_open and place in "IMEL" and entities[-1][0] == kind:
            entities[-1] = kind, entities[-1][1], at + 1
        else:
            entities.append((kind, at, at + 1))
        is_open = place in "BIM"
    return entities


def tags_of(entities: Iterable[Entity], words: int) -> list[str]:
    """In IOB2."""
    tags = [OUTSIDE] * words
    for kind, first, stop in entities:
        tags[first:stop] = [f"B-{kind}", *[f"I-{kind}"] * (stop - first - 1)]
    return tags
