"""Whole pre-training steps, through our loop and through transformers."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lm_ablate.bench.cases import RATE, Case, Shape, our_data, our_model, write_random_text
from lm_ablate.bench.peer import peer_model, train_peer
from lm_ablate.bench.turns import Timing, Turns, Work, require, time_in_turns
from lm_ablate.optimizers.optimization import Optimization
from lm_ablate.training.cost import cost_of
from lm_ablate.training.fit import fit
from lm_ablate.training.machine import large_product, product_flops
from lm_ablate.training.schedule import Runner, Schedule

_GPU_BATCH, _GPU_STEPS, _GPU_WORKERS = 32, 10, 2  # A GPU idles on the CPU's batches.


def bench_steps(
    shapes: dict[str, Shape], objectives: Sequence[str], threads: int, gpu: bool
) -> Iterator[dict[str, Any]]:
    for name, shape in shapes.items():
        if gpu:
            shape = replace(shape, batch=_GPU_BATCH, steps=_GPU_STEPS)
        with tempfile.TemporaryDirectory() as folder:
            # One pass covers it all, so that memory is never cleared.
            steps = _turns(shape).all_steps
            write_random_text(shape, Path(folder), 2 * steps * shape.batch * shape.length)
            for objective in objectives:
                case = Case(shape, objective, Path(folder), threads, gpu)
                yield {"shape": name, "objective": objective} | _compare(case)


def _turns(shape: Shape) -> Turns:
    filling_memory = -(-2 * shape.memory // shape.length)
    return Turns(filling_memory + 1, shape.rounds, shape.steps)


def _compare(case: Case) -> dict[str, Any]:
    with torch.device("meta"):
        peer_model(case)  # Loads its modules here, so that they count towards no peak.
        outline = our_model(case)
    data = our_data(case)
    outline.adopt(data.tokenizer, data.layout)
    flops = cost_of(outline).flops

    rivals: dict[str, Work] = {
        "ours": partial(train_ours, case),
        "eager": partial(train_peer, case, compiled=False),
        "products": partial(_multiply, case),
    }
    if case.gpu:  # Where we compile, the peer may too, and the faster one counts.
        rivals["compiled"] = partial(train_peer, case, compiled=True)
    turns = replace(_turns(case.shape), threads=case.threads, device=case.device)
    timings = time_in_turns(rivals, turns)
    ours, products = require(timings["ours"]), require(timings["products"])
    require(timings["eager"])
    peers = {n: t for n in ("eager", "compiled") if isinstance(t := timings.get(n), Timing)}
    mode, peer = min(peers.items(), key=lambda item: item[1].typical)

    tokens = case.shape.batch * case.shape.length
    rate = product_flops(case.device) / min(products.seconds)
    return ours.beside(peer, tokens) | {
        "peak_bytes": ours.peak_bytes,
        "peer_peak_bytes": peer.peak_bytes,
        "utilisation": flops * tokens / ours.typical / rate,
        "peer_utilisation": flops * tokens / peer.typical / rate,
        "flops_per_token": flops,
        "matmul_flops_per_second": rate,
        "peer_mode": mode,
        "batch": case.shape.batch,
        "precision": case.precision,
        "threads": case.threads,
    }


def train_ours(case: Case, steps: int, after_step: Callable[[], None]) -> None:
    model, data = our_model(case), our_data(case)
    data.workers = _GPU_WORKERS * case.gpu
    model.optimization = Optimization(RATE, steps=steps)
    milestones = dict.fromkeys(range(1, steps + 1), after_step)
    # A real run reads its losses once in thousands of steps.
    schedule = Schedule(steps, points=1, milestones=milestones)
    with tempfile.TemporaryDirectory(dir=case.folder) as folder:
        runner = Runner(Path(folder), case.gpu, precision=case.precision, checkpoint_minutes=1e9)
        fit(model, data, schedule, runner)


def _multiply(case: Case, steps: int, after_step: Callable[[], None]) -> None:
    """The device's own rate takes its turns too."""
    multiply = large_product(case.device, case.precision)
    for _ in range(steps):
        multiply()
        after_step()
