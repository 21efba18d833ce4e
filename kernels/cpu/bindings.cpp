// The Python module. Shapes are checked here and indices are clamped into range, because the kernels trust both.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "fused.h"
#include "pages.h"
#include "pool.h"
#include "streamed.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace firewing {
namespace {

using mx::array;

const Kernels* active = supported_kernels().front();

void require_floats(std::initializer_list<const array*> arrays, int dimensions = -1) {
  for (const array* a : arrays) {
    require(a->dtype() == mx::float32, "the kernels take float32 activations");
    require(dimensions < 0 ? a->ndim() > 0 && a->shape(-1) > 0 : int(a->ndim()) == dimensions, "wrong number of dimensions");
  }
}

std::vector<int32_t> clamped(const int32_t* values, Index count, Index low, Index high) {
  std::vector<int32_t> result(values, values + count);
  for (int32_t& value : result) value = std::clamp<Index>(value, low, high);
  return result;
}

Format format_named(const std::string& name) {
  for (const FormatInfo& format : kFormats)
    if (format.name == name) return Format(&format - kFormats);
  throw std::invalid_argument("the CPU kernels were built without the weight format " + name);
}

// The format table that this module was built from.
std::vector<std::tuple<std::string, Index, Index>> formats() {
  std::vector<std::tuple<std::string, Index, Index>> table;
  for (const FormatInfo& format : kFormats) table.emplace_back(format.name, format.weights, format.bytes);
  return table;
}

Activation activation_named(const std::string& name) {
  static constexpr const char* kNames[]{"silu", "sigmoid", "softplus", "exp", "gelu_tanh", "tanh", "clamped_swiglu"};
  const auto found = std::find(std::begin(kNames), std::end(kNames), name);
  if (found == std::end(kNames)) throw std::invalid_argument("unknown activation: " + name);
  return Activation(found - kNames);
}

int planes_for(int activation_bits) {
  require(activation_bits == 8 || activation_bits == 16 || activation_bits == 32, "activations have 8, 16 or 32 bits");
  return activation_bits % 32 / 8;
}

// The bits of a KV cache [heads, capacity, ...] whose rows stand for `width` floats.
int cache_bits(const array& cache, Index width) {
  const int bits = 8 * cache.itemsize();
  require((cache.dtype() == mx::float32 || cache.dtype() == mx::int16 || cache.dtype() == mx::int8) && cache.ndim() == 3 &&
              Index(cache.shape(2) * cache.itemsize()) == kv_row_bytes(width, bits), "the KV cache has rows of another kind");
  return bits;
}

// A matrix inside a byte buffer, which it keeps alive.
struct Weights {
  array buffer;
  Matrix matrix;
  int planes;
};

using Encoding = std::tuple<std::string, Index, Index, int, int, std::string, nb::bytes>;

// A format's code book is kept from the first time that it is given.
const uint8_t* kept_code_book(Format format, const nb::bytes& given) {
  alignas(64) static uint8_t books[std::size(kFormats)][kCodeBookBytes];
  static bool kept[std::size(kFormats)];
  require(given.size() <= kCodeBookBytes, "a code book is too large");
  if (given.size() && !std::exchange(kept[int(format)], true)) std::memcpy(books[int(format)], given.c_str(), given.size());
  return books[int(format)];
}

Matrix unplaced(const Encoding& encoding) {
  const auto& [name, rows, cols, bits, group, scale_format, code_book] = encoding;
  const Format format = format_named(name);
  return {.format = format, .rows = rows, .cols = cols, .scale_format = format_named(scale_format), .bits = bits, .group = group,
          .code_book = kept_code_book(format, code_book)};
}

Weights make_weights(const array& buffer, const Encoding& encoding, const std::vector<Index>& offsets, int activation_bits) {
  require(buffer.is_available() && buffer.flags().row_contiguous, "weights need an evaluated, contiguous buffer");
  return {buffer, placed(unplaced(encoding), buffer.data<uint8_t>(), buffer.nbytes(), std::span(offsets)), planes_for(activation_bits)};
}

Places make_places(const std::vector<Encoding>& encodings, const nb::ndarray<const int32_t, nb::shape<-1, -1, 4>, nb::c_contig>& table) {
  Places places;
  for (const Encoding& encoding : encodings) places.encodings.push_back(unplaced(encoding));
  places.each = table.shape(1);
  places.places.resize(table.shape(0) * table.shape(1));
  std::memcpy(places.places.data(), table.data(), table.nbytes());
  return places;
}

struct ExpertList {
  std::vector<array> buffers;
  std::vector<Expert> experts;
};

struct Bank {
  std::shared_ptr<const ExpertList> list;
};

// An expert is gate, up and down, and then their biases, which may be None or left out.
Bank make_bank(const std::vector<std::vector<std::optional<Weights>>>& experts) {
  require(!experts.empty(), "a bank needs an expert");
  auto list = std::make_shared<ExpertList>();
  for (const auto& given : experts) {
    const auto matrix = [&](size_t i) {
      const bool present = i < given.size() && given[i];
      require(present || i >= 3, "an expert needs three matrices");
      return present ? list->buffers.push_back(given[i]->buffer), given[i]->matrix : Matrix{};
    };
    list->experts.push_back({matrix(0), matrix(1), matrix(2), matrix(3), matrix(4), matrix(5)});
    const Matrix& first = list->experts[0].gate;
    require(fits(list->experts.back(), first.rows, first.cols), "the experts of a bank must have one shape");
  }
  return {list};
}

array linear(const array& x, const Weights& w) {
  require_floats({&x});
  require(x.shape(-1) == w.matrix.cols, "linear: the input does not match the matrix");
  auto shape = x.shape();
  shape.back() = w.matrix.rows;
  return call(shape, {x}, [=, rows = x.size() / w.matrix.cols, k = active](const Buffers& b) {
    k->linear(b.floats(0), rows, w.matrix, w.planes, b.out());
  });
}

std::vector<array> linears(const array& x, const std::vector<const Weights*>& weights) {
  require_floats({&x});
  require(!weights.empty(), "linears: there is no matrix");
  std::vector<Result> results;
  std::vector<Weights> kept;
  int planes = -1;
  for (const Weights* w : weights) {
    require(w && x.shape(-1) == w->matrix.cols, "linears: the input does not match a matrix");
    results.emplace_back(x.shape()).shape.back() = w->matrix.rows;
    kept.push_back(*w);
    if (!is_quantized(w->matrix.format)) continue;
    require(planes < 0 || planes == w->planes, "linears: the matrices round their inputs differently");
    planes = w->planes;
  }
  return call_for(results, {x}, [=, rows = x.size() / x.shape(-1), k = active](const Buffers& b) {
    std::vector<const Matrix*> matrices;
    std::vector<float*> outs;
    for (size_t i = 0; i < kept.size(); ++i) matrices.push_back(&kept[i].matrix), outs.push_back(b.out(i));
    k->linears(b.floats(0), rows, matrices.data(), matrices.size(), std::max(planes, 0), outs.data());
  });
}

array add_scaled(const array& a, const array& b, float factor) {
  require_floats({&a, &b});
  require(a.shape() == b.shape(), "add_scaled: the shapes differ");
  return call(a.shape(), {a, b}, [=, size = a.size(), k = active](const Buffers& b) { k->add_scaled(b.floats(0), b.floats(1), factor, size, b.out()); });
}

// Whether an array may be written in place, since nothing else could see that.
bool is_unshared(const array& a) { return a.is_available() && a.is_donatable() && a.flags().row_contiguous; }

// Writes float32 rows [count, heads, width] into an unshared KV cache itself, so that they end where the last of `spans` does.
void write_rows(const array& cache, const array& spans, const array& rows) {
  require_floats({&rows}, 3);
  const int bits = cache_bits(cache, rows.shape(2));
  require(rows.shape(1) == cache.shape(0) && rows.shape(0) <= cache.shape(1) && spans.dtype() == mx::int32 && spans.size() > 0 &&
              cache.is_available() && cache.flags().row_contiguous, "write_rows: the rows do not fit the cache");
  call_for({}, {rows, spans, cache}, [=, shape = rows.shape(), capacity = cache.shape(1), last = spans.size() - 1, k = active](const Buffers& b) {
    const Index first = std::clamp(b.ints(1)[last], shape[0], capacity) - shape[0];
    k->cache_rows(b.floats(0), shape[0], shape[1], shape[2], bits, capacity, b.bytes(2) + first * kv_row_bytes(shape[2], bits));
  });
}

// A KV cache enlarged to `capacity` rows. MLX's own padding copies value by value, on one thread.
array grown(const array& cache, int capacity) {
  require(cache.ndim() == 3 && capacity >= cache.shape(1), "grown: the cache must not shrink");
  const size_t row = cache.shape(2) * cache.itemsize(), held = cache.shape(1) * row, total = capacity * row;
  return call({cache.shape(0), capacity, cache.shape(2)}, {cache}, [=, heads = cache.shape(0)](const Buffers& b) {
    parallel_for(heads, [&](Index head) {
      uint8_t* to = b.out<uint8_t>() + head * total;
      std::fill(std::copy_n(b.bytes(0) + head * held, held, to), to + total, 0);
    });
  }, cache.dtype());
}

array narrow_rows(const array& x, int bits) {
  require_floats({&x});
  require(bits == 8 || bits == 16, "narrow_rows: a quantized KV cache has 8 or 16 bits");
  auto shape = x.shape();
  shape.back() = kv_row_bytes(x.shape(-1), bits) * 8 / bits;
  return call(shape, {x}, [=, width = x.shape(-1), size = x.size(), k = active](const Buffers& b) {
    k->cache_rows(b.floats(0), size / width, 1, width, bits, 0, b.out<uint8_t>());
  }, bits == 8 ? mx::int8 : mx::int16);
}

array matrix_rows(const Weights& w, const array& ids) {
  require(ids.dtype() == mx::int32 && ids.ndim() == 1, "matrix_rows: ids are a list of int32");
  return call({ids.shape(0), int(w.matrix.cols)}, {ids}, [=, count = ids.size(), k = active](const Buffers& b) {
    k->matrix_rows(w.matrix, clamped(b.ints(0), count, 0, w.matrix.rows - 1).data(), count, b.out());
  });
}

array combine_rows(const array& x, const Weights& w) {
  require_floats({&x}, 2);
  require(x.shape(1) == w.matrix.rows, "combine_rows: the input does not match the matrix");
  return call({x.shape(0), int(w.matrix.cols)}, {x}, [=, rows = x.shape(0), k = active](const Buffers& b) {
    k->combine_rows(b.floats(0), rows, w.matrix, b.out());
  });
}

array expert_mlp(const array& x, const Bank& bank, const array& rows, const array& chosen, const std::string& gate, int activation_bits) {
  require_floats({&x}, 2);
  require(x.shape(0) > 0 && x.shape(1) == bank.list->experts[0].gate.cols, "expert_mlp: the input does not match the experts");
  require(rows.dtype() == mx::int32 && chosen.dtype() == mx::int32 && rows.size() == chosen.size(),
          "expert_mlp: rows and experts are int32, one of each for a pair");
  return call({int(rows.size()), x.shape(1)}, {x, rows, chosen},
              [list = bank.list, inputs = x.shape(0), pairs = rows.size(), kind = activation_named(gate),
               planes = planes_for(activation_bits), k = active](const Buffers& b) {
                k->expert_mlp(b.floats(0), list->experts, clamped(b.ints(1), pairs, 0, inputs - 1).data(),
                              clamped(b.ints(2), pairs, 0, list->experts.size() - 1).data(), pairs, kind, planes, b.out());
              });
}

array mix(std::vector<array> parts, const array& order, const array& weights) {
  require_floats({&weights}, 2);
  require(!parts.empty() && order.dtype() == mx::int32 && order.size() == weights.size(), "mix: one int32 position for each weight");
  std::vector<Index> sizes;
  for (const array& part : parts) {
    require_floats({&part}, 2);
    require(part.shape(0) > 0 && part.shape(1) == parts[0].shape(1), "mix: the parts must have rows, of one width");
    sizes.push_back(part.shape(0));
  }
  const int rows = weights.shape(0), count = weights.shape(1), width = parts[0].shape(1);
  parts.insert(parts.begin(), {order, weights});
  return call({rows, width}, std::move(parts), [=, k = active](const Buffers& b) {
    std::vector<const float*> all, terms;
    for (size_t part = 0; part < sizes.size(); ++part)
      for (Index row = 0; row < sizes[part]; ++row) all.push_back(b.floats(2 + part) + row * width);
    for (int32_t position : clamped(b.ints(0), Index(rows) * count, 0, all.size() - 1)) terms.push_back(all[position]);
    k->mix(terms.data(), b.floats(1), rows, count, width, b.out());
  });
}

// `expert_mlp` for every choice of every row, and then `mix`.
array mixture(const array& x, const array& chosen, const array& weights, const Bank& bank, const std::string& gate, int activation_bits) {
  require_floats({&x, &weights}, 2);
  require(chosen.dtype() == mx::int32 && chosen.shape() == weights.shape() && chosen.shape(0) == x.shape(0) &&
              x.shape(1) == bank.list->experts[0].gate.cols, "mixture: each row needs int32 experts that match it, and their weights");
  const int pairs = chosen.size(), top = chosen.shape(1), width = x.shape(1);
  return call_for({{x.shape()}, {{pairs, width}}}, {x, chosen, weights},
                  [=, list = bank.list, kind = activation_named(gate), planes = planes_for(activation_bits), k = active](const Buffers& b) {
    std::vector<int32_t> rows(pairs);
    std::vector<const float*> terms(pairs);
    for (Index pair = 0; pair < pairs; ++pair) rows[pair] = pair / top, terms[pair] = b.out(1) + pair * width;
    k->expert_mlp(b.floats(0), list->experts, rows.data(), clamped(b.ints(1), pairs, 0, list->experts.size() - 1).data(), pairs, kind, planes, b.out(1));
    k->mix(terms.data(), b.floats(2), pairs / top, top, width, b.out());
  })[0];
}

array streamed_mixture(const array& x, const array& chosen, const array& weights, Loader& loader, const Places& places,
                       const std::string& gate, int activation_bits) {
  require_floats({&x, &weights}, 2);
  require(chosen.dtype() == mx::int32 && chosen.shape() == weights.shape() && chosen.shape(0) == x.shape(0),
          "streamed_mixture: each row needs int32 experts and their weights");
  const auto kind = activation_named(gate);
  nb::gil_scoped_release unlocked;
  abort_capture();
  const auto ready = [](const array& a) { return make_ready(a), row_major(a); };
  const array inputs = ready(x), numbers = ready(chosen), shares = ready(weights);
  array results = fresh({{int(chosen.size()), x.shape(1)}}), out = fresh({x.shape()});
  mix_streamed(*active, loader, places, inputs.data<float>(), numbers.data<int32_t>(), shares.data<float>(), x.shape(0),
               chosen.shape(1), x.shape(1), kind, planes_for(activation_bits), results.data<float>(), out.data<float>());
  return out;
}

std::vector<array> route(const array& logits, int top, bool normalize) {
  require_floats({&logits}, 2);
  const int rows = logits.shape(0), experts = logits.shape(1);
  require(top > 0 && top <= experts, "route: top must be between 1 and the number of experts");
  return call_for({{{rows, top}, mx::int32}, {{rows, top}}}, {logits}, [=, k = active](const Buffers& b) {
    k->route(b.floats(0), rows, experts, top, normalize, b.out<int32_t>(0), b.out(1));
  });
}

array norm(const array& x, const std::optional<array>& gain, Index width, float divisor, float eps) {
  require_floats({&x, gain ? &*gain : &x});
  const Index gain_size = gain ? gain->size() : 0;
  require(width > 0 && x.size() % width == 0 && gain_size % width == 0, "norm: the group width does not divide the rows");
  return call(x.shape(), gain ? std::vector{x, *gain} : std::vector{x}, [=, size = x.size(), k = active](const Buffers& b) {
    k->norm(b.floats(0), size / width, width, gain_size ? b.floats(1) : nullptr, gain_size, divisor, eps, b.out());
  });
}

array activate(const array& x, const std::string& name, const std::optional<array>& factor) {
  require_floats({&x, factor ? &*factor : &x});
  require(!factor || factor->shape() == x.shape(), "activate: the factor must have the input's shape");
  const auto kind = activation_named(name);
  return call(x.shape(), factor ? std::vector{x, *factor} : std::vector{x}, [=, size = x.size(), k = active](const Buffers& b) {
    k->activate(b.floats(0), b.inputs > 1 ? b.floats(1) : nullptr, size, kind, b.out());
  });
}

array row_dot(const array& a, const array& b) {
  require_floats({&a, &b});
  require(a.shape() == b.shape(), "row_dot: the shapes differ");
  auto shape = a.shape();
  shape.back() = 1;
  return call(shape, {a, b}, [width = a.shape(-1), size = a.size(), k = active](const Buffers& b) {
    k->row_dot(b.floats(0), b.floats(1), size / width, width, b.out());
  });
}

array rope(const array& x, const array& cos, const array& sin) {
  require_floats({&x}, 3), require_floats({&cos, &sin}, 2);
  require(cos.shape() == sin.shape() && cos.shape(0) == x.shape(0) && 2 * cos.shape(1) <= x.shape(2), "rope: the angles do not match the input");
  return call(x.shape(), {x, cos, sin}, [shape = x.shape(), pairs = cos.shape(1), k = active](const Buffers& b) {
    k->rope(b.floats(0), b.floats(1), b.floats(2), shape[0], shape[1], shape[2], pairs, b.out());
  });
}

array attention(const array& q, const array& keys, const array& values, const array& visible, bool listed, float scale,
                const std::optional<array>& sinks) {
  require_floats({&q}, 3);
  const int bits = cache_bits(keys, q.shape(2));
  require(keys.shape() == values.shape() && keys.dtype() == values.dtype() && keys.size() > 0 && q.shape(1) % keys.shape(0) == 0,
          "attention: queries, keys and values do not match");
  require(visible.dtype() == mx::int32 && visible.ndim() == 2 && visible.shape(0) == q.shape(0) &&
              (listed ? visible.shape(1) > 0 : visible.shape(1) == 2), "attention: each query needs an int32 span or list");
  const AttentionShape shape{q.shape(0), q.shape(1), keys.shape(0), keys.shape(1), q.shape(2), listed ? visible.shape(1) : 0, bits};
  require(!sinks || (sinks->dtype() == mx::float32 && sinks->shape() == mx::Shape{q.shape(1)}), "attention: each head needs a float32 sink");
  std::vector inputs{q, keys, values, visible};
  if (sinks) inputs.push_back(*sinks);
  return call(q.shape(), std::move(inputs), [=, size = visible.size(), k = active](const Buffers& b) {
    const auto inside = clamped(b.ints(3), size, listed ? -1 : 0, shape.capacity - listed);
    k->attention(b.floats(0), b.bytes(1), b.bytes(2), inside.data(), shape, scale, b.inputs > 4 ? b.floats(4) : nullptr, b.out());
  });
}

array select_keys(const array& q, const array& blocks, int first, int block_size, int top) {
  require_floats({&q}, 3), require_floats({&blocks}, 2);
  require(first >= 0 && block_size > 0 && top > 0 && blocks.shape(1) == q.shape(2) && (first + q.shape(0)) / block_size <= blocks.shape(0),
          "select_keys: the blocks do not cover the queries");
  return call({q.shape(0), (top + 1) * block_size - 1}, {q, blocks}, [=, shape = q.shape(), k = active](const Buffers& b) {
    k->select_keys(b.floats(0), b.floats(1), shape[0], shape[1], shape[2], first, block_size, top, b.out<int32_t>());
  }, mx::int32);
}

array causal_conv(const array& x, const array& taps, int dilation) {
  require_floats({&x, &taps}, 2);
  const int count = taps.shape(0), width = x.shape(1), rows = x.shape(0) - (count - 1) * dilation;
  require(dilation > 0 && count > 0 && rows >= 0 && taps.shape(1) == width, "causal_conv: the taps do not match the input");
  return call({rows, width}, {x, taps}, [=, k = active](const Buffers& b) {
    k->causal_conv(b.floats(0), b.floats(1), rows, width, count, dilation, b.out());
  });
}

std::vector<array> gated_delta(const array& q, const array& key, const array& v, const array& decay, const array& beta, const array& state) {
  require_floats({&q, &key, &v, &state}, 3), require_floats({&decay, &beta}, 2);
  const int rows = q.shape(0), heads = v.shape(1);
  require(q.size() > 0 && q.shape() == key.shape() && v.shape(0) == rows && heads % q.shape(1) == 0 && decay.shape() == beta.shape() &&
              decay.shape() == mx::Shape{rows, heads} && state.shape() == mx::Shape{heads, q.shape(2), v.shape(2)},
          "gated_delta: the shapes do not match");
  const DeltaShape shape{rows, q.shape(1), heads, q.shape(2), v.shape(2)};
  return call_for({{v.shape()}, {state.shape()}}, {q, key, v, decay, beta, state}, [=, k = active](const Buffers& b) {
    k->gated_delta(b.floats(0), b.floats(1), b.floats(2), b.floats(3), b.floats(4), b.floats(5), shape, b.out(0), b.out(1));
  });
}

// `mx.eval` on the calling thread, as far as operands.h can do that, for arrays in any nest of lists, tuples and dicts.
void finish(nb::handle nest) {
  if (nb::isinstance<array>(nest)) {
    const array found = nb::cast<array>(nest);
    if (found.is_available()) return;
    nb::gil_scoped_release unlocked;
    make_ready(found);
  } else if (nb::isinstance<nb::dict>(nest)) {
    finish(nb::borrow<nb::dict>(nest).values());
  } else if (nb::isinstance<nb::list>(nest) || nb::isinstance<nb::tuple>(nest)) {
    for (nb::handle item : nest) finish(item);
  }
}

// Zeroed bytes in huge pages. MLX's own buffers start with their size, and so does this one.
array huge_zeros(int size) {
  require(size > 0, "huge_zeros: the size must be positive");
  const size_t page = getpagesize(), bytes = (sizeof(size_t) + size + page - 1) / page * page;
  std::byte* start = take_pages(bytes);
  for (size_t at = 0; at < bytes; at += page) start[at] = {};  // so that the memory counts from now on
  *reinterpret_cast<size_t*>(start) = size;
  return array(mx::allocator::Data(mx::allocator::Buffer(start), [=](auto) { munmap(start, bytes); }), {size}, mx::uint8);
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Kernels* set : supported_kernels()) names.push_back(set->name);
  return names;
}

void use_instruction_set(const std::string& name) {
  for (const Kernels* set : supported_kernels())
    if (set->name == name) return void(active = set);
  throw std::invalid_argument("this processor does not run " + name);
}

}  // namespace
}  // namespace firewing

NB_MODULE(cpu, m) {
  using namespace firewing;
  nb::class_<Weights>(m, "Weights");
  nb::class_<Bank>(m, "Bank");
  nb::class_<Places>(m, "Places");
  nb::class_<Fused>(m, "Fused")
      .def("replay", [](const Fused& self, const std::vector<array>& inputs) { return self.replay(inputs, active); })
      .def_prop_ro("whole", &Fused::whole);
  m.def("record", [](const nb::callable& work, const std::vector<array>& inputs, const std::vector<array>& caches) {
    std::vector<array> outputs;
    Fused fused(work, inputs, caches, active, outputs);
    return std::tuple(std::move(fused), std::move(outputs));
  });
  m.def("is_recording", [] { return Graph::capturing != nullptr; });
  m.def("places", make_places);
  m.def("streamed_mixture", streamed_mixture);
  m.def("huge_zeros", huge_zeros);
  m.def("weights", make_weights);
  m.def("bank", make_bank);
  m.def("linear", linear);
  m.def("linears", linears);
  m.def("add_scaled", add_scaled);
  m.def("finish", finish);
  m.def("mixture", mixture);
  m.def("is_unshared", is_unshared);
  m.def("write_rows", write_rows);
  m.def("grown", grown);
  m.def("narrow_rows", narrow_rows);
  m.def("matrix_rows", matrix_rows);
  m.def("expert_mlp", expert_mlp);
  m.def("combine_rows", combine_rows);
  m.def("mix", mix);
  m.def("route", route);
  m.def("norm", firewing::norm, "x"_a, "gain"_a.none(), "width"_a, "divisor"_a, "eps"_a);
  m.def("activate", activate, "x"_a, "name"_a, "factor"_a.none());
  m.def("row_dot", row_dot);
  m.def("rope", rope);
  m.def("attention", attention, "q"_a, "keys"_a, "values"_a, "visible"_a, "listed"_a, "scale"_a, "sinks"_a.none() = nb::none());
  m.def("select_keys", select_keys);
  m.def("causal_conv", causal_conv);
  m.def("gated_delta", gated_delta);
  m.def("kernel_seconds", [] { return time_in_kernels.count(); });
  m.def("formats", formats);
  m.def("instruction_sets", instruction_sets);
  m.def("use_instruction_set", use_instruction_set);
  m.def("set_threads", set_thread_count, nb::call_guard<nb::gil_scoped_release>());
}
