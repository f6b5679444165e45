// The Python face of the runtime: opserve_engine._native.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "plan.h"
#include "sampling.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace opserve;

namespace {

template <class T>
using Vector = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

template <class T>
std::span<T> as_span(const Vector<T>& vector) {
  return {vector.data(), vector.size()};
}

// Holds the memory of row-major arrays, of which the first few must be writable.
class Buffers {
 public:
  explicit Buffers(const nb::list& arrays, std::size_t writable = 0) : Buffers() {
    views_.reserve(arrays.size());
    for (nb::handle array : arrays) {
      Py_buffer view;
      const int flags = views_.size() < writable ? PyBUF_WRITABLE : PyBUF_SIMPLE;
      if (PyObject_GetBuffer(array.ptr(), &view, flags)) throw nb::python_error();
      views_.push_back(view);
    }
  }
  Buffers(const Buffers&) = delete;
  ~Buffers() {
    for (Py_buffer& view : views_) PyBuffer_Release(&view);
  }

  void append_to(std::vector<std::span<char>>& spans) const {
    for (const Py_buffer& view : views_) spans.emplace_back(static_cast<char*>(view.buf), view.len);
  }

 private:
  Buffers() = default;  // once this has run, so will the destructor if the rest throws

  std::vector<Py_buffer> views_;
};

std::optional<std::vector<Block>> run(const Plan& plan, Runtime& runtime, const nb::list& feeds,
                                      const Buffers& constants, const Cancel* cancel,
                                      const std::optional<Vector<double>>& seconds) {
  if (feeds.size() < plan.states()) throw std::invalid_argument("the plan's state must be fed");
  const Buffers fed(feeds, plan.states());
  std::vector<std::span<char>> given;
  fed.append_to(given), constants.append_to(given);
  nb::gil_scoped_release unlocked;
  return plan.run(runtime, given, cancel, seconds ? as_span(*seconds) : std::span<double>());
}

int block_buffer(PyObject* self, Py_buffer* view, int flags) {
  const Block& block = *nb::inst_ptr<Block>(self);
  return PyBuffer_FillInfo(view, self, block.data(), block.size(), 0, flags);
}

PyType_Slot block_slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(block_buffer)}, {0, nullptr}};

nb::object names(std::vector<std::string> list) { return nb::tuple(nb::cast(list)); }

}  // namespace

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // results may well be alive when the interpreter exits

#define AS_TEXT(name) #name,
  module.attr("KERNELS") = names({VECTOR_KERNELS(AS_TEXT) INDEXING_KERNELS(AS_TEXT)});
  module.attr("MAP_FUNCTIONS") = names({MAP_FUNCTIONS(AS_TEXT)});
#define AS_ITEM(name, precision, ...) formats[#name] = precision;
  nb::dict formats;
  WEIGHT_FORMATS(AS_ITEM)
  module.attr("WEIGHT_FORMATS") = formats;
  module.attr("REDUCTIONS") = names({REDUCTIONS(AS_TEXT)});

  nb::class_<BlockFormat>(module, "BlockFormat")
      .def_ro("values", &BlockFormat::values)
      .def_ro("bytes", &BlockFormat::bytes)
      .def_ro("zero", &BlockFormat::zero);
  nb::dict block_formats;
#define AS_ENTRY(name, precision, ...) block_formats[#name] = BlockFormat{__VA_ARGS__};
  BLOCK_FORMATS(AS_ENTRY)
  module.attr("BLOCK_FORMATS") = block_formats;
  module.attr("LEVELS") = std::vector<int>(std::begin(kLevels), std::end(kLevels));

  PyObject* refused = PyErr_NewException("opserve_engine._native.Refused", nullptr, nullptr);
  module.attr("Refused") = nb::handle(refused);
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* type) {
        try {
          std::rethrow_exception(thrown);
        } catch (const Refusal& refusal) {
          PyErr_SetObject(static_cast<PyObject*>(type), nb::make_tuple(refusal.step, refusal.reason).ptr());
        }
      },
      refused);

  nb::class_<Block>(module, "Block", nb::type_slots(block_slots));

  nb::class_<Cancel>(module, "Cancel",
                     "Stops a run between tiles: when set from any thread, or after `timeout` seconds.")
      .def(nb::init<std::optional<double>>(), "timeout"_a = nb::none())
      .def("set", &Cancel::set)
      .def("is_set", &Cancel::is_set)
      .def("pause", &Cancel::pause, "Holds a run on the CPU before its next step, until `resume` or `set`.")
      .def("resume", &Cancel::resume);

  nb::class_<Runtime>(module, "Runtime")
      .def(nb::init<const std::string&, int>(), "isa"_a, "threads"_a)
      .def_prop_ro("panel_bytes", [](const Runtime& runtime) { return runtime.kernels.panel_bytes; })
      .def("sizes_of",
           [](const Runtime& runtime, int format, i64 depth) {
             const FormatSizes sizes = runtime.kernels.sizes_of(WeightFormat(format), depth);
             return nb::make_tuple(sizes.width, sizes.row_words, sizes.panel_words);
           })
      .def_ro("has_bfloat16", &Runtime::has_bfloat16)
      .def_rw("has_vnni", &Runtime::has_vnni)
      .def("fma_ceiling", &Runtime::fma_ceiling, nb::call_guard<nb::gil_scoped_release>());

  nb::class_<Buffers>(module, "Constants").def(nb::init<const nb::list&>());

  nb::class_<Plan>(module, "Plan")
      .def("__init__",
           [](Plan* plan, Vector<const i64> table, Vector<const i64> slot_bytes, i64 states, i64 given, i64 results) {
             new (plan) Plan(as_span(table), as_span(slot_bytes), states, given, results);
           })
      .def("run", run, "runtime"_a, "feeds"_a, "constants"_a, "cancel"_a.none(), "seconds"_a.none());

  module.def(
      "sample",
      [](Vector<const float> logits, std::optional<Vector<const std::int32_t>> allowed, double temperature, i64 top_k,
         double top_p, double min_p, std::uint64_t seed, std::uint64_t position) {
        const auto mask = allowed ? std::optional(as_span(*allowed)) : std::nullopt;
        return sample(as_span(logits), mask, {temperature, top_k, top_p, min_p}, {seed, position});
      },
      "logits"_a, "allowed"_a.none(), "temperature"_a, "top_k"_a, "top_p"_a, "min_p"_a, "seed"_a, "position"_a);
  module.def("log_sum_and_likeliest",
             [](Vector<const float> logits, i64 count) { return log_sum_and_likeliest(as_span(logits), count); });

  module.def("instruction_sets", instruction_sets);
  module.def("pooled_bytes", pooled_bytes);
  module.def("poison_memory", poison_memory);
}
