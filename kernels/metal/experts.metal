// One half of the expert MLP for every (row, expert) pair, straight from up to 12 slots of the cache.
//   With a GATE: out [pairs, hidden] = gate(W_gate x) * (W_up x), where KIND and UP are the kinds of those two.
//   With none:   out [pairs, width] = W_down x, where x is the first half's result and KIND is W_down's.
// A job is one expert and TILE of its pairs, which repeat if there are fewer. Its first 31 words are its slot, and for gate,
// up and down the matrix's place and that of its bias. Then come each pair's row of `out` and of x.
// Grid: lanes, jobs, groups of rows.
const device uint* job = jobs + thread_position_in_grid.y * uint(31 + 2 * TILE);
const uint slot = job[0], group = thread_position_in_grid.z, lane = thread_index_in_simdgroup;
const device uint8_t* bytes =
    slot < 4u   ? (slot == 0u ? slot0 : slot == 1u ? slot1 : slot == 2u ? slot2 : slot3)
    : slot < 8u ? (slot == 4u ? slot4 : slot == 5u ? slot5 : slot == 6u ? slot6 : slot7)
                : (slot == 8u ? slot8 : slot == 9u ? slot9 : slot == 10u ? slot10 : slot11);
if (TILE == 4 && job[31] == job[33]) firewing::expert_half<KIND, UP, GATE, 1>(bytes, job, group, lane, x, out);
else firewing::expert_half<KIND, UP, GATE, TILE>(bytes, job, group, lane, x, out);
