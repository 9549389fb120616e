import pytest

from lm_ablate.report import simulate


def titled(scenarios):
    return pytest.mark.parametrize("scenario", scenarios, ids=lambda scenario: scenario.title)


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [3, 5])
@titled(simulate.IDENTICAL)
def test_identical_arms(scenario, seeds):
    rates = simulate.measure(scenario, seeds, 2000)
    assert rates.false_verdicts <= 0.06
    assert rates.coverage >= 0.94
    assert seeds < 5 or rates.power >= 0.80


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [3, 5])
@titled(simulate.ONE_NOISY)
def test_one_noisy_arm(scenario, seeds):
    assert simulate.measure(scenario, seeds, 2000).false_verdicts <= 0.10


@titled([simulate.IDENTICAL[1], simulate.ONE_NOISY[1], simulate.OTHERS[1]])
def test_a_short_simulation_finds_few_false_verdicts(scenario):
    assert simulate.measure(scenario, 3, 120).false_verdicts <= 0.10


def test_a_short_simulation_finds_the_planted_effect():
    rates = simulate.measure(simulate.IDENTICAL[3], 5, 150)
    assert rates.power >= 0.80
    assert rates.coverage >= 0.90
