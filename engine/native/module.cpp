// The Python face of the runtime: opserve_engine._native.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "plan.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace opserve;

namespace {

template <class T>
using Vector = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

// Holds the memory of row-major arrays for the length of a run.
class Buffers {
 public:
  explicit Buffers(const nb::list& arrays) { views_.reserve(arrays.size()); }
  ~Buffers() {
    for (Py_buffer& view : views_) PyBuffer_Release(&view);
  }

  std::span<char> hold(nb::handle array) {
    Py_buffer view;
    if (PyObject_GetBuffer(array.ptr(), &view, PyBUF_SIMPLE)) throw nb::python_error();
    views_.push_back(view);
    return {static_cast<char*>(view.buf), std::size_t(view.len)};
  }

 private:
  std::vector<Py_buffer> views_;
};

std::optional<std::vector<Block>> run(const Plan& plan, Runtime& runtime, const nb::list& arrays, const Cancel* cancel,
                                      const std::optional<Vector<double>>& seconds) {
  Buffers buffers(arrays);
  std::vector<std::span<char>> given;
  for (nb::handle array : arrays) given.push_back(buffers.hold(array));
  nb::gil_scoped_release unlocked;
  return plan.run(runtime, given, cancel, seconds ? std::span(seconds->data(), seconds->size()) : std::span<double>());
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
  module.attr("WEIGHT_FORMATS") = names({WEIGHT_FORMATS(AS_TEXT)});
  module.attr("REDUCTIONS") = names({REDUCTIONS(AS_TEXT)});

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
      .def("is_set", &Cancel::is_set);

  nb::class_<Runtime>(module, "Runtime")
      .def(nb::init<const std::string&, int>(), "isa"_a, "threads"_a)
      .def_prop_ro("panel_bytes", [](const Runtime& runtime) { return runtime.kernels.panel_bytes; })
      .def_ro("has_bfloat16", &Runtime::has_bfloat16)
      .def_rw("has_vnni", &Runtime::has_vnni)
      .def("fma_ceiling", &Runtime::fma_ceiling, nb::call_guard<nb::gil_scoped_release>());

  nb::class_<Plan>(module, "Plan")
      .def("__init__",
           [](Plan* plan, Vector<const i64> table, Vector<const i64> slot_bytes, i64 given, i64 results) {
             new (plan) Plan({table.data(), table.size()}, {slot_bytes.data(), slot_bytes.size()}, given, results);
           })
      .def("run", run, "runtime"_a, "given"_a, "cancel"_a.none(), "seconds"_a.none());

  module.def("instruction_sets", instruction_sets);
  module.def("pooled_bytes", pooled_bytes);
  module.def("poison_memory", poison_memory);
}
