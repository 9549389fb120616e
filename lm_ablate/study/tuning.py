"""`tune`: run each arm's search, round by round.

Trials are ordinary cached stages, and which trials to try is a pure function of their results.
So there is no search state to lose: after a kill, replaying the rounds ends where it left off.
"""

from dataclasses import dataclass
from itertools import chain

from lm_ablate.errors import InputError
from lm_ablate.study.execute import fetch, report_failures, run_here, say
from lm_ablate.study.manifest import Manifest
from lm_ablate.study.model import Study
from lm_ablate.study.plan import Plan
from lm_ablate.study.preflight import check_arms
from lm_ablate.study.results import Tuning
from lm_ablate.study.search import spaces_of
from lm_ablate.study.stage import Stage, StageFolder
from lm_ablate.study.trials import Searcher
from lm_ablate.study.tuned import save_tuning, search_file


def tune_study(study: Study) -> int:
    if study.search is None:
        raise InputError("The study has no `tune` block. docs/tuning.md shows one.")
    plan = Plan(study)
    plan.read_inputs()
    check_arms([*study.arms, *chain.from_iterable(_corners(study))])
    plan.remember_fingerprints()
    tuner = _Tuner(plan, set())
    if study.launcher["launcher"] == "slurm":
        print(tuner.submit_round())
        return 0
    failures: dict[str, dict] = {}
    while stages := tuner.next_round():
        failures |= run_here(study, stages)
        tuner.attempted |= {stage.path for stage in stages}
    print(tuner.summary())
    return report_failures(tuner.blocking(failures))


def _corners(study: Study) -> list[list]:
    """Each arm at each end of each range, so that an impossible one is found before any trial."""
    assert study.search is not None
    return [
        [arm.with_settings({key: value}) for value in each.values or (each.low, each.high)]
        for arm in study.arms
        for space in spaces_of(arm, study.search).values()
        for key, each in space.items()
    ]


@dataclass
class _Tuner:
    plan: Plan
    attempted: set[str]  # Tried by this command. What crashed waits for the next one.

    def next_round(self) -> list[Stage]:
        """The stages that the searches need now. Stores each search that has ended."""
        study = self.plan.study
        assert study.search is not None
        self.tunings: list[Tuning] = []
        self.unfinished: list[str] = []
        self._lost: set[str] = set()
        for arm in study.arms:
            model = None
            for target, space in spaces_of(arm, study.search).items():
                searcher = Searcher(self.plan, arm, target, space, model)
                tuning = searcher.replay()
                self._lost |= searcher.diverged
                if tuning is None:
                    self.unfinished.append(f"{arm.name} ({target})")
                    break
                save_tuning(search_file(self.plan.blank(), arm, target, space), tuning)
                self.tunings.append(tuning)
                arm, model = arm.with_settings(tuning.best), searcher.best_model
        Manifest.of_tuning(self.plan).save(study.runs, "tuning")
        missing = [
            s for s in self.plan.stages.values() if not StageFolder(study.runs, s.path).is_done
        ]
        stuck = self._lost | (self.attempted & {stage.path for stage in missing})
        stages = []
        for stage in missing:
            if stage.path in stuck or any(need in stuck for need in stage.needs):
                stuck.add(stage.path)
            else:
                stages.append(stage)
        if stages:
            say(f"Tuning {', '.join(self.unfinished)}: {len(stages)} stage(s) in this round.")
        return stages

    def submit_round(self, own_job: str = "") -> str:
        from lm_ablate.study.slurm import submit

        if not (stages := self.next_round()):
            return self.summary()
        study = self.plan.study
        later = _Tuner(self.plan, self.attempted | {stage.path for stage in stages})
        return submit(study, fetch(study, stages), "tune", later._go_on, own_job)

    def _go_on(self) -> None:
        from lm_ablate.study.slurm_jobs import own_job

        print(self.submit_round(own_job()))

    def blocking(self, failures: dict[str, dict]) -> dict[str, dict]:
        """A diverged trial is a result of the search. Any other failure leaves it unfinished."""
        runs = self.plan.study.runs
        return {
            p: f
            for p, f in failures.items()
            if p not in self._lost and not StageFolder(runs, p).is_done
        }

    def summary(self) -> str:
        lines = []
        for tuning in self.tunings:
            states = [trial.state for trial in tuning.trials]
            counts = ", ".join(f"{states.count(state)} {state}" for state in dict.fromkeys(states))
            lines.append(
                f"{tuning.arm}, {tuning.target}: {len(states)} trials ({counts}), by "
                f"{tuning.metric}"
            )
            for key, value in tuning.best.items():
                edge = "   <- at the edge of its range; widen it" * (key in tuning.at_edge)
                lines.append(f"  {key} = {value}{edge}")
        if self.unfinished:
            return "\n".join(
                [*lines, f"Unfinished: {', '.join(self.unfinished)}. Run again to retry."]
            )
        return "\n".join(
            [*lines, "`lm-ablate run` with the same arguments now uses these settings."]
        )
