// out [count, cols] = rows `ids` of a matrix, in float32. Grid: lanes, 1, ids. place[6] is the count.
// MLX puts a short `ids` in the constant address space, so it is only ever indexed.
const firewing::Weights w = firewing::weights_at(bytes, place);
const uint number = thread_position_in_grid.z;
if (number >= place[6]) return;

const uint row = metal::min(uint(metal::max(int(ids[number]), 0)), w.rows - 1u);
firewing::Cursor cursor = firewing::first_cursor<KIND>(w, row * w.cols);
for (uint col = thread_index_in_simdgroup * firewing::kStep; col < w.cols; col += uint(firewing::kLanes) * firewing::kStep) {
  float values[firewing::kStep];
  firewing::load_step<KIND>(w, row, col, cursor, values);
  UNROLL for (uint i = 0; i < firewing::kStep; ++i) out[number * w.cols + col + i] = values[i];
}
