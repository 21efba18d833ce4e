// One half of the expert MLP for every (row, expert) pair, straight from up to 12 slots of the cache.
//   With a GATE: out [pairs, hidden] = gate(W_gate x) * (W_up x), where KIND and UP are the kinds of those two.
//   With none:   out [pairs, width] = W_down x, where x is the first half's result and KIND is W_down's.
// `pairs` has each pair's row of `out` and of x, expert by expert. A job is one expert and up to TILE of its pairs, in 33
// words: its slot, its first pair, their count, and for gate, up and down the matrix's place and that of its bias.
// Grid: lanes, jobs, groups of rows.
const device uint* job = jobs + thread_position_in_grid.y * 33u;
const uint slot = job[0], group = thread_position_in_grid.z, lane = thread_index_in_simdgroup;
const device uint8_t* bytes =
    slot < 4u   ? (slot == 0u ? slot0 : slot == 1u ? slot1 : slot == 2u ? slot2 : slot3)
    : slot < 8u ? (slot == 4u ? slot4 : slot == 5u ? slot5 : slot == 6u ? slot6 : slot7)
                : (slot == 8u ? slot8 : slot == 9u ? slot9 : slot == 10u ? slot10 : slot11);
if (TILE == 4 && job[2] == 1u) firewing::expert_half<KIND, UP, GATE, 1>(bytes, job, pairs, group, lane, x, out);
else firewing::expert_half<KIND, UP, GATE, TILE>(bytes, job, pairs, group, lane, x, out);
