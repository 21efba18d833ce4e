// Finding a matrix's parts in memory. Every size is checked here, because the kernels trust them.
#pragma once

#include <cstring>
#include <span>
#include <stdexcept>

#include "kernels.h"

namespace firewing {

inline void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

// `m` has a shape and a format, and is given the addresses of its parts.
template <class Offset>
Matrix placed(Matrix m, const uint8_t* memory, Index size, std::span<const Offset> offsets) {
  const Index rows = m.rows, cols = m.cols, group = m.group, bits = m.bits, scale_bytes = m.scale_format == Format::f32 ? 4 : 2;
  require(rows > 0 && cols > 0 && rows <= INT32_MAX && cols < (1 << 24), "a matrix has an impossible shape");
  const FormatInfo& block = info_of(m.format);
  require(cols % block.weights == 0, "a row is a whole number of blocks");
  const auto part = [&](size_t i, Index bytes) {
    require(i < offsets.size() && offsets[i] >= 0 && offsets[i] <= size - bytes - kSlackBytes, "a matrix runs past its buffer");
    return memory + offsets[i];
  };
  if (m.format == Format::affine || m.format == Format::fp8)
    require(group >= 32 && (group & (group - 1)) == 0 && is_plain(m.scale_format), "unsupported group size or scale type");
  if (m.format == Format::affine) {
    require(((bits >= 2 && bits <= 6) || bits == 8) && cols % group == 0, "unsupported bit width or row length");
    m.data = part(0, rows * cols * bits / 8);
    m.scales = part(1, rows * cols / group * scale_bytes);
    m.biases = part(2, rows * cols / group * scale_bytes);
  } else if (m.format == Format::fp8) {
    m.data = part(0, rows * cols);
    m.scales = part(1, ((rows + group - 1) / group) * ((cols + group - 1) / group) * scale_bytes);
  } else if (m.format == Format::trellis) {
    require(bits >= 16 && bits <= 48, "unsupported bit width");
    m.data = part(0, rows * trellis::row_bytes(cols, bits));
  } else if (m.format == Format::lossless) {
    uint32_t exceptions;
    std::memcpy(&exceptions, part(0, kLosslessHeaderBytes) + 16, 4);
    m.exceptions = exceptions;
    m.data = part(0, kLosslessHeaderBytes + rows * cols / kLosslessBlock * kLosslessBlockBytes + 5 * m.exceptions);
  } else if (m.format == Format::mxfp4 || m.format == Format::mxfp4_interleaved || m.format == Format::mxfp8 || m.format == Format::nvfp4) {
    const Index weights = (m.format == Format::mxfp4_interleaved ? 2 * rows - 1 : rows) * cols;
    m.group = micro_group(m.format);
    m.data = part(0, weights / block.weights * block.bytes);
    m.scales = part(1, weights / m.group);
  } else {
    m.data = part(0, rows * (cols / block.weights) * block.bytes);
  }
  return m;
}

inline bool fits(const Expert& it, Index hidden, Index width) {
  const auto is = [](const Matrix& m, Index rows, Index cols) { return m.rows == rows && m.cols == cols; };
  const auto adds = [&](const Matrix& m, Index size) { return !m.data || (is_plain(m.format) && (is(m, 1, size) || is(m, 1, 2 * size - 1))); };
  const bool biases_fit = adds(it.gate_bias, hidden) && adds(it.up_bias, hidden) && adds(it.down_bias, width);
  return biases_fit && is(it.gate, hidden, width) && is(it.up, hidden, width) && is(it.down, width, hidden);
}

}  // namespace firewing
