// out [count, cols] = rows `ids` of a matrix, in float32. Grid: lanes, 1, ids. place[7] is the count.
// MLX puts a short `ids` in the constant address space, so it is only ever indexed.
enum : uint { kStep = firewing::Kind<KIND>::kStep };
const firewing::Weights w = firewing::weights_at(bytes, place);
const uint number = thread_position_in_grid.z;
if (number >= place[7]) return;

const uint row = metal::min(uint(metal::max(int(ids[number]), 0)), w.rows - 1u);
firewing::Cursor cursor = firewing::first_cursor<KIND>(w, row * w.cols);
for (uint col = thread_index_in_simdgroup * kStep; col < w.cols; col += uint(firewing::kLanes) * kStep) {
  UNROLL for (uint within = 0; within < kStep; within += firewing::kPart) {
    const firewing::Part part = firewing::part_at<KIND>(w, row, col, within, cursor);
    UNROLL for (uint i = 0; i < firewing::kPart; ++i) (out + (number * w.cols + col))[firewing::column_of<KIND>(within, i)] = firewing::weight_of(part, i);
  }
}
