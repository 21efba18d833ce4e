// x times a matrix that is not transposed: each result is a weighted sum of all the matrix's rows, taken in order.

inline void combine_rows(const float* x, Index rows, const Matrix& w, float* out) {
  constexpr Index kBand = 128, kColumns = kStrip * kLanes;
  const Index stride = round_up(w.cols, kLanes);
  float *totals = scratch(Scratch::hidden, rows * (stride + kBand) + kBand * w.cols + kLanes), *shares = totals + rows * stride;
  float* band = shares + rows * kBand;
  std::fill(totals, shares, 0.f);
  for (Index first = 0; first < w.rows; first += kBand) {
    const Index count = std::min(kBand, w.rows - first);
    int32_t ids[kBand];
    std::iota(ids, ids + count, first);
    matrix_rows(w, ids, count, band);
    parallel_rows(rows, kBand, [&](Index row) { std::copy_n(x + row * w.rows + first, count, shares + row * kBand); });
    parallel_for((w.cols + kColumns - 1) / kColumns, [&](Index strip) {
      const Index column = strip * kColumns;
      add_strips<Start::out>(shares, kBand, rows, {band + column, w.cols}, count, std::min(kColumns, w.cols - column), totals + column, stride);
    });
  }
  for (Index row = 0; row < rows; ++row) std::copy_n(totals + row * stride, w.cols, out + row * w.cols);
}
