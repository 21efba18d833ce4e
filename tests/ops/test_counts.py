"""What the Mac's path asks of a GPU, counted on a narrow synthetic checkpoint of the target."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from metal_counts import counting, decode_counts, kernels_in, prefetch_reads, prompt_counts, visits_of

from firewing.api.unloaded import UnloadedModel
from firewing.engine.engine import Engine
from firewing.engine.memory_plan import PassDemand, pass_demand
from firewing.loading.twins import NARROW, real_width_config, write_twin
from firewing.ops.backend import cpu_kernels
from firewing.research.quantization.target_bounds import SHARES, TargetOnM1

REAL_HEADS = {"linear_num_key_heads": 16, "linear_num_value_heads": 48}  # for which MLX has a kernel


@pytest.fixture(scope="module")
def twin(tmp_path_factory):
    config = real_width_config(4, **NARROW | REAL_HEADS | {"hidden_size": 64, "indexer_budget": 64})
    write_twin(folder := tmp_path_factory.mktemp("twin"), config)
    return folder


@pytest.fixture
def engine(twin):
    (engine := Engine(UnloadedModel(twin).weight_map)).memory.slot_limit = 600
    yield engine
    engine.close()


def test_a_view_is_no_kernel_and_a_concatenation_is_one_for_each_part():
    mx.eval(x := mx.ones((2, 6)))
    assert +kernels_in([mx.concatenate([x[:1], mx.exp(x).reshape(2, 6)])]) == {"Exp": 1, "Concatenate": 2}


def test_a_finished_result_is_not_waited_for_again():
    mx.eval(x := mx.ones((2, 6)))
    with counting() as device:
        mx.async_eval(doubled := 2 * x)
        np.array(doubled), np.array(doubled), (doubled + 1).tolist()
    assert device.counts == {"kernels": 2, "submissions": 2, "waits": 2}


def test_a_decoded_layer(engine):
    _, with_ngrams, deltanet, attention = layers = decode_counts(engine, context=300)
    assert deltanet["kernels"] <= 31 and attention["kernels"] <= 36 and with_ngrams["kernels"] <= 38
    assert all(layer["waits"] == 1 and layer["submissions"] <= 3 for layer in layers)


def test_a_prefills_waits_grow_with_its_blocks_and_not_with_its_rows(engine):
    short, long = (prompt_counts(engine, PassDemand(rows, rows, 0, rows // 2), 60) for rows in (512, 2048))
    assert short["widenings"] == long["widenings"] == 2
    assert long["waits"] <= 1.1 * short["waits"] and 12 * long["waits"] < 3000


@pytest.mark.parametrize("format", ["lossless", "q8", "q4"])
def test_the_target_prefills_an_8k_prompt_in_one_pass_of_large_blocks(format):
    demand = pass_demand(TargetOnM1().workload(SHARES[format]).plan, 8192, 8192)
    assert replace(demand, extra=0) == PassDemand(8192, 8192, 0, 2048)


@pytest.mark.skipif(not cpu_kernels(), reason="compares with the CPU kernels")
def test_it_prefetches_as_the_cpu_does(engine):
    engine.memory.slot_limit = 160
    on_the_cpu = prefetch_reads(engine, visits := visits_of(engine, range(12)), pause=0.03)
    with counting():
        assert prefetch_reads(engine, visits, pause=0.03) > 0.8 * on_the_cpu > 100
