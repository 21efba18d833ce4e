"""A command buffer that fails is one clear error, and spoils nothing that comes after it."""

import warnings
from contextlib import contextmanager
from itertools import count
from unittest.mock import patch

import mlx.core as mx
import numpy as np
import pytest
from metal_counts import kernels_in

import firewing
from firewing.api.model import engine_of
from firewing.base.errors import DeviceError
from firewing.base.files import project_root
from firewing.cli.main import main
from firewing.ops import metal
from firewing.ops.backend import on_host, using
from firewing.server.protocol import api_error

FIXTURES, IDS = project_root() / "fixtures", list(range(3, 23))
FAILED = "[METAL] Command buffer execution failed: {}."
KILLED = FAILED.format("Impacting Interactivity (0000000e:kIOGPUCommandBufferCallbackErrorImpactingInteractivity)")


@contextmanager
def failing(at, message=KILLED):
    """As in MLX, one call of those that touch the device raises. Yields a count of them."""
    calls = count()

    def wrapped(function):
        def call(*given):
            function(*given)
            if next(calls) in at:
                raise RuntimeError(message)

        return call

    with patch.multiple(mx, **{name: wrapped(getattr(mx, name)) for name in ("eval", "async_eval", "synchronize")}):
        yield calls


def test_a_failure_at_any_time_loses_only_its_request():
    with using("mlx"), firewing.load(FIXTURES / "granite-small") as model:
        (engine := engine_of(model)).memory.slot_limit = 12
        model.generate(IDS, max_tokens=1)
        engine.prefixes.trim(0)
        with failing(()) as calls:
            expected = model.generate(IDS, max_tokens=3, temperature=0).token_ids
        for at in np.linspace(0, next(calls) - 1, 5, dtype=int):
            engine.prefixes.trim(0)
            with failing((at, at + 1)), pytest.raises(DeviceError, match="Interactivity.*display sleep"):
                model.generate(IDS, max_tokens=3, temperature=0)
            reply = model.generate(IDS, max_tokens=3, temperature=0)
            assert reply.token_ids == expected


def test_a_failed_answer_stays_out_of_the_prefix_cache():
    with using("mlx"), firewing.load(FIXTURES / "granite-small") as model:
        next(pieces := model.stream(IDS, max_tokens=9))
        with failing([0]), pytest.raises(DeviceError):
            list(pieces)
        assert not model.generate(IDS, max_tokens=1).stats.cached_prompt_tokens


def test_loading_scoring_the_command_line_and_the_server():
    message = FAILED.format("Insufficient Memory (00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory)")
    with using("mlx"):
        with failing([3], message), pytest.raises(SystemExit, match="^Error: The GPU could not.*--memory"):
            main(["generate", "Hello", "--model", str(FIXTURES / "granite-small")])
        with firewing.load(FIXTURES / "granite-small") as model:
            with failing([3]), pytest.raises(DeviceError) as caught:
                model.logits(IDS)
            with failing([3], "A bug"), pytest.raises(RuntimeError, match="A bug"):
                model.logits(IDS)
    assert (told := api_error(caught.value)).status == 503 and "Impacting Interactivity" in str(told)


def test_a_self_check_gives_no_verdict_on_a_failed_gpu():
    def sound_case(random):
        return [(mx.ones(2) + 1, np.full(2, 2))]

    with warnings.catch_warnings(action="error"):
        for at in (0, 1):
            with failing([at]), pytest.raises(DeviceError):
                metal.trusted(sound_case)
        assert metal.trusted(sound_case)


def test_an_error_is_not_swallowed_on_the_way_to_numpy():
    with pytest.raises(RuntimeError, match="SVD"):
        on_host(mx.linalg.svd(mx.full((3, 3), mx.nan), stream=mx.cpu)[0])


def test_numpy_is_never_the_first_to_wait():
    def checked(function):
        def call(given, *rest, **options):
            assert not (isinstance(given, mx.array) and kernels_in([given]).total())
            return function(given, *rest, **options)

        return call

    watched = patch.multiple(np, array=checked(np.array), asarray=checked(np.asarray))
    with using("mlx"), firewing.load(FIXTURES / "granite-small") as model, watched:
        model.generate(IDS, max_tokens=3)
        model.logits(IDS)
