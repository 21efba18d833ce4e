// Matmuls straight from a stored format. The order of a sum depends on the matrix's shape alone: not on the other
// inputs of a batch of up to 16, and not on whether the weights are BF16 or in the lossless format.
namespace firewing {

// What a lane has summed: values[n][r] is its input n times its row r.
template <uint INPUTS, uint ROWS>
struct Sums {
  uint rows[ROWS];  // a row past the end stands for the last one, which spares the loops a bound
  float values[INPUTS][ROWS];
  Cursor cursors[ROWS];
  bool owned;  // whether this lane is the one to store them
};

template <int KIND, uint INPUTS, uint ROWS>
INLINE Sums<INPUTS, ROWS> no_sums(Weights w, uint first, uint apart, bool owned) {
  Sums<INPUTS, ROWS> sums;
  Cursor cursor = first_cursor<KIND>(w, metal::min(first, w.rows - 1u) * w.cols);
  UNROLL for (uint r = 0; r < ROWS; ++r) {
    sums.rows[r] = metal::min(first + r * apart, w.rows - 1u);
    while (has_format<KIND>(k_lossless) && cursor.position < sums.rows[r] * w.cols) cursor = cursor_at(w, cursor.index + 1u);
    sums.cursors[r] = cursor;
    UNROLL for (uint n = 0; n < INPUTS; ++n) sums.values[n][r] = 0.0f;
  }
  sums.owned = owned && first < w.rows;
  return sums;
}

enum : uint { kRows = 4 };

INLINE uint groups_of(Weights w) { return ((w.rows - 1u) << w.team_shift) / (uint(kLanes) * kRows) + 1u; }

// For decode. A *team* of 4 to 32 lanes owns kRows rows, and its lanes take their steps in turn. All lanes must call this.
template <int KIND, uint INPUTS>
INLINE Sums<INPUTS, kRows> multiply(Weights w, uint group, uint lane, const device float* x, thread const uint* inputs) {
  enum : uint { kStep = Kind<KIND>::kStep };
  const uint team = 1u << w.team_shift, member = lane & (team - 1u);
  Sums<INPUTS, kRows> sums = no_sums<KIND, INPUTS, kRows>(w, ((group * kLanes + lane) >> w.team_shift) * kRows, 1u, member == 0u);
  for (uint col = member * kStep; col < w.cols; col += team * kStep) {
    UNROLL for (uint within = 0; within < kStep; within += kPart) {
      float given[INPUTS][kPart], total[INPUTS];
      UNROLL for (uint n = 0; n < INPUTS; ++n) {
        UNROLL for (uint i = 0; i < kPart; ++i) given[n][i] = (x + (inputs[n] * w.cols + col))[column_of<KIND>(within, i)];
        total[n] = -0.0f;  // which adds no instruction
        UNROLL for (uint i = 0; i < kPart; ++i) total[n] += given[n][i];
      }
      UNROLL for (uint r = 0; r < kRows; ++r) {
        const Part part = part_at<KIND>(w, sums.rows[r], col, within, sums.cursors[r]);
        UNROLL for (uint n = 0; n < INPUTS; ++n) {
          float dot = -0.0f;
          UNROLL for (uint i = 0; i < kPart; ++i) dot = metal::fma(part.levels[i], given[n][i], dot);
          sums.values[n][r] = metal::fma(dot, part.scale, sums.values[n][r]);
          if (part.biased) sums.values[n][r] = metal::fma(total[n], part.bias, sums.values[n][r]);
        }
      }
    }
  }
  for (uint apart = 1u; apart < team; apart += apart) {
    UNROLL for (uint i = 0; i < INPUTS * kRows; ++i) sums.values[i / kRows][i % kRows] += metal::simd_shuffle_xor(sums.values[i / kRows][i % kRows], ushort(apart));
  }
  return sums;
}

// For prefill, on the GPU's 8 x 8 matrix unit. A SIMD group owns a tile of 16 rows by 32 inputs. In each fragment a lane
// holds two neighbouring columns of one row, at this place, which MLX's own matmuls rely on too.
enum : uint { kTileRows = 2, kTileInputs = 8 };  // of a lane

INLINE uint fragment_row(uint lane) { return (lane >> 2 & 4u) | (lane >> 1 & 3u); }
INLINE uint fragment_pair(uint lane) { return (lane >> 2 & 2u) | (lane & 1u); }
INLINE uint tile_input(uint lane, uint n) { return n / 2u * 8u + fragment_pair(lane) * 2u + n % 2u; }

INLINE metal::simdgroup_float8x8 fragment_of(float first, float second) {
  metal::simdgroup_float8x8 found;
  found.thread_elements()[0] = first, found.thread_elements()[1] = second;
  return found;
}

// The terms of a sum may come in any order. So the four lanes of a row decode a step each, straight into their
// fragments, and the inputs are loaded to match. No weight passes through memory.
template <int KIND>
INLINE Sums<kTileInputs, kTileRows> multiply_tile(Weights w, uint group, uint lane, const device float* x, thread const uint* inputs) {
  enum : uint { kStep = Kind<KIND>::kStep };
  const uint row = fragment_row(lane);
  Sums<kTileInputs, kTileRows> sums = no_sums<KIND, kTileInputs, kTileRows>(w, group * 8u * kTileRows + row, 8u, true);
  metal::simdgroup_float8x8 results[kTileInputs / 2u][kTileRows], weights[kTileRows];
  UNROLL for (uint i = 0; i < kTileInputs / 2u * kTileRows; ++i) results[i / kTileRows][i % kTileRows] = fragment_of(0.0f, 0.0f);
  for (uint first = 0u; first < w.cols; first += 4u * kStep) {
    const uint col = first + fragment_pair(lane) * kStep, from = metal::min(first + row / 2u * kStep, w.cols - kStep) + row % 2u * column_of<KIND>(0u, 4u);
    UNROLL for (uint within = 0; within < kStep; within += kPart) {
      Part parts[kTileRows];
      UNROLL for (uint r = 0; r < kTileRows; ++r) {
        parts[r] = part_at<KIND>(w, sums.rows[r], metal::min(col, w.cols - kStep), within, sums.cursors[r]);
        if (col >= w.cols) parts[r].scale = parts[r].bias = 0.0f;
      }
      UNROLL for (uint i = 0; i < 4u; ++i) {
        UNROLL for (uint r = 0; r < kTileRows; ++r) weights[r] = fragment_of(weight_of(parts[r], i), weight_of(parts[r], i + 4u));
        UNROLL for (uint n = 0; n < kTileInputs; n += 2u) {
          const uint at = column_of<KIND>(within, i);
          metal::simdgroup_float8x8 given = fragment_of((x + (inputs[n] * w.cols + from))[at], (x + (inputs[n + 1u] * w.cols + from))[at]);
          UNROLL for (uint r = 0; r < kTileRows; ++r) metal::simdgroup_multiply_accumulate(results[n / 2u][r], weights[r], given, results[n / 2u][r]);
        }
      }
    }
  }
  UNROLL for (uint n = 0; n < kTileInputs; n += 2u) {
    UNROLL for (uint r = 0; r < kTileRows; ++r)
      sums.values[n][r] = results[n / 2u][r].thread_elements()[0], sums.values[n + 1u][r] = results[n / 2u][r].thread_elements()[1];
  }
  return sums;
}

// Writes the sums of input n into row outputs[n] of `out`. Rows and inputs that are repeated write the same value again.
template <uint INPUTS, uint ROWS>
INLINE void store(Sums<INPUTS, ROWS> sums, uint width, thread const uint* outputs, device float* out) {
  if (!sums.owned) return;
  UNROLL for (uint i = 0; i < INPUTS * ROWS; ++i) out[outputs[i / ROWS] * width + sums.rows[i % ROWS]] = sums.values[i / ROWS][i % ROWS];
}

// A SIMD group's part in several matmuls: its number, and how many results belong to the matrices before.
struct Share {
  uint group, done, count, lane;
};

// Does the group's rows if they are of this matrix, and says so. If not, moves its share on to the next matrix.
template <int KIND, uint INPUTS>
INLINE bool matmul(Weights w, thread Share& share, const device float* x, thread const uint* inputs, device float* out) {
  if (has_format<KIND>(kNoMatrix)) return true;
  if (share.group >= groups_of(w)) {
    share.group -= groups_of(w), share.done += share.count * w.rows;
    return false;
  }
  store(multiply<KIND, INPUTS>(w, share.group, share.lane, x, inputs), w.rows, inputs, out + share.done);
  return true;
}

// The two ways to multiply an expert's matrix: by 1 or 4 inputs, or by a tile of 32.
template <uint TILE>
struct Way {
  enum : uint { kInputs = TILE };
  static INLINE uint input(uint lane, uint n) { return n; }
  template <int KIND>
  static INLINE Sums<TILE, kRows> sums(Weights w, uint group, uint lane, const device float* x, thread const uint* inputs) {
    return multiply<KIND, TILE>(w, group, lane, x, inputs);
  }
};

template <>
struct Way<32u> {
  enum : uint { kInputs = kTileInputs };
  static INLINE uint input(uint lane, uint n) { return tile_input(lane, n); }
  template <int KIND>
  static INLINE Sums<kTileInputs, kTileRows> sums(Weights w, uint group, uint lane, const device float* x, thread const uint* inputs) {
    return multiply_tile<KIND>(w, group, lane, x, inputs);
  }
};

// Adds an expert's bias. Its place is its byte offset, its format, and the step between its values or else 0.
template <uint INPUTS, uint ROWS>
INLINE Sums<INPUTS, ROWS> biased(Sums<INPUTS, ROWS> sums, const device uint8_t* bytes, const device uint* place) {
  if (place[2] == 0u) return sums;
  UNROLL for (uint r = 0; r < ROWS; ++r) {
    const uint i = sums.rows[r] * place[2], format = place[1];
    const device uint8_t* part = bytes + place[0];
    const float bias = format == uint(k_f32) ? scale_at<k_f32>(part, i) : format == uint(k_bf16) ? scale_at<k_bf16>(part, i) : scale_at<k_f16>(part, i);
    UNROLL for (uint n = 0; n < INPUTS; ++n) sums.values[n][r] += bias;
  }
  return sums;
}

// A group's rows of one half of an expert, for a job's pairs. experts.metal has the layout.
template <int KIND, int UP, int GATE, uint TILE>
INLINE void expert_half(const device uint8_t* bytes, const device uint* job, uint group, uint lane, const device float* x, device float* out) {
  enum : uint { kInputs = Way<TILE>::kInputs };
  uint inputs[kInputs], outputs[kInputs];
  UNROLL for (uint n = 0; n < kInputs; ++n) {
    const device uint* pair = job + 31u + 2u * Way<TILE>::input(lane, n);
    outputs[n] = pair[0], inputs[n] = pair[GATE != 0 ? 1 : 0];
  }
  const device uint* place = job + (GATE != 0 ? 1 : 21);
  auto sums = biased(Way<TILE>::template sums<KIND>(weights_at(bytes, place), group, lane, x, inputs), bytes, place + 7);
  if (GATE != 0) {
    enum : uint { kOwn = sizeof(sums.rows) / 4u };
    const auto ups = biased(Way<TILE>::template sums<UP>(weights_at(bytes, place + 10), group, lane, x, inputs), bytes, place + 17);
    UNROLL for (uint i = 0; i < kInputs * kOwn; ++i) sums.values[i / kOwn][i % kOwn] = gated<GATE>(sums.values[i / kOwn][i % kOwn], ups.values[i / kOwn][i % kOwn]);
  }
  store(sums, place[0], outputs, out);
}

}  // namespace firewing
