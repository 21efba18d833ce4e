// Makes a kernel a node of MLX's lazy graph.
#pragma once

#include <functional>

#include "kernels.h"
#include "mlx/backend/cpu/encoder.h"
#include "mlx/mlx.h"
#include "mlx/primitives.h"

namespace firewing {

namespace mx = mlx::core;

// What a kernel is handed when its turn comes: row-major memory for every input and output.
struct Buffers {
  std::vector<const void*> inputs;
  std::vector<void*> outputs;
  const float* floats(size_t i) const { return static_cast<const float*>(inputs[i]); }
  const int32_t* ints(size_t i) const { return static_cast<const int32_t*>(inputs[i]); }
  template <class T = float>
  T* out(size_t i = 0) const { return static_cast<T*>(outputs[i]); }
};

using Body = std::function<void(const Buffers&)>;

class Kernel : public mx::Primitive {
 public:
  Kernel(const char* name, Body body)
      : mx::Primitive(mx::default_stream(mx::Device::cpu)), name_(name), body_(std::make_shared<Body>(std::move(body))) {}

  const char* name() const override { return name_; }

  void eval_gpu(const std::vector<mx::array>&, std::vector<mx::array>&) override {
    throw std::runtime_error("The CPU kernels do not run on a GPU.");
  }

  void eval_cpu(const std::vector<mx::array>& inputs, std::vector<mx::array>& outputs) override {
    Buffers buffers;
    std::vector<Strided> strided;
    for (const auto& input : inputs) {
      if (!input.flags().row_contiguous && input.size() > 0)
        strided.push_back({buffers.inputs.size(), input.shape(), input.strides(), input.size()});
      buffers.inputs.push_back(input.size() ? input.data<void>() : nullptr);
    }
    bool empty = false;
    for (auto& output : outputs) {
      output.set_data(mx::allocator::malloc(output.nbytes()));
      buffers.outputs.push_back(output.data<void>());
      empty |= output.size() == 0;
    }
    if (empty) return;
    mx::cpu::get_command_encoder(stream()).dispatch(
        [body = body_, buffers = std::move(buffers), strided = std::move(strided)]() mutable {
          std::vector<std::vector<uint32_t>> copies(strided.size());
          for (size_t i = 0; i < strided.size(); ++i) {
            copies[i].reserve(strided[i].size);
            strided[i].append(static_cast<const uint32_t*>(buffers.inputs[strided[i].input]), 0, copies[i]);
            buffers.inputs[strided[i].input] = copies[i].data();
          }
          (*body)(buffers);
        });
  }

 private:
  // A sliced or transposed input. Only evaluation reveals one, and a copy here spares every call a graph node.
  struct Strided {
    size_t input;
    mx::Shape shape;
    mx::Strides strides;
    size_t size;

    void append(const uint32_t* from, size_t axis, std::vector<uint32_t>& to) const {
      if (axis == shape.size()) return to.push_back(*from);
      if (axis + 1 == shape.size() && strides[axis] == 1) return void(to.insert(to.end(), from, from + shape[axis]));
      for (Index i = 0; i < shape[axis]; ++i) append(from + i * strides[axis], axis + 1, to);
    }
  };

  const char* name_;
  std::shared_ptr<Body> body_;
};

inline mx::array node(const char* name, mx::Shape shape, std::vector<mx::array> inputs, Body body, mx::Dtype type = mx::float32) {
  return mx::array(std::move(shape), type, std::make_shared<Kernel>(name, std::move(body)), std::move(inputs));
}

}  // namespace firewing
