// Runs a kernel on MLX arrays: at once, on the calling thread, and without Python's lock, so that reading goes on.
#pragma once

#include <nanobind/nanobind.h>

#include <chrono>

#include "operands.h"

namespace firewing {

// What a kernel is handed: row-major memory for every input and output.
struct Buffers {
  std::vector<mx::array> inputs, outputs;
  const float* floats(size_t i) const { return inputs[i].size() ? inputs[i].data<float>() : nullptr; }
  const int32_t* ints(size_t i) const { return inputs[i].size() ? inputs[i].data<int32_t>() : nullptr; }
  template <class T = float>
  T* out(size_t i = 0) const { return const_cast<T*>(outputs[i].data<T>()); }
};

// The rest of a thread's time goes to Python, to MLX's graph and to waiting.
inline thread_local std::chrono::duration<double> time_in_kernels{};

struct Result {
  mx::Shape shape;
  mx::Dtype type = mx::float32;
};

template <class Body>
std::vector<mx::array> call_for(const std::vector<Result>& results, std::vector<mx::array> inputs, const Body& body) {
  nanobind::gil_scoped_release unlocked;
  Buffers buffers;
  for (const mx::array& input : inputs) make_ready(input), buffers.inputs.push_back(row_major(input));
  for (const auto& [shape, type] : results) {
    mx::array& output = buffers.outputs.emplace_back(shape, type, nullptr, std::vector<mx::array>{});
    allocate(output);
    output.set_status(mx::array::available);
  }
  const auto start = std::chrono::steady_clock::now();
  if (std::ranges::all_of(buffers.outputs, &mx::array::size)) body(buffers);
  time_in_kernels += std::chrono::steady_clock::now() - start;
  return std::move(buffers.outputs);
}

template <class Body>
mx::array call(mx::Shape shape, std::vector<mx::array> inputs, const Body& body, mx::Dtype type = mx::float32) {
  return call_for({{std::move(shape), type}}, std::move(inputs), body)[0];
}

}  // namespace firewing
