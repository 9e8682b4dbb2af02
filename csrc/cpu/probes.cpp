// comfy_int8._probes: the controls that are not tensor operators. The operators work without it.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <atomic>

#include "cpu/dispatch.h"
#include "cpu/forms/form.h"
#include "csrc/cpu/context.h"

namespace int8 {
namespace {

namespace py = pybind11;

const cpu::Backend& find(const std::string& name) {
  for (const cpu::Backend* backend : cpu::supported_backends()) {
    if (name == backend->name) return *backend;
  }
  throw py::value_error("this CPU has no back end named " + name);
}

// Each buffer is an address and a size, and the caller keeps it alive.
void read_memory(const std::vector<std::pair<uintptr_t, int64_t>>& buffers, int64_t streams) {
  if (streams < 1 || streams > 8) throw py::value_error("streams must be from 1 to 8");
  constexpr int64_t kTaskBytes = 1 << 20;
  std::vector<std::pair<const char*, int64_t>> tasks;
  for (const auto& [address, bytes] : buffers) {
    const auto* data = reinterpret_cast<const char*>(address);  // NOLINT(performance-no-int-to-ptr)
    for (int64_t at = 0; at < bytes; at += kTaskBytes) {
      tasks.emplace_back(data + at, lesser(kTaskBytes, bytes - at));
    }
  }
  const cpu::Backend& backend = *cpu::supported_backends().front();
  const cpu::ThreadPool pool = torch_pool();
  cpu::for_each_task(pool, pool.threads, static_cast<int64_t>(tasks.size()),
                     [&](int64_t task, int64_t) {
                       backend.read_memory(tasks[task].first, tasks[task].second, streams);
                     });
}

int64_t multiply_in_registers(const std::string& name, bool floats) {
  const cpu::Backend& backend = find(name);
  const cpu::ThreadPool pool = torch_pool();
  std::atomic<int64_t> operations = 0;
  cpu::for_each_task(pool, pool.threads, 16 * pool.threads, [&](int64_t, int64_t) {
    constexpr int64_t kRounds = 20'000;
    float checksum = 1;
    operations += floats ? backend.multiply_floats(kRounds, checksum)
                         : backend.multiply_in_registers(kRounds);
  });
  return operations;
}

py::dict plan(const std::string& name, int64_t m, int64_t n, int64_t k, int64_t threads) {
  if (m < 1 || n < 1 || k < 1) throw py::value_error("M, N and K must be at least 1");
  const cpu::Plan plan = cpu::plan_linear(find(name), {m, n, k}, threads);
  using py::literals::operator""_a;
  return py::dict("form"_a = plan.form->name, "workers"_a = plan.workers,
                  "slab_tokens"_a = plan.slab_tokens, "batch_tokens"_a = plan.batch_tokens,
                  "task_rows"_a = plan.task_rows);
}

}  // namespace
}  // namespace int8

PYBIND11_MODULE(_probes, module) {
  using pybind11::arg;
  module.def("read_memory", int8::read_memory, arg("buffers"), arg("streams"),
             "Reads each (address, size) once, with 1 to 8 streams on each of PyTorch's threads.");
  module.def("multiply_in_registers", int8::multiply_in_registers, arg("backend"), arg("floats"),
             "Runs exact INT8 or float32 products on each thread; returns the operation count.");
  module.def("plan", int8::plan, arg("backend"), arg("m"), arg("n"), arg("k"), arg("threads"),
             "How a back end cuts up an INT8 product of this shape.");
}
