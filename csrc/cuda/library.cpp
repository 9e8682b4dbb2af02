// The CUDA library. It defines the operators again as `torch.ops.int8_cuda`, and ops/cuda.py sends
// calls there once a card has passed its known-answer tests.
#include <torch/csrc/stable/accelerator.h>

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#endif

#include <array>
#include <atomic>
#include <mutex>

#include "core/low_bits.h"
#include "csrc/device.h"
#include "csrc/registration.h"
#include "cuda/operators.h"

namespace int8 {
namespace {

constexpr int64_t kMaxDevices = 128;  // PyTorch's own limit

struct Device {
  std::once_flag described;
  cuda::Card card;
  std::atomic<cuda::Families> allowed;
};

Device& device_at(int64_t index) {
  static std::array<Device, kMaxDevices> devices;
  STD_TORCH_CHECK(index >= 0 && index < kMaxDevices, "there is no device ", index);
  Device& found = devices[index];
  std::call_once(found.described,
                 [&] { found.card = cuda::describe_card(static_cast<int>(index)); });
  return found;
}

// While set, it replaces every device's allowed families for this thread alone.
std::optional<cuda::Families>& on_trial() {
  thread_local std::optional<cuda::Families> families;
  return families;
}

// Looked up at first use, because a CPU-only torch lacks it and must still be able to load us.
void* current_stream(int32_t index) {
  using Getter = AOTITorchError (*)(int32_t, void**);
  constexpr const char* kName = "aoti_torch_get_current_cuda_stream";
#ifdef _WIN32
  static const auto getter =
      reinterpret_cast<Getter>(GetProcAddress(GetModuleHandleA("torch_cuda.dll"), kName));
#else
  static const auto getter =
      reinterpret_cast<Getter>(dlsym(dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD), kName));
#endif
  void* stream = nullptr;
  STD_TORCH_CHECK(getter != nullptr && getter(index, &stream) == AOTI_TORCH_SUCCESS,
                  "this torch does not give its current CUDA stream");
  return stream;
}

// Temporary memory comes from PyTorch's allocator, which ties it to the stream and to any capture.
template <class F>
void on_device_of(const Tensor& first, const F& run) {
  const int32_t index = first.get_device_index();
  const torch::stable::accelerator::DeviceGuard guard(index);
  const Device& device = device_at(index);
  cuda::use_device(index);
  std::vector<Tensor> temporaries;
  run(cuda::Context{device.card, on_trial().value_or(device.allowed), current_stream(index),
                    [&](int64_t bytes) {
                      return temporaries.emplace_back(allocate(first, {bytes}, ScalarType::Char))
                          .mutable_data_ptr();
                    }});
}

cuda::Families parse(const std::vector<std::string>& names) {
  cuda::Families families = 0;
  for (size_t i = 0; i < cuda::kFamilyNames.size(); ++i) {
    for (const std::string& name : names) families |= name == cuda::kFamilyNames[i] ? 1U << i : 0U;
  }
  return families;
}

std::vector<std::string> families(int64_t index) {
  std::vector<std::string> names;
  for (size_t i = 0; i < cuda::kFamilyNames.size(); ++i) {
    if (((cuda::supported(device_at(index).card) >> i) & 1U) != 0)
      names.emplace_back(cuda::kFamilyNames[i]);
  }
  return names;
}

void allow(int64_t index, const std::vector<std::string>& names) {
  device_at(index).allowed = parse(names);
}

// No names end the trial.
void try_families(const std::vector<std::string>& names) {
  on_trial() = names.empty() ? std::nullopt : std::optional(parse(names));
}

std::string family(const Tensor& weight, int64_t m, int64_t groups) {
  Inputs inputs;
  const Device& device = device_at(weight.get_device_index());
  const Format format = is_float(weight.scalar_type()) ? Format::kFloat : Format::kInt8;
  const cuda::Family chosen = cuda::choose_family(
      device.card, on_trial().value_or(device.allowed), m,
      {format, inputs.rows(weight), {}, weight.size(0), weight.size(1), groups});
  return cuda::kFamilyNames[static_cast<size_t>(chosen)];
}

void refuse_low_bits(const Weight& weight) {
  STD_TORCH_CHECK(!is_low_bit(weight.format), "the CUDA kernels take no weights of ",
                  bits_of(weight.format), " bits");
}

bool register_library() noexcept {
  const Registration library("int8_cuda", "CUDA");
  library.add_shared_operators();
  library.add_control("families", "(int device) -> str[]", TORCH_BOX(&families));
  library.add_control("allow", "(int device, str[] families) -> ()", TORCH_BOX(&allow));
  library.add_control("try_families", "(str[] families) -> ()", TORCH_BOX(&try_families));
  library.add_control("family", "(Tensor weight, int m, int groups) -> str", TORCH_BOX(&family));
  return true;
}

[[maybe_unused]] const bool kRegistered = register_library();

}  // namespace

void device::linear(const Tensor& first, const Linear& problem) {
  refuse_low_bits(problem.weights[0]);
  on_device_of(first, [&](const cuda::Context& context) { cuda::linear(context, problem); });
}

void device::quantize(const Tensor& first, const Quantize& problem) {
  on_device_of(first, [&](const cuda::Context& context) { cuda::quantize(context, problem); });
}

void device::dequantize(const Tensor& first, const Weight& weight, int64_t rotation,
                        const MutableMatrix& out) {
  refuse_low_bits(weight);
  on_device_of(first, [&](const cuda::Context& context) {
    cuda::dequantize(context, weight, rotation, out);
  });
}

void device::attention(const Tensor& first, const Attention& problem) {
  on_device_of(first, [&](const cuda::Context& context) { cuda::attention(context, problem); });
}

}  // namespace int8
