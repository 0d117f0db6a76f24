// The `hashbag._engine` module. Arrays cross as DLPack capsules, so it links to no version of torch.
#include "engine.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <system_error>

namespace hashbag::python {
namespace {

nb::handle get_num_threads;

}  // namespace

int Working::torch_threads() { return nb::cast<int>(get_num_threads()); }

}  // namespace hashbag::python

NB_MODULE(_engine, m) {
  using namespace hashbag;
  using namespace hashbag::python;

  // Optimizers live in reference cycles, which the interpreter need not collect before it exits.
  nb::set_leak_warnings(false);
  get_num_threads = nb::object(nb::module_::import_("torch").attr("get_num_threads")).release();

  const nb::exception<TableFullError> full(m, "TableFullError", PyExc_RuntimeError);
  nb::register_exception_translator([](const std::exception_ptr& error, void* /*payload*/) {
    try {
      std::rethrow_exception(error);
    } catch (const std::bad_alloc&) {
      release_scratch();
      PyErr_SetString(PyExc_MemoryError, "hashbag could not get more memory from the system");
    } catch (const std::system_error& failure) {
      const nb::object message = nb::steal(PyUnicode_DecodeFSDefault(failure.what()));
      const int code = failure.code().value();
      PyErr_SetObject(code == ENOMEM ? PyExc_MemoryError : PyExc_OSError,
                      code == ENOMEM ? message.ptr() : nb::make_tuple(code, message).ptr());
    }
  });

  m.attr("MAX_BATCH") = kMaxBatch;
  m.def("simd", simd, "The name of the kernel variant in use.");
  m.def("simd_variants", simd_variants, "The kernel variants that this CPU runs, widest first.");
  m.def("use_simd", use_simd);
  m.def("recycled_bytes", [](size_t count) {
    Scratch<uint8_t> memory(count);
    uint8_t* data = memory.data();
    return capsule_of(data, {count}, owner_of(std::move(memory)));
  });
  m.def("run_serially", run_serially, "Keeps OpenMP from starting a team for this thread, in torch too.");

  nb::class_<SharedStore> store(m, "Store");
  bind_tables(m, store);
  bind_lookups(m, store);
  bind_optimizers(m, store);
  bind_transfer(store);
  bind_exchange(m, store);
  bind_serving(m);
#ifdef HASHBAG_BACK_END
  m.attr("BACK_END") = HASHBAG_BACK_END;
  bind_cuda(m, store);
#else
  m.attr("BACK_END") = nb::none();
#endif
}
