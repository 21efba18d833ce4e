// out [count, rows] = x [count, cols] times a transposed matrix. place[6] is the count.
// Grid: lanes, groups of INPUTS inputs, groups of kRows rows. The body of a kernel, like the other .metal files.
const firewing::Weights w = firewing::weights_at(bytes, place);
const uint lane = thread_index_in_simdgroup, first = thread_position_in_grid.z * firewing::kRows;
if (first >= w.rows) return;

uint inputs[INPUTS];
UNROLL for (uint n = 0; n < uint(INPUTS); ++n) inputs[n] = metal::min(thread_position_in_grid.y * uint(INPUTS) + n, place[6] - 1u);
float totals[INPUTS * firewing::kRows];
firewing::multiply<KIND, INPUTS>(w, first, x, inputs, lane, totals);
firewing::store<INPUTS>(w.rows, first, totals, inputs, lane, out);
