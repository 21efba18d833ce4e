// x times a matrix that is not transposed: each result is a weighted sum of all the matrix's rows, taken in order.
// That is the second half of attention, so a band of rows is decoded and then added up like a block of values.

inline void combine_rows(const float* x, Index rows, const Matrix& w, float* out) {
  constexpr Index kBand = 128, kTile = 4, kColumns = kStrip * kLanes;
  constexpr float kKeep[kTile] = {1, 1, 1, 1};
  const Index padded = round_up(rows, kTile), stride = round_up(w.cols, kLanes);
  float* totals = scratch(Scratch::hidden, padded * (stride + kBand) + kBand * w.cols);
  float *shares = totals + padded * stride, *band = shares + padded * kBand;
  std::fill(totals, band, 0.f);
  for (Index first = 0; first < w.rows; first += kBand) {
    const Index count = std::min(kBand, w.rows - first);
    int32_t ids[kBand];
    std::iota(ids, ids + count, first);
    matrix_rows(w, ids, count, band);
    parallel_rows(rows, kBand, [&](Index row) {
      for (Index k = 0; k < count; ++k) shares[(row / kTile * kBand + k) * kTile + row % kTile] = x[row * w.rows + first + k];
    });
    parallel_for((w.cols + kColumns - 1) / kColumns, [&](Index strip) {
      const Index column = strip * kColumns;
      const float* values[kBand];
      for (Index k = 0; k < count; ++k) values[k] = band + k * w.cols + column;
      for (Index row = 0; row < padded; row += kTile)
        add_values<kTile>(shares + row * kBand, kTile, kKeep, values, count, std::min(kColumns, w.cols - column),
                          totals + row * stride + column, stride);
    });
  }
  for (Index row = 0; row < rows; ++row) std::copy_n(totals + row * stride, w.cols, out + row * w.cols);
}
