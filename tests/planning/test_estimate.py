"""The estimate for another machine follows its inputs, and prices a pack that is not made as it does one that is."""

from dataclasses import replace

import numpy as np
import pytest
from conftest import FIXTURES
from metal_prices import prompt_prices

from firewing.base.errors import FirewingError
from firewing.base.files import settings
from firewing.loading.weight_map import read_weight_map
from firewing.packing.packer import pack
from firewing.planning import speed
from firewing.planning.estimate import KERNEL_FORMATS, Matmul, Pack, Weights, costs_of
from firewing.planning.plan import make_plan
from firewing.planning.speed import machine_profile
from firewing.research.quantization.target_bounds import SHARES, TargetOnM1, built_in_workload, pack_of

TARGET, MINI = "Qwen/Qwen3.8-Flash-Next", machine_profile("m1-mini-16gb")
M1 = costs_of(MINI)


@pytest.fixture(scope="module")
def target():
    return TargetOnM1()


@pytest.fixture
def edit():
    def change(section, **values):
        for key, value in values.items():
            settings().remove_option(section, key) if value is None else settings().set(section, key, value)

    yield change
    settings.cache_clear()


def test_the_m1_keeps_its_constants():
    assert M1.memory.tolist() == [55e9, 58e9, 60e9] and M1.disk[1] == 3e9 and MINI.likely[2][1] == 1.31e12
    assert (MINI.rates.disk, MINI.rates.memory) == (3.5e9, 68.25e9)
    assert sorted(settings()["cycles"]) == sorted(KERNEL_FORMATS)


@pytest.mark.parametrize(
    ("cycles", "one", "two"), [(8, 4.5 / 8 / 58e9, 4.5 / 8 / 58e9), (28, 28 / 1.31e12, 31 / 1.31e12)]
)
def test_a_matmul_takes_the_longer_of_its_bytes_and_its_cycles(edit, cycles, one, two):
    edit("cycles", affine4=f"{cycles} 2")
    edit("estimate", second_row_cycles="3")
    it, costs = Matmul("affine4", 10**12, 10**12 * 4.5 / 8), costs_of(MINI)
    assert [it.seconds(costs, use)[1] for use in ("one row", "two rows")] == pytest.approx([1e12 * one, 1e12 * two])


def test_a_token_by_hand(target):
    """Routers are read twice, and a dense width leaves them and the narrow gates alone."""
    memory_bound = replace(M1, matmuls={name: {"one row": np.zeros(3)} for name in KERNEL_FORMATS})
    original, q8, q4 = (target.workload(it).parts(memory_bound) for it in (Pack(), pack_of("q4"), pack_of("q4", 4)))
    routers, gates = 48 * 513 * 2560, 96 * 4 * 10240 + 72 * 48 * 2560 + 12 * 640 * 2560
    rest = (58e9 * original["dense"][1] - 2 * (2 * routers + gates)) / 2
    assert 2 * (rest + routers + gates) == pytest.approx(8.624e9, rel=1e-3)
    for parts, bits in ((q8, 8.5), (q4, 4.5)):
        assert 58e9 * parts["dense"][1] == pytest.approx(rest * bits / 8 + 1.5 * (2 * routers + gates), rel=1e-4)
    assert 58e9 * q4["experts"][1] == pytest.approx(480 * 9_830_400 * 4.5 / 16)


@pytest.mark.parametrize(("format", "dense_bits"), [("q4", 8), ("q6", 5), ("lossless", None)])
def test_a_pack_is_priced_alike_before_and_after_it_is_made(tmp_path, format, dense_bits):
    pack(source := FIXTURES / "qwen-small", tmp_path / "pack", format, dense_bits=dense_bits)
    before = Weights(read_weight_map(source), pack_of(format, dense_bits) if dense_bits else SHARES[format])
    after = Weights(read_weight_map(tmp_path / "pack"), Pack())
    assert (before.dense, before.head, before.experts) == (after.dense, after.head, after.experts)


def test_each_matrix_of_a_gguf_file_has_its_own_format():
    weight_map = read_weight_map(FIXTURES / "gguf/qwen3-00001-of-00003.gguf")
    weights = Weights(weight_map, Pack())
    assert len({it.format for it in weights.dense + weights.experts + weights.head}) > 2
    plan = make_plan(str(FIXTURES / "gguf/qwen3-00001-of-00003.gguf"), machine=MINI).speed
    assert plan["estimate"]["with_one_draft"] is None
    assert 0 < plan["estimated_tokens_per_second"] < plan["decode_tokens_per_second"]


def test_plan_and_the_readme_have_one_estimate(target):
    planned, priced = make_plan(TARGET, machine=MINI).speed, target.workload(Pack()).estimate(M1)
    assert all(planned["estimate"][key] == pytest.approx(it, rel=0.002) for key, it in priced.items())
    assert planned["estimated_first_token_seconds"] == planned["estimate"]["first_token_seconds"][1]


RANGES = ("cycles", "overhead", "misses", "peak_share", "second_row_overhead", "acceptance", "shared_experts")
LIKELY = ("likely_disk_per_second", "likely_memory_per_second", "instructions_per_second")


def test_a_range_comes_from_the_ranges_of_its_inputs(target, edit):
    inputs = [*(("estimate", key) for key in RANGES), *(("machine m1-mini-16gb", key) for key in LIKELY)]
    stated, it = {pair: settings().get(*pair) for pair in inputs}, target.workload(SHARES["compact"])

    def estimate(uncertain):
        edit("cycles", trellis="28 2")
        for (section, key), text in stated.items():
            edit(section, **{key: text if key == uncertain else text.split(",")[1]})
        return np.array([*it.estimate(costs_of(machine_profile("m1-mini-16gb"))).values()]) ** [[1], [1], [-1]]

    assert not np.ptp(certain := estimate(None), axis=1).any()
    for _, key in inputs:
        assert (np.diff(found := estimate(key)) >= 0).all() and np.diff(found).any(), key
        assert np.array_equal(found[:, 1], certain[:, 1])


def test_a_draft_pays_for_its_head_its_memory_and_its_misses(target, edit):
    it = target.workload(SHARES["q4"])
    one, two = it.parts(M1), it.parts(M1, rows=2)
    assert np.allclose(two["reads"], 2 * one["reads"]) and two["experts"][1] >= 1.68 * one["experts"][1] - 1e-9
    edit("estimate", acceptance="0")
    fewer_slots = it.routing.hit_rate(it.store, it.slots - it.slots // 49 - 60)  # the head, and a second state
    head = (0.675e9 + 27e6) / 58e9 + 10 * 2.76e6 * (1 - it.hit_rate) / 3e9 + M1.layer[1]
    assert 1 / it.drafted(M1)[1] > 1 / it.decode(M1, fewer_slots, rows=2)[1] + head


@pytest.mark.parametrize("name", [TARGET, "Qwen/Qwen3.5-35B-A3B", "openai/gpt-oss-20b"])
def test_a_prompts_attention_costs_what_its_launches_do(name):
    it, counted = built_in_workload(name, Pack(), MINI.budget), prompt_prices(name.split("/")[1], "q4")["attention, s"]
    assert it.context * it.cost.attention_flops * it.attention / 1.3e12 == pytest.approx(counted, rel=0.1)


def test_a_head_that_does_not_fit_gives_no_drafts():
    least = make_plan(TARGET, machine=MINI).memory["least_bytes"]
    assert make_plan(TARGET, least + 10**8, 8192, MINI).speed["estimate"]["with_one_draft"] is None


def test_a_profile_with_peak_rates_alone_gets_an_estimate(edit):
    edit("machine m1-mini-16gb", **dict.fromkeys((*LIKELY, "layer_seconds")))
    found = make_plan(TARGET, machine=(machine := machine_profile("m1-mini-16gb"))).speed
    assert [it[1] for it in machine.likely] == [3.5e9, 68.25e9, 1.3e12]
    assert 0.5 < found["estimated_tokens_per_second"] < found["decode_tokens_per_second"]


@pytest.mark.parametrize(
    ("section", "key", "value", "cause"),
    [
        ("cycles", "q4_k", None, r"estimates.ini: q4_k in \[cycles\] is missing"),
        ("cycles", "q4_k", "8", "must be two numbers"),
        ("estimate", "misses", "1, 2", "or three with commas"),
        ("machine m1-mini-16gb", "likely_disk_per_second", "3GB, fast, 4GB", "must be a size"),
    ],
)
def test_a_fault_in_the_assumptions_is_named(edit, section, key, value, cause):
    edit(section, **{key: value})
    with pytest.raises(FirewingError, match=cause):
        make_plan(str(FIXTURES / "qwen-small"), machine=machine_profile("m1-mini-16gb"))


def test_the_disk_is_timed_without_cached_pages(monkeypatch):
    store, dropped = read_weight_map(FIXTURES / "granite-small").expert_store(), []
    monkeypatch.setattr(speed, "drop_cached_pages", dropped.append)  # which says that they stay
    with pytest.warns(UserWarning, match="stay in memory"):
        speed.measure_rates(store)
    assert dropped == [store.record(0, 0).runs[0][0].file]
