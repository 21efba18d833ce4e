// out [rows, count]: for each query and block, the sum over the query's heads of relu(q . key).
// sizes: count, heads, width. Grid: lanes, rows, blocks over lanes.
const uint row = thread_position_in_grid.y, block = thread_position_in_grid.z * firewing::kLanes + thread_index_in_simdgroup;
const uint count = sizes[0], heads = sizes[1], width = sizes[2];
if (block >= count) return;

float total = 0.0f;
for (uint head = row * heads; head < (row + 1u) * heads; ++head) {
  float score = 0.0f;
  for (uint i = 0; i < width; ++i) score = metal::fma(q[head * width + i], blocks[block * width + i], score);
  total += score > 0.0f ? score : 0.0f;
}
out[row * count + block] = total;
