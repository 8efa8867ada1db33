// Two "cuda" devices whose memory is the host's. kernels.py supplies their kernels.
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <mutex>
#include <set>

using namespace c10;

static thread_local DeviceIndex current = 0;

struct Guard final : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  Device getDevice() const override { return {kCUDA, current}; }
  void setDevice(Device device) const override {
    if (device.has_index()) current = device.index();
  }
  Device exchangeDevice(Device device) const override {
    auto old = getDevice();
    setDevice(device);
    return old;
  }
  void uncheckedSetDevice(Device device) const noexcept override { setDevice(device); }
  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  DeviceIndex deviceCount() const noexcept override { return 2; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
  void synchronizeDevice(const DeviceIndex) const override {}
};

// Ordinary memory, whose addresses are remembered.
struct Pinned final : Allocator {
  std::mutex lock;
  std::set<const void*> addresses;

  static Pinned& get() {
    static auto* only = new Pinned;  // Never destroyed, since tensors are still freed at exit.
    return *only;
  }
  static void release(void* data) {
    std::lock_guard guard(get().lock);
    get().addresses.erase(data);
    free_cpu(data);
  }
  DataPtr allocate(size_t bytes) override {
    std::lock_guard guard(lock);
    void* data = alloc_cpu(bytes);
    if (data) addresses.insert(data);
    return {data, data, release, Device(kCPU)};
  }
  bool holds(const void* data) {
    std::lock_guard guard(lock);
    return addresses.contains(data);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 2; }
  DeviceIndex getCurrentDevice() const override { return current; }
  Allocator* getPinnedMemoryAllocator() const override { return &Pinned::get(); }
  bool isPinnedPtr(const void* data) const override { return Pinned::get().holds(data); }
};

static void disown(void* owner) { delete static_cast<Storage*>(owner); }

// The same memory under another device: -1 is the CPU. It keeps the memory alive, but not another label of it.
static at::Tensor relabel(const at::Tensor& tensor, int64_t index) {
  Device device = index < 0 ? Device(kCPU) : Device(kCUDA, index);
  auto* first = tensor.storage().data_ptr().cast_context<Storage>(disown);
  auto* owner = new Storage(first ? *first : tensor.storage());
  DataPtr data(owner->mutable_data(), owner, disown, device);
  Storage storage(Storage::use_byte_size_t(), owner->nbytes(), std::move(data));
  auto out = at::detail::make_tensor<TensorImpl>(
      std::move(storage), DispatchKeySet(index < 0 ? DispatchKey::CPU : DispatchKey::CUDA), tensor.dtype());
  out.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return out;
}

static void become(const at::Tensor& tensor, const at::Tensor& other) {
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(other.storage());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(other.sizes(), other.strides(), other.storage_offset());
}

// Returns the current device, and makes `index` current unless it is negative.
static int64_t exchange(int64_t index) {
  auto old = current;
  if (index >= 0) current = index;
  return old;
}

TORCH_LIBRARY(standin, m) {
  m.def("relabel", relabel);
  m.def("become", become);
  m.def("exchange", exchange);
  impl::device_guard_impl_registry[static_cast<size_t>(kCUDA)].store(new Guard);
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;  // Both hold only a vtable.
}
