from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from lm_ablate import AutoregressiveLM, ELMo, InputError, check_objective
from lm_ablate.objectives.parts.memory import LaneMemory
from lm_ablate.text.lanes import Lanes
from lm_ablate.text.layout import Layout
from tests.evals.tasks import ROWS, classification_row, fit, planted, tuning_of
from tests.support import make_backbone

BOTH = Layout(16, direction="both")
TOKENS = torch.randint(6, 300, (2, 10), generator=torch.Generator().manual_seed(0))
every_backbone = pytest.mark.parametrize("backbone", ["lstm", "rnn", "vanilla", "xl"])


def elmo(tokenizer, backbone, **settings):
    model = ELMo(make_backbone(backbone, tokenizer.vocab_size, **settings))
    for name, parameter in model.backward_backbone.named_parameters():
        parameter.data += 0.2 * torch.randn_like(parameter) * (name != "embedding.weight")
    model.adopt(tokenizer, BOTH)
    return model.eval()


@every_backbone
def test_each_half_moves_only_with_its_own_side(tokenizer, backbone):
    model = elmo(tokenizer, backbone)
    changed = TOKENS.index_fill(1, torch.tensor([6]), 5)
    moved = (model.encode(changed) != model.encode(TOKENS)).unflatten(2, (2, -1)).any(3).any(0)
    assert moved[:, 0].tolist() == [position >= 6 for position in range(10)]
    assert moved[:, 1].tolist() == [position <= 6 for position in range(10)]


@every_backbone
def test_it_does_not_leak(tokenizer, backbone):
    settings = {"mem_len": 8} if backbone == "xl" else {}
    assert check_objective(elmo(tokenizer, backbone, **settings)) is None


@pytest.mark.parametrize(("backbone", "settings"), [("lstm", {}), ("xl", {"mem_len": 8})])
def test_it_trains_as_two_separate_models_would(store, backbone, settings):
    model, lanes = elmo(store.tokenizer, backbone, **settings), Lanes(store.split("train"), BOTH, 4)
    alone = [AutoregressiveLM(each) for each in (model.backbone, model.backward_backbone)]
    memories = [LaneMemory() for _ in range(3)]
    for step in range(3):
        together = model(model.pose(lanes.window(step)), memories[2]).read
        for each, rows, memory in zip(alone, (range(2), range(2, 4)), memories, strict=False):
            apart = each(each.pose(lanes.window(step, rows)), memory).read
            torch.testing.assert_close(together[rows.start : rows.stop], apart)
    shared = set(model.backbone.parameters()) & set(model.backward_backbone.parameters())
    assert shared == {model.backbone.embedding.weight}


@every_backbone
def test_the_backward_half_reads_a_text_as_it_read_its_lanes(tokenizer, backbone):
    model = elmo(tokenizer, backbone)
    encoder = model.encoder()
    encoder.mix.data[-1], encoder.scale.data = 100, torch.tensor(2.0)
    lane = replace(model.reading(TOKENS.flip(1), None, None), reversed=torch.ones(2, dtype=bool))
    expected = 2 * F.layer_norm(model(lane).read.flip(1), (16,))
    found = encoder(model.reading(TOKENS, None, None)).read[..., 16:]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_the_pooled_state_joins_both_ends_of_the_text(tokenizer):
    model, padding = elmo(tokenizer, "lstm"), torch.arange(10) >= torch.tensor([[10], [7]])
    problem = replace(model.reading(TOKENS, None, padding), pooled=torch.tensor([9, 6]))
    states = model.encoder()(problem)
    assert states.pooled[1].equal(torch.cat([states.read[1, 6, :16], states.read[1, 0, 16:]]))


@pytest.mark.parametrize("frozen", [True, False])
def test_the_mix_is_learned_whether_or_not_the_rest_is(tokenizer, tmp_path, frozen):
    model, files = elmo(tokenizer, "lstm"), planted(classification_row, 40, 5)
    tuning = tuning_of(model, tmp_path, "classification", files, steps=3, length=16, frozen=frozen)
    fit(tuning)
    before, after = model.encoder().state_dict(), tuning.module.backbone.state_dict()
    changed = {name for name in before if not before[name].equal(after[name])}
    assert changed == ({"mix", "scale"} if frozen else set(before))
    assert len(tuning.outcome("test").details["layer_mix"]) == 3


@pytest.mark.parametrize(("kind", "metric"), [("choice", "accuracy"), ("span", "em")])
def test_the_other_heads_learn_from_it(tokenizer, tmp_path, kind, metric):
    recipe = {"steps": 100, "length": 20, "batch": 16, "rate": 1e-2, "dropout": 0}
    tuning = tuning_of(
        elmo(tokenizer, "lstm", layers=1), tmp_path, kind, planted(ROWS[kind]), **recipe
    )
    fit(tuning)
    assert tuning.outcome("test").scores()[metric] >= 90


def test_one_direction_is_refused(tokenizer):
    with pytest.raises(InputError, match=r"data\.direction=both"):
        elmo(tokenizer, "lstm").adopt(tokenizer, Layout())
