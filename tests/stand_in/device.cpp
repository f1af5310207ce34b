// An accelerator for machines that have none. Its memory is the host's, and its kernels the CPU's.
//
// 1. It is a PrivateUse1 device, so PyTorch runs its backward on another thread, and picks the
//    fused dropout, which saves a bool mask.
// 2. Its allocator rounds sizes up and tells the profiler, as CUDA's does, and keeps its own peak.
// 3. It has a random generator of its own.
// 4. Autocast lowers the precision of its matmuls and convolutions.
//
// It has no streams, sparse tensors, recurrent cells or compiler. It says nothing about CUDA's
// kernels, or about speed.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <mutex>
#include <unordered_map>

// Its header takes longer to compile than all the rest.
namespace at::autocast {
TORCH_API at::ScalarType get_autocast_dtype(at::DeviceType);
}

namespace {

using at::Tensor;
constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr size_t kBlock = 512;
const c10::Device kDevice(kType, 0);

// Rule 2.
struct Allocator final : c10::Allocator {
  std::mutex lock;
  std::unordered_map<void*, int64_t> sizes;
  int64_t allocated = 0, peak = 0;

  static Allocator& get() {
    static auto* only = new Allocator;  // never destroyed, since tensors may die after it would
    return *only;
  }

  c10::DataPtr allocate(size_t wanted) override {
    if (wanted == 0) return c10::DataPtr(nullptr, kDevice);
    size_t size = (wanted + kBlock - 1) / kBlock * kBlock;
    void* block = std::aligned_alloc(kBlock, size);
    std::lock_guard guard(lock);
    count(block, sizes[block] = size);
    return c10::DataPtr(block, block, release, kDevice);
  }

  static void release(void* block) {
    std::lock_guard guard(get().lock);
    get().count(block, -get().sizes.extract(block).mapped());
    std::free(block);
  }

  void count(void* block, int64_t change) {
    allocated += change;
    peak = std::max(peak, allocated);
    c10::reportMemoryUsageToProfiler(block, change, allocated, allocated, kDevice);
  }

  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
};

// One device with one stream, on which all work is done at once.
struct DeviceGuard final : c10::impl::NoOpDeviceGuardImpl<kType> {
  c10::Device getDevice() const override { return kDevice; }
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  c10::Stream getStream(c10::Device) const noexcept override { return stream(); }
  c10::Stream getDefaultStream(c10::Device) const override { return stream(); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return stream(); }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  static c10::Stream stream() { return c10::Stream(c10::Stream::DEFAULT, kDevice); }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    c10::DataPtr fresh = Allocator::get().allocate(size);
    if (size_t kept = std::min(size, storage.nbytes())) memcpy(fresh.get(), storage.data(), kept);
    storage.set_data_ptr_noswap(std::move(fresh));
    storage.set_nbytes(size);
  }
};

// Rule 3. The CPU's kernels draw from the CPU's generator, so the two states change places.
void swap_generators() {
  static at::Generator own = at::detail::createCPUGenerator(0);
  at::Generator cpu = at::detail::getDefaultCPUGenerator();
  Tensor state = cpu.get_state();
  cpu.set_state(own.get_state());
  own.set_state(state);
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  struct Swapped {
    Swapped() { swap_generators(); }
    ~Swapped() { swap_generators(); }
  };
  std::optional<Swapped> swapped;
  if (op.hasTag(at::Tag::nondeterministic_seeded)) swapped.emplace();
  at::native::cpu_fallback(op, stack);
}

// Rule 4.
void run_in_lower_precision(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard off(c10::DispatchKey::AutocastPrivateUse1);
  for (auto each = stack->end() - op.schema().arguments().size(); each != stack->end(); ++each) {
    if (each->isTensor() && each->toTensor().defined() && each->toTensor().dtype() == at::kFloat) {
      *each = each->toTensor().to(at::autocast::get_autocast_dtype(kType));
    }
  }
  op.callBoxed(stack);
}

// The CPU's kernel for a view never looks at the memory.
void make_view(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

Tensor empty_strided(at::IntArrayRef shape, at::IntArrayRef strides,
                     std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                     std::optional<at::Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(shape, strides, &Allocator::get(),
                                           c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                           c10::dtype_or_default(dtype));
}

Tensor empty(at::IntArrayRef shape, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
             std::optional<at::Device>, std::optional<bool>,
             std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(shape, &Allocator::get(),
                                   c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                   c10::dtype_or_default(dtype), format);
}

const Tensor& resize(const Tensor& tensor, at::IntArrayRef shape,
                     std::optional<at::MemoryFormat> format) {
  auto* impl = tensor.unsafeGetTensorImpl();
  if (tensor.sizes() != shape) impl->set_sizes_contiguous(shape);
  if (format) impl->empty_tensor_restride(*format);
  size_t needed = at::detail::computeStorageNbytes(shape, tensor.strides(), tensor.itemsize(),
                                                   tensor.storage_offset());
  if (needed > tensor.storage().nbytes()) Hooks().resizePrivateUse1Bytes(tensor.storage(), needed);
  return tensor;
}

Tensor on_host(const Tensor& tensor, const void* data) {
  if (tensor.is_cpu()) return tensor;
  Tensor alias = at::from_blob(const_cast<void*>(data), tensor.sizes(), tensor.strides(),
                               tensor.options().device(at::kCPU));
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

Tensor copy(const Tensor& from, const Tensor& to, bool) {
  if (to.numel()) on_host(to, to.mutable_data_ptr()).copy_(on_host(from, from.const_data_ptr()));
  return to;
}

Tensor resize_and_copy(const Tensor& from, const Tensor& to) {
  return copy(from, resize(to, from.sizes(), std::nullopt), false);
}

const bool is_registered = [] {
  c10::SetAllocator(kType, &Allocator::get());
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  return true;
}();

}  // namespace

C10_REGISTER_GUARD_IMPL(PrivateUse1, DeviceGuard)

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("_copy_from", copy);
  library.impl("_copy_from_and_resize", resize_and_copy);
  for (auto name : {"as_strided", "view", "_reshape_alias", "unfold", "set_.source_Storage",
                    "set_.source_Storage_storage_offset", "view_as_real", "view_as_complex"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<make_view>());
  }
  // PyTorch's kernels for "any other device" refuse these, or put them together from other ops.
  for (auto name : {"convolution", "convolution_backward", "native_layer_norm",
                    "native_group_norm"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());
  }
}

// `copy` resolves these bits itself. PyTorch would do it with another copy, and never end.
TORCH_LIBRARY_IMPL(aten, Conjugate, library) {
  library.impl("_copy_from", torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, Negative, library) {
  library.impl("_copy_from", torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, library) {
  for (auto name : {"linear", "matmul", "mm", "bmm", "addmm", "conv1d", "conv2d", "conv3d"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<run_in_lower_precision>());
  }
}

extern "C" {
int64_t allocated_bytes() { return Allocator::get().allocated; }
int64_t peak_bytes() { return Allocator::get().peak; }
void reset_peak() { Allocator::get().peak = Allocator::get().allocated; }
void swap_random_states() { swap_generators(); }

// As a user's C++ extension may do: it asks for a writable pointer inside a parallel loop.
// False if PyTorch refuses that.
bool double_in_parallel(c10::TensorImpl* tensor) {
  try {
    at::parallel_for(0, tensor->numel(), tensor->numel(), [&](int64_t at, int64_t end) {
      for (; at < end; ++at) static_cast<float*>(tensor->mutable_data())[at] *= 2;
    });
  } catch (const c10::Error&) {
    return false;
  }
  return true;
}
}
