"""The host's time for a decoded token on the Mac's Python path, in two checkouts side by side.

Each checkout runs in a process of its own, and they take turns, so that both meet the same machine. Both are timed by
this file, which therefore uses little of Firewing. The expert cache and its reads are real. Kernels are stand-ins that
compute nothing, and the clock is the thread's own, stopped while a stand-in or MLX's evaluation runs.
"""

import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import mlx.core as mx
import numpy as np

from firewing.api.unloaded import UnloadedModel
from firewing.engine.engine import Engine
from firewing.engine.generate import forward
from firewing.engine.request import Request, verify
from firewing.engine.sampling import Sampling, finite
from firewing.engine.speculative import Proposal
from firewing.models import decoder
from firewing.ops.backend import submit, using

SAMPLING = Sampling(temperature=1.0, top_k=20, top_p=0.95)  # as Qwen's models ask


@cache
def halves(*shape: int) -> mx.array:
    return mx.array(np.full(shape, 0.5, np.float32))


class Clock:
    def __init__(self) -> None:
        self.stopped = 0.0

    def __call__(self) -> float:
        return time.thread_time() - self.stopped

    def without(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*given: Any, **options: Any) -> Any:
            start, result = time.thread_time(), function(*given, **options)
            self.stopped += time.thread_time() - start
            return result

        return call


class StandIns:
    """The router chooses at random, but for a fraction that stands for the cache's hits."""

    def __init__(self, hit_rate: float) -> None:
        self.hit_rate, self.routes, self.random = hit_rate, list[tuple[np.ndarray, int]](), np.random.default_rng(0)

    def results(self, inputs: Any, *shapes: Any) -> list[mx.array]:
        """One node of the graph, as a kernel is."""
        return mx.depends([halves(*shape) for shape in shapes], list(inputs))

    def launch(self, name: str, *_: Any, inputs: list[mx.array], output_shapes: Any, **__: Any) -> list[mx.array]:
        if name != "firewing_route":
            return self.results(inputs, *output_shapes)
        best = mx.array(np.zeros(output_shapes[0], np.int32))
        self.routes.append((np.array(best, copy=False), inputs[0].shape[1]))
        self.choose_anew()
        return mx.depends([best, mx.array(np.ones(best.shape))], inputs)

    def choose_anew(self) -> None:
        """In place, since a compiled program keeps the array that it was first given."""
        for best, experts in self.routes:
            scores = self.random.random((len(best), experts))
            scores[:, : int(self.hit_rate * best.shape[1])] = -1
            best[:] = scores.argsort()[:, : best.shape[1]]


def tokens(folder: str, slots: int, hit_rate: float, context: int) -> Iterator[dict[str, float]]:
    """For one token after another: the seconds of each layer by its number, of sampling, and of the rest."""
    engine, device, clock = Engine(UnloadedModel(folder).weight_map, 8 * 10**9), StandIns(hit_rate), Clock()
    engine.memory.slot_limit, state, run_layer = slots, engine.network.new_state(), decoder.run_layer
    numbers, spent = {id(layer): str(i) for i, layer in enumerate(engine.network.layers)}, dict[str, float]()
    scores, launch = device.random.normal(0, 3, engine.network.vocab_size).astype("f4"), clock.without(device.launch)
    request = Request(prompt=[1], max_tokens=1, sampling=SAMPLING)
    state.ids += [1] * context
    state.reserve(context + 2048)

    def timed(layer: Any, *rest: Any) -> Any:
        start, x = clock(), run_layer(layer, *rest)
        spent[numbers[id(layer)]] = clock() - start
        return x

    stand_ins = {
        "mlx.core.matmul": lambda x, w: device.results([x, w], (*x.shape[:-1], w.shape[1]))[0],
        "mlx.core.quantized_matmul": lambda x, *w, **_: device.results([x, *w], (*x.shape[:-1], len(w[0])))[0],
        "mlx.core.fast.gated_delta_update": lambda *it: device.results(it, it[2].shape, it[5].shape),
        "mlx.core.eval": mx.eval,
        "mlx.core.async_eval": mx.async_eval,
    }
    ours = {
        "mlx.core.fast.metal_kernel": lambda *it, **_: partial(launch, *it),
        "firewing.ops.backend.HAS_METAL": True,
        "firewing.ops.metal.passes": lambda *_: True,
        "firewing.models.decoder.run_layer": timed,
    }
    with ExitStack() as stack:
        for name, stand_in in ({name: clock.without(it) for name, it in stand_ins.items()} | ours).items():
            stack.enter_context(patch(name, stand_in))
        stack.enter_context(using("metal"))
        while True:
            device.choose_anew()
            start = clock()
            submit(logits := engine.network.logits(forward(engine, [1], state).streams))
            mx.eval(logits)
            state.keep(len(state))
            rest, start = clock() - start - sum(spent.values()), clock()
            verify(request, finite(scores)[None], Proposal(), [], device.random)
            yield spent | {"rest": rest, "sampling": clock() - start}


def side_by_side(runs: Mapping[str, tuple[Any, ...]], turns: int = 40) -> dict[str, dict[str, float]]:
    """For each run, a checkout and the arguments of `tokens`: its medians. Two turns of 12 tokens warm it up."""
    found: Any = {name: defaultdict(list) for name in runs}
    with ExitStack() as stack:
        workers: Any = {}
        for name, (root, *how) in runs.items():
            command, env = [sys.executable, __file__, json.dumps(how, default=str)], {"PYTHONPATH": str(root)}
            worker = subprocess.Popen(command, stdin=-1, stdout=-1, bufsize=0, env=os.environ | env)
            workers[name] = stack.enter_context(worker)
        for turn in range(-2, turns):
            for name, worker in workers.items():
                worker.stdin.write(b"\n")
                for token in json.loads(worker.stdout.readline())[: 12 * (turn >= 0)]:
                    for part, seconds in token.items():
                        found[name][part].append(seconds)
    return {name: {part: float(np.median(it)) for part, it in parts.items()} for name, parts in found.items()}


if __name__ == "__main__":
    stream = tokens(*json.loads(sys.argv[1]))
    for _ in sys.stdin:
        print(json.dumps([next(stream) for _ in range(12)]), flush=True)
