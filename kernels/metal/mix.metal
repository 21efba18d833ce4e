// out [rows, width]: each row's weighted sum of the rows `order` of `early` and `late`, laid end to end. Then `plus`.
// sizes: width, terms in a row, rows of `early`. Grid: lanes, rows, columns over lanes.
const uint row = thread_position_in_grid.y, col = thread_position_in_grid.z * firewing::kLanes + thread_index_in_simdgroup;
const uint width = sizes[0], terms = sizes[1], before = sizes[2];
if (col >= width) return;

float total = 0.0f;
for (uint k = row * terms; k < (row + 1u) * terms; ++k) {
  const uint term = uint(order[k]);
  total = metal::fma(weights[k], term < before ? early[term * width + col] : late[(term - before) * width + col], total);
}
out[row * width + col] = PLUS != 0 ? total + plus[row * width + col] : total;
