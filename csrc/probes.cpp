// comfy_int8._probes: the controls that are not tensor operators. The operators work without it.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <atomic>
#include <chrono>
#include <thread>

#include "cpu/dispatch.h"
#include "cpu/plan.h"

namespace int8 {
namespace {

namespace py = pybind11;

const cpu::Backend& find(const std::string& name) {
  for (const cpu::Backend* backend : cpu::supported_backends()) {
    if (name == backend->name) return *backend;
  }
  throw py::value_error("this CPU has no back end named " + name);
}

// The seconds that `threads` threads take to run body(thread), once all have started.
template <class F>
double seconds(int64_t threads, const F& body) {
  if (threads < 1) throw py::value_error("threads must be at least 1");
  const py::gil_scoped_release release;
  std::atomic<int64_t> ready = 0;
  const auto run = [&](int64_t thread) {
    for (++ready; ready < threads;) std::this_thread::yield();
    const auto start = std::chrono::steady_clock::now();
    body(thread);
    return start;
  };
  std::vector<std::thread> others;
  for (int64_t thread = 1; thread < threads; ++thread) others.emplace_back(run, thread);
  const auto start = run(0);
  for (std::thread& other : others) other.join();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

double read_bandwidth(const py::buffer& memory, int64_t threads, int64_t streams) {
  const py::buffer_info info = memory.request();
  if (info.ndim != 1 || info.strides[0] != 1 || streams < 1 || streams > 8) {
    throw py::value_error("memory must be dense bytes, and streams from 1 to 8");
  }
  const cpu::Backend& backend = *cpu::supported_backends().front();
  const double time = seconds(threads, [&](int64_t thread) {
    const int64_t share = info.size / threads;
    backend.read_memory(static_cast<const char*>(info.ptr) + thread * share, share, streams);
  });
  return static_cast<double>(info.size) / time;
}

double peak_operations(const std::string& name, int64_t threads) {
  const cpu::Backend& backend = find(name);
  std::atomic<int64_t> operations = 0;
  const double time =
      seconds(threads, [&](int64_t) { operations += backend.multiply_in_registers(4'000'000); });
  return static_cast<double>(operations) / time;
}

py::dict plan(const std::string& name, int64_t m, int64_t n, int64_t k, int64_t threads) {
  if (m < 1 || n < 1 || k < 1) throw py::value_error("M, N and K must be at least 1");
  const cpu::Plan plan = cpu::plan_linear(find(name), {m, n, k}, threads);
  using py::literals::operator""_a;
  return py::dict("form"_a = plan.form == cpu::Form::kDot ? "dot" : "panel",
                  "workers"_a = plan.workers, "slab_tokens"_a = plan.slab_tokens,
                  "batch_tokens"_a = plan.batch_tokens, "task_rows"_a = plan.task_rows,
                  "task_batches"_a = plan.task_batches);
}

}  // namespace
}  // namespace int8

PYBIND11_MODULE(_probes, module) {
  using pybind11::arg;
  module.def("read_bandwidth", int8::read_bandwidth, arg("memory"), arg("threads"), arg("streams"),
             "Bytes a second, reading the buffer once with 1 to 8 streams on each thread.");
  module.def("peak_operations", int8::peak_operations, arg("backend"), arg("threads"),
             "Exact INT8 operations a second, on registers alone.");
  module.def("plan", int8::plan, arg("backend"), arg("m"), arg("n"), arg("k"), arg("threads"),
             "How a back end cuts up an INT8 product of this shape.");
}
