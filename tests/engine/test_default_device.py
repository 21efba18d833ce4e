"""MLX's default device is the whole process's, so a program's other threads would see any change of it."""

import sys

import mlx.core as mx
from conftest import FIXTURES
from metal_counts import counting

import firewing


def test_loading_tracing_and_decoding_never_set_the_default_device(monkeypatch):
    callers = set()
    for name in ("stream", "StreamContext", "set_default_device"):
        real = getattr(mx, name)
        monkeypatch.setattr(mx, name, lambda it, real=real: callers.add(sys._getframe(1).f_code.co_name) or real(it))
    with counting(), firewing.load(FIXTURES / "granite-small") as model:
        model.generate([1, 2], max_tokens=3, ignore_eos=True)
    assert not callers


def test_a_norm_is_fused_on_a_device_where_mlx_makes_it_one_step(monkeypatch):
    monkeypatch.setattr(mx.fast, "rms_norm", lambda x, *_: mx.sin(x))
    with counting(), firewing.load(FIXTURES / "granite-small") as model:
        model.generate([1], max_tokens=2, ignore_eos=True)
        kept = vars(firewing.api.model.engine_of(model).network.layers[0])["programs"]
    assert all(program for shapes in kept.values() for program in shapes.values()) and len(kept) > 1
