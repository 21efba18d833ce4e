// One half of the expert MLP for every (row, expert) pair, straight from up to 12 slots of the cache.
//   With a GATE: out [pairs, hidden] = gate(W_gate x) * (W_up x), where KIND and UP are the kinds of those two.
//   With none:   out [pairs, width] = W_down x, where x is the first half's result and KIND is W_down's.
// A job is one expert and up to four of its pairs, in 36 words: its slot, the pairs, their rows of x, the places of gate,
// up and down, and those of their biases. A job with fewer pairs repeats its last. Grid: lanes, jobs, groups of kRows rows.
const device uint* job = jobs + thread_position_in_grid.y * 36u;
const uint slot = job[0];
const device uint8_t* bytes =
    slot < 4u   ? (slot == 0u ? slot0 : slot == 1u ? slot1 : slot == 2u ? slot2 : slot3)
    : slot < 8u ? (slot == 4u ? slot4 : slot == 5u ? slot5 : slot == 6u ? slot6 : slot7)
                : (slot == 8u ? slot8 : slot == 9u ? slot9 : slot == 10u ? slot10 : slot11);
const firewing::Weights w = firewing::weights_at(bytes, job + (GATE != 0 ? 9 : 21));
const uint lane = thread_index_in_simdgroup, first = thread_position_in_grid.z * firewing::kRows;
if (first >= w.rows) return;

uint pairs[INPUTS], inputs[INPUTS];
UNROLL for (uint n = 0; n < uint(INPUTS); ++n) {
  pairs[n] = job[1u + n];
  inputs[n] = job[(GATE != 0 ? 5u : 1u) + n];
}
float totals[INPUTS * firewing::kRows];
firewing::multiply<KIND, INPUTS>(w, first, x, inputs, lane, totals);
firewing::add_bias<INPUTS>(bytes, job + (GATE != 0 ? 27 : 33), w.rows, first, totals);
if (GATE != 0) {
  float ups[INPUTS * firewing::kRows];
  firewing::multiply<UP, INPUTS>(firewing::weights_at(bytes, job + 15), first, x, inputs, lane, ups);
  firewing::add_bias<INPUTS>(bytes, job + 30, w.rows, first, ups);
  UNROLL for (uint i = 0; i < uint(INPUTS) * firewing::kRows; ++i) totals[i] = firewing::gated<GATE>(totals[i], ups[i]);
}
firewing::store<INPUTS>(w.rows, first, totals, pairs, lane, out);
