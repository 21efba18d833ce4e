// The best TOP of each row of logits, best first and the lower number among equals, and their weights.
// sizes: rows, experts. Grid: lanes, 1, rows.
const uint row = thread_position_in_grid.z, lane = thread_index_in_simdgroup, experts = sizes[1];
if (row >= sizes[0]) return;

float best[TOP], last = 0.0f, total = 0.0f;
uint chosen = 0u;
for (uint k = 0; k < uint(TOP); ++k) {
  float mine = firewing::lowest();
  uint own = experts;
  for (uint i = lane; i < experts; i += firewing::kLanes) {
    const float logit = metal::max(logits[row * experts + i], firewing::lowest());
    const bool left = k == 0u || logit < last || (logit == last && i > chosen);
    if (left && (own == experts || logit > mine)) mine = logit, own = i;
  }
  best[k] = last = metal::simd_max(mine);
  chosen = metal::min(uint(-metal::simd_max(-float(mine == last ? own : experts))), experts - 1u);
  if (lane == 0u) indices[row * uint(TOP) + k] = int(chosen);
  total += metal::precise::exp(last - best[0]);
}
if (NORMALIZE == 0) {
  total = 0.0f;
  for (uint i = lane; i < experts; i += firewing::kLanes) total += metal::precise::exp(logits[row * experts + i] - best[0]);
  total = metal::simd_sum(total);
}
for (uint k = lane; k < uint(TOP); k += firewing::kLanes) weights[row * uint(TOP) + k] = metal::precise::exp(best[k] - best[0]) / total;
