// The Python module firewing_kernels.reader. It needs nothing of MLX, and is built on a Mac too.
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "python.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace firewing {
namespace {

template <class T, class... Shape>
using Array = nb::ndarray<T, nb::c_contig, nb::device::cpu, Shape...>;
using Runs = Array<const int64_t, nb::shape<-1, sizeof(Run) / sizeof(int64_t)>>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

template <class T, class... Rest>
std::span<T> span_of(const nb::ndarray<T, Rest...>& array) { return {array.data(), array.size()}; }

std::span<const Run> runs_of(const Runs& table) { return {reinterpret_cast<const Run*>(table.data()), table.shape(0)}; }

uint8_t* at_least(const Array<uint8_t>& memory, int64_t bytes) {
  if (int64_t(memory.size()) < bytes) throw std::invalid_argument("the memory is too small for its runs");
  return memory.data();
}

// The two functions come as addresses. Without the second, it is the system's.
void make_reader(Reader* self, int threads, int prefetch_depth, int64_t page, int64_t chunk, uintptr_t checksum, uintptr_t read) {
  if (threads < 1 || prefetch_depth < 1 || page < 1 || chunk < page || chunk % page) throw std::invalid_argument("impossible settings");
  new (self) Reader({threads, prefetch_depth, page, chunk, Checksum(checksum), read ? Pread(read) : ::pread});
}

void read(Reader& self, const Runs& runs, const Array<uint8_t>& memory) {
  if (self.forked()) throw std::runtime_error("a model that streams cannot be used after fork(); load it in the child");
  self.read(runs_of(runs), at_least(memory, self.reach(runs_of(runs))), heed_signals);
}

auto take_events(Reader& self, bool more) {
  constexpr const char* kNames[] = {"demand", "guess", "checksum", "waiting"};  // as stored timelines spell them
  std::vector<std::tuple<const char*, double, double>> events;
  for (const Event& event : self.take_events(more)) events.emplace_back(kNames[event.kind], event.start, event.end);
  return events;
}

void make_loader(Loader* self, std::shared_ptr<Reader> reader, int experts, const Runs& table, std::vector<int64_t> starts, std::vector<int64_t> sizes) {
  const auto runs = runs_of(table);
  new (self) Loader(std::move(reader), sizes.size(), experts, {runs.begin(), runs.end()}, std::move(starts), sizes);
}

auto next_wave(Loader& self, size_t least) {
  std::vector<std::pair<int, int>> wave;
  for (const Landed& landed : self.next_wave(heed_signals, std::max<size_t>(least, 1))) wave.emplace_back(landed.expert, landed.slot);
  return wave;
}

void translate(const std::exception_ptr& thrown, void* type) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Failure& it) {
    PyErr_SetObject(static_cast<PyObject*>(type), nb::make_tuple(it.cause, it.descriptor, it.offset, it.key, it.run).ptr());
  }
}

}  // namespace
}  // namespace firewing

NB_MODULE(reader, m) {
  using namespace firewing;
  m.attr("Failure") = nb::steal(PyErr_NewException("firewing_kernels.reader.Failure", nullptr, nullptr));
  nb::register_exception_translator(translate, m.attr("Failure").ptr());
  nb::class_<Reader>(m, "Reader")
      .def("__init__", make_reader)
      .def("read", firewing::read, "runs"_a, "memory"_a.noconvert(), Unlocked())
      .def("close", &Reader::close, Unlocked())
      .def("take_events", take_events)
      .def_prop_ro("bytes_read", [](Reader& self) { return self.bytes_read.load(); })
      .def_prop_ro("seconds_waited", [](Reader& self) { return self.seconds_waited.load(); });
  nb::class_<Loader>(m, "Loader")
      .def("__init__", make_loader)
      .def("add", [](Loader& self, int number, const Array<uint8_t>& memory, int64_t size) {
        self.add(number, at_least(memory, size + Loader::kSlack), size);
      }, "number"_a, "memory"_a.noconvert(), "size"_a)
      .def("take_free", &Loader::take_free)
      .def("slot_of", &Loader::slot_of)
      .def("release", &Loader::release)
      .def("begin", [](Loader& self, int layer, const Array<const int32_t>& chosen, const Array<const double>& scores, int share) {
        return self.begin(layer, span_of(chosen), span_of(scores), share);
      })
      .def("prefetch", [](Loader& self, int layer, const Array<const int32_t>& predicted) { self.prefetch(layer, span_of(predicted)); })
      .def("next_wave", next_wave, "least"_a = 1, Unlocked())
      .def("recycle", &Loader::recycle)
      .def("settle", &Loader::settle, Unlocked())
      .def_prop_ro("remaining", &Loader::remaining)
      .def_prop_ro("free", &Loader::free)
      .def_prop_ro("held", [](Loader& self) {
        return nb::ndarray<nb::numpy, const bool>(self.held.data(), {size_t(self.layers), size_t(self.experts)});
      }, nb::rv_policy::reference_internal);
}
