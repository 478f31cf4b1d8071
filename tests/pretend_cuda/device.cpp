// Two `cuda` devices for a CPU build of PyTorch. Their memory is the host's, and each of their
// kernels is the CPU's, behind the checks that CUDA makes. `__init__.py` describes the rest.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <atomic>
#include <map>
#include <mutex>

using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::DispatchKey;
using c10::Stream;

extern "C" {
// Python reads and writes these.
std::atomic<long> synchronisations, uploads, asserts, kernels, forbids_waiting, is_capturing;
}

namespace {

constexpr DeviceIndex DEVICES = 2;
thread_local DeviceIndex current = 0;

Device gpu(DeviceIndex index = -1) { return Device(c10::kCUDA, index < 0 ? current : index); }

bool among(const std::string& name, const std::string& words) {
  return (" " + words + " ").find(" " + name + " ") != std::string::npos;
}

bool has(const std::string& text, const char* part) { return text.find(part) != std::string::npos; }

void wait(std::atomic<long>& count = synchronisations) {
  TORCH_CHECK(!is_capturing, "CUDA error: operation not permitted when stream is capturing");
  TORCH_CHECK(!forbids_waiting, "called a synchronizing CUDA operation");
  ++count;
}

// Devices, memory and generators

struct Devices final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return DEVICES; }
  Device getDevice() const override { return gpu(); }
  void uncheckedSetDevice(Device to) const noexcept override { current = gpu(to.index()).index(); }
  void setDevice(Device to) const override {
    TORCH_CHECK(to.index() < DEVICES, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(to);
  }
  Device exchangeDevice(Device to) const override {
    Device from = gpu();
    setDevice(to);
    return from;
  }
  // Each device has one stream, whose work is always finished.
  Stream getStream(Device on) const override { return Stream(Stream::DEFAULT, gpu(on.index())); }
  Stream getDefaultStream(Device on) const override { return getStream(on); }
  Stream getNewStream(Device on, int) const override { return getStream(on); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override { wait(); }
  void synchronizeDevice(const DeviceIndex) const override { wait(); }
  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
};
C10_REGISTER_GUARD_IMPL(CUDA, Devices);

struct Memory final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    return {data, data, c10::free_cpu, gpu()};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
} memory;

// Like CUDA's, its state is a seed and an offset, which each kernel advances.
struct Counter final : c10::GeneratorImpl {
  uint64_t words[2] = {c10::default_rng_seed_val, 0};

  explicit Counter(Device on) : GeneratorImpl(on, c10::DispatchKeySet(DispatchKey::CUDA)) {}
  uint64_t current_seed() const override { return words[0]; }
  uint64_t get_offset() const override { return words[1]; }
  void set_current_seed(uint64_t seed) override { words[0] = seed, words[1] = 0; }
  void set_offset(uint64_t offset) override { words[1] = offset; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return words[0];
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    TORCH_CHECK(!is_capturing, "Cannot read a CUDA generator's state during CUDA graph capture");
    auto state = at::detail::empty_cpu({sizeof words}, c10::kByte);
    memcpy(state.mutable_data_ptr(), words, sizeof words);
    return state.getIntrusivePtr();
  }
  void set_state(const c10::TensorImpl& state) override {
    TORCH_CHECK(!is_capturing, "Cannot set a CUDA generator's state during CUDA graph capture");
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == sizeof words, "RNG state is wrong size");
    memcpy(words, state.data(), sizeof words);
  }
  Counter* clone_impl() const override {
    auto* copy = new Counter(device());
    memcpy(copy->words, words, sizeof words);
    return copy;
  }
};

// The first generator that is made for a device is its default one.
at::Generator defaults[DEVICES];

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return DEVICES; }
  DeviceIndex getCurrentDevice() const override { return current; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  const at::Generator& getDefaultGenerator(DeviceIndex index) const override {
    return defaults[gpu(index).index()];
  }
  at::Generator getNewGenerator(DeviceIndex index) const override {
    auto made = at::make_generator<Counter>(Device(c10::kCUDA, index));
    if (index >= 0 && !defaults[index].defined()) defaults[index] = made;
    return made;
  }
};

// While this lives, the CPU's default generator gives the next numbers of a device's generator.
struct BorrowedGenerator {
  static inline std::recursive_mutex mutex;
  std::lock_guard<std::recursive_mutex> lock{mutex};
  at::Generator host = at::detail::getDefaultCPUGenerator();
  c10::intrusive_ptr<c10::TensorImpl> state = host.unsafeGetGeneratorImpl()->get_state();

  explicit BorrowedGenerator(at::Generator source) {
    source.set_offset(source.get_offset() + 4);
    host.set_current_seed(c10::twang_mix64(c10::twang_mix64(source.current_seed()) + source.get_offset()));
  }
  ~BorrowedGenerator() { host.unsafeGetGeneratorImpl()->set_state(*state); }
};

// Kernels

Tensor laid_out_like(const Tensor& x, c10::Storage storage) {
  c10::DispatchKeySet keys(storage.device().is_cpu() ? DispatchKey::CPU : DispatchKey::CUDA);
  if (x._is_zerotensor()) keys = keys.add(DispatchKey::ZeroTensor);
  Tensor y = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, x.dtype());
  y.unsafeGetTensorImpl()->set_sizes_and_strides(x.sizes(), x.strides(), x.storage_offset());
  y._set_conj(x.is_conj());
  y._set_neg(x.is_neg());
  return y;
}

// The CPU tensors that stand for device tensors during one kernel, and share their memory.
struct Loan {
  Device device = gpu();
  std::vector<std::pair<Tensor, Tensor>> tensors;  // the device's, and the host's

  Tensor lend(const Tensor& x) {
    if (!x.defined() || !x.is_cuda()) return x;
    c10::Storage storage;
    for (auto& [own, lent] : tensors) {
      if (own.is_same(x)) return lent;
      if (own.is_alias_of(x)) storage = lent.storage();
    }
    if (!storage) {
      c10::DataPtr data(const_cast<void*>(x.storage().data()), c10::kCPU);
      storage = {{}, x.storage().nbytes(), std::move(data), c10::GetCPUAllocator(), true};
    }
    return tensors.emplace_back(x, laid_out_like(x, storage)).second;
  }

  c10::DataPtr adopt(const c10::Storage& host) const {
    auto drop = [](void* owner) { delete static_cast<c10::Storage*>(owner); };
    return {host.mutable_data(), new c10::Storage(host), drop, device};
  }

  // A kernel may resize a tensor that it writes to.
  void update(const Tensor& x) {
    if (!x.defined() || !x.is_cuda()) return;
    Tensor lent = lend(x);
    if (lent.storage().data() != x.storage().data()) {
      x.storage().set_data_ptr_noswap(adopt(lent.storage()));
      x.storage().set_nbytes(lent.storage().nbytes());
    }
    if (x.sizes() != lent.sizes() || x.strides() != lent.strides() || x.storage_offset() != lent.storage_offset())
      x.unsafeGetTensorImpl()->set_sizes_and_strides(lent.sizes(), lent.strides(), lent.storage_offset());
  }

  Tensor take_back(const Tensor& y) const {
    if (!y.defined()) return y;
    for (auto& [own, lent] : tensors)
      if (lent.is_same(y)) return own;
    for (auto& [own, lent] : tensors)
      if (lent.is_alias_of(y)) return laid_out_like(y, own.storage());
    return laid_out_like(y, {{}, y.storage().nbytes(), adopt(y.storage()), &memory, true});
  }
};

c10::IValue map_tensors(const c10::IValue& value, const std::function<Tensor(const Tensor&)>& fn) {
  if (value.isTensor()) return fn(value.toTensor());
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  auto items = value.toList().copy();
  for (size_t i = 0; i < items.size(); ++i) items.set(i, map_tensors(items.get(i), fn));
  return items;
}

const std::string WAITS =
    "_local_scalar_dense equal nonzero masked_select bincount _unique _unique2 unique_dim "
    "unique_consecutive _linalg_eigh _linalg_svd linalg_eig linalg_matrix_exp";
const std::string INDEXES = "index _index_put_impl_";
const std::string FILLS = "fill_ masked_fill_ index_fill_ _index_put_impl_";
const std::string PRODUCTS = "mm bmm mv dot vdot addmm addmm_ addmv addmv_ baddbmm baddbmm_ addbmm convolution";
const std::string BINARY = "floor_divide floor_divide_ heaviside rsub lerp lerp_ addcmul addcmul_ where";
const std::string ASSERTS = "_assert_async multinomial binary_cross_entropy bernoulli bernoulli_";

// Whether a kernel reads this operand from the host's memory, if it has no dimensions.
bool takes_scalar(const c10::OperatorHandle& op, const std::string& name, const std::string& operand) {
  if (among(name, FILLS)) return among(operand, "value values");
  if (among(name, "lerp lerp_ addcmul addcmul_")) return among(operand, "weight tensor2");
  if (has(name, "clamp") || has(name, "_backward") || has(name, "addcdiv")) return false;
  return op.hasTag(at::Tag::pointwise) || among(name, BINARY) || has(name, "shift_");
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard plain(c10::autocast_dispatch_keyset);
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
}

const std::string SPARSE_METADATA =
    "_sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors empty empty_like clone "
    "copy_ copy_sparse_to_sparse_ sparse_resize_ sparse_resize_and_clear_ resize_as_sparse_ zero_ "
    "sparse_dim dense_dim _dimI _dimV _nnz is_coalesced _coalesced_ indices values _indices _values";

void run_sparse(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::SparseCPU), stack);
}

// A sparse tensor has no one storage to lend, so its kernels get copies.
void run_on_copies(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& formals = op.schema().arguments();
  const size_t first = stack->size() - formals.size();
  std::optional<Device> device;
  Tensor target;
  for (size_t i = 0; i < formals.size(); ++i)
    (*stack)[first + i] = map_tensors((*stack)[first + i], [&](const Tensor& x) {
      if (!x.defined() || (x.is_cpu() && x.dim() == 0)) return x;
      TORCH_CHECK(x.is_cuda() && x.device() == device.value_or(x.device()), "Expected all tensors to be on the same device");
      if (formals[i].alias_info() && formals[i].alias_info()->isWrite()) target = x;
      device = x.device();
      return x.cpu();
    });
  op.callBoxed(stack);
  for (size_t i = first; i < stack->size(); ++i)
    (*stack)[i] = map_tensors((*stack)[i], [&](const Tensor& y) {
      if (!target.defined()) return y.to(*device);
      return (target.is_sparse() ? target : target.resize_(y.sizes())).copy_(y.to(*device));
    });
}

void run_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& formals = op.schema().arguments();
  const std::string name = op.schema().name().substr(strlen("aten::"));
  const size_t first = stack->size() - formals.size();
  const std::vector<c10::IValue> given(stack->begin() + first, stack->end());
  std::optional<Device> device;
  at::Generator generator;
  Loan loan;
  for (size_t i = 0; i < formals.size(); ++i) {
    const std::string& operand = formals[i].name();
    c10::IValue& value = (*stack)[first + i];
    if (value.isDevice()) {
      device = gpu(value.toDevice().index());
      value = Device(c10::kCPU);
    } else if (value.isGenerator()) {
      generator = value.toGenerator();
      TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
      value = c10::IValue();
    }
    value = map_tensors(value, [&](const Tensor& x) {
      if (!x.defined()) return x;
      bool is_index = among(name, INDEXES) && operand == "indices";
      if (x.is_cuda()) {
        TORCH_CHECK(!device || *device == x.device(), "Expected all tensors to be on the same device, but found at least two devices, ", *device, " and ", x.device(), "!");
        TORCH_CHECK_NOT_IMPLEMENTED(!among(name, PRODUCTS) || x.is_floating_point() || x.is_complex(), '"', name, "_cuda\" not implemented for '", x.scalar_type(), "'");
        bool reads_value = among(name, "masked_fill_ index_fill_") && operand == "value";
        if (reads_value || (is_index && x.scalar_type() == c10::kBool)) wait();
        device = x.device();
      } else {
        bool is_written = formals[i].alias_info() && formals[i].alias_info()->isWrite();
        bool is_scalar = x.dim() == 0 && !is_written && takes_scalar(op, name, operand);
        TORCH_CHECK(is_index || is_scalar, "Expected all tensors to be on the same device, but got ", operand, " is on cpu, different from other tensors on cuda (when checking argument in method ", name, ")");
        if (is_index) wait(uploads);
      }
      return loan.lend(x);
    });
  }
  loan.device = device.value_or(gpu());
  TORCH_CHECK(loan.device.index() < DEVICES, "CUDA error: invalid device ordinal");
  if (among(name, WAITS) || (name == "repeat_interleave" && given.back().isNone())) wait();
  if (!among(name, "empty empty_strided resize_")) ++kernels;

  std::optional<BorrowedGenerator> random;
  if (op.hasTag(at::Tag::nondeterministic_seeded))
    random.emplace(generator.defined() ? generator : defaults[loan.device.index()]);
  try {
    run_on_cpu(op, stack);
  } catch (const c10::Error& error) {
    const std::string& text = error.msg();
    bool is_bad_index = (has(text, "out of bounds") || has(text, "out of range")) && !has(text, "Dimension");
    if (!is_bad_index && !among(name, ASSERTS)) throw;
    ++asserts;
    TORCH_CHECK(false, "CUDA error: device-side assert triggered in ", name);
  }

  for (size_t i = 0; i < formals.size(); ++i)
    if (formals[i].alias_info() && formals[i].alias_info()->isWrite())
      map_tensors(given[i], [&](const Tensor& x) { return loan.update(x), x; });
  for (size_t i = first; i < stack->size(); ++i)
    (*stack)[i] = map_tensors((*stack)[i], [&](const Tensor& y) { return loan.take_back(y); });
}

Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  if (to.numel() && to.is_cuda() != from.is_cuda()) {
    if (!non_blocking) wait(to.is_cuda() ? uploads : synchronisations);
    else if (to.is_cuda()) ++uploads;
  }
  Loan loan;
  loan.lend(to).copy_(loan.lend(from));
  return to;
}

}  // namespace

extern "C" int exchange_device(int index) { return Devices().exchangeDevice(gpu(index)).index(); }

extern "C" void install() {
  // PyTorch has made its hooks by now, and keeps them for good, so they are overwritten.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
  c10::SetAllocator(c10::kCUDA, &memory);

  using Function = torch::CppFunction;
  auto* dense = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  auto* sparse = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::SparseCUDA, __FILE__, __LINE__);
  dense->impl("copy_", copy);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& full : dispatcher.getAllOpNames()) {
    if (!full.name.starts_with("aten::")) continue;
    const std::string name = full.name.substr(strlen("aten::")), overload = c10::toString(full);
    const c10::OperatorHandle op = *dispatcher.findOp(full);
    if (op.hasKernelForDispatchKey(DispatchKey::SparseCPU))
      sparse->impl(overload.c_str(), among(name, SPARSE_METADATA) ? Function::makeFromBoxedFunction<run_sparse>()
                                                                  : Function::makeFromBoxedFunction<run_on_copies>());
    if (!op.hasKernelForDispatchKey(DispatchKey::CPU) && !among(name, "convolution convolution_backward")) continue;
    // These touch no element, and their CPU kernels work on any device's tensors.
    bool is_view = among(name, "as_strided view _reshape_alias unfold view_as_real view_as_complex is_set_to");
    if (is_view || (name == "set_" && !full.overload_name.empty()))
      dense->impl(overload.c_str(), Function::makeFromBoxedFunction<run_on_cpu>());
    else if (name == "_to_sparse")
      dense->impl(overload.c_str(), Function::makeFromBoxedFunction<run_on_copies>());
    else
      dense->impl(overload.c_str(), Function::makeFromBoxedFunction<run_kernel>());
  }
}
