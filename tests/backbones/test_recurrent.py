from dataclasses import replace

import pytest
import torch

from lm_ablate import (
    AutoregressiveLM,
    InputError,
    MaskedLM,
    PermutationLM,
    PrefixLM,
    Problem,
    RecurrentNetwork,
    Window,
    check_objective,
)
from lm_ablate.kernels.choice import plain_path
from lm_ablate.text.layout import Layout
from lm_ablate.training.cost import cost_of
from tests.support import make_backbone

pytestmark = pytest.mark.parametrize("cell", ["rnn", "lstm"])
TOKENS = torch.randint(6, 50, (3, 12), generator=torch.Generator().manual_seed(0))


def read(backbone, tokens, memory=None, **fields):
    return backbone(Problem(tokens, causal=True, **fields), memory)


@pytest.mark.parametrize("first_length", [5, 9])  # The second overlaps the next window.
def test_two_windows_give_the_states_of_one_long_one(cell, first_length):
    backbone = make_backbone(cell, 50)
    whole = read(backbone, TOKENS).read
    first = read(backbone, TOKENS[:, :first_length], reuse=5)
    second = read(backbone, TOKENS[:, 5:], first.memory).read
    torch.testing.assert_close(torch.cat([first.read[:, :5], second], 1), whole)
    torch.testing.assert_close(first.read, whole[:, :first_length])
    assert not torch.allclose(read(backbone, TOKENS[:, 5:]).read, second, atol=1e-3)
    assert not any(layer.requires_grad for layer in first.memory)


def test_without_carry_nothing_is_remembered(cell):
    assert read(make_backbone(cell, 50, carry=False), TOKENS, reuse=12).memory is None


def test_torchs_network_equals_the_loop_over_steps(cell):
    backbone, found = make_backbone(cell, 50), []
    memory = read(backbone, TOKENS, reuse=12).memory
    for path in (plain_path, torch.enable_grad):
        with path():
            states = read(backbone, TOKENS, memory, reuse=7)
            loss = states.read.sin().sum()
            found.append([*states.memory, *torch.autograd.grad(loss, list(backbone.parameters()))])
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


def test_falling_ranks_read_backwards_and_padding_is_skipped(cell):
    backbone = make_backbone(cell, 50)
    padding = torch.zeros_like(TOKENS, dtype=torch.bool).index_fill_(1, torch.tensor([0, 4, 11]), 1)
    text = TOKENS[~padding].view(3, 9)
    onward = Problem(TOKENS, causal=True, padding=padding)
    backward = replace(onward, causal=False, ranks=-torch.arange(12).expand(3, 12))
    found = [backbone(problem).read[~padding].view(3, 9, -1) for problem in (onward, backward)]
    torch.testing.assert_close(found[0], read(backbone, text).read)
    torch.testing.assert_close(found[1], read(backbone, text.flip(1)).read.flip(1))


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_autoregression_does_not_leak(cell, direction):
    model = AutoregressiveLM(RecurrentNetwork(50, 8, cell=cell))
    assert check_objective(model, direction=direction, overlap=True) is None


@pytest.mark.parametrize(
    ("objective", "reason"),
    [(MaskedLM, "see each other"), (PrefixLM, "see each other"), (PermutationLM, "query stream")],
)
def test_what_it_cannot_express_is_refused(cell, objective, reason, tokenizer):
    model = objective(RecurrentNetwork(tokenizer.vocab_size, 8, cell=cell))
    model.adopt(tokenizer, Layout(12))
    with pytest.raises(InputError, match=reason):
        model(model.pose(Window.of(TOKENS)))


def test_its_flops_are_those_of_its_matrices(cell, tokenizer):
    width, layers, length = 8, 2, 16
    model = AutoregressiveLM(RecurrentNetwork(tokenizer.vocab_size, width, layers, cell=cell))
    model.adopt(tokenizer, Layout(length))
    weights = layers * {"rnn": 2, "lstm": 8}[cell] * width**2 + tokenizer.vocab_size * width
    assert cost_of(model).flops == pytest.approx(6 * weights, rel=0.01)
