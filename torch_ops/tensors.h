// Shows torch's tensors to the C ABI: those of a call, parameters' gradients, and the state that
// handles refer to.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>

#include <optional>
#include <vector>

#include "twinstep.h"

namespace {

using at::Tensor;
using at::TensorList;
using OptionalTensor = std::optional<Tensor>;

int32_t dtype_of(const Tensor& t) {
  switch (t.scalar_type()) {
    case at::kFloat:
      return TS_FLOAT32;
    case at::kBFloat16:
      return TS_BFLOAT16;
    case at::kHalf:
      return TS_FLOAT16;
    case at::kDouble:
      return TS_FLOAT64;
    case at::kShort:
      return TS_INT16;
    case at::kLong:
      return TS_INT64;
    case at::kBool:
      return TS_BOOL;
    case at::kByte:
      return TS_UINT8;
    case at::kChar:
      return TS_INT8;
    case at::kInt:
      return TS_INT32;
    default:
      return TS_OTHER_DTYPE;
  }
}

ts_tensor view(const Tensor& t) {
  ts_tensor v{};
  if (!t.defined()) return v;
  v.numel = t.numel();
  v.dtype = dtype_of(t);
  v.device = t.is_cpu() ? int{TS_HOST} : t.is_cuda() ? int(t.get_device()) : int{TS_OTHER_DEVICE};
  if (t.layout() == at::kStrided && !t.is_nested() && t.has_storage()) {
    v.shape = t.sizes().data();
    v.ndim = t.dim();
    v.contiguous = t.is_contiguous();
    // A storage that was freed by resizing still has its old sizes.
    const size_t end = (t.storage_offset() + v.numel) * t.itemsize();
    if (v.device != TS_OTHER_DEVICE && end <= t.storage().nbytes()) v.data = t.data_ptr();
  }
  return v;
}

ts_tensor view(const OptionalTensor& t) { return t ? view(*t) : ts_tensor{}; }

// GCC finds that a function of prefetches has no effect, and drops each call that is not inlined.
#define TS_PREFETCHER __attribute__((always_inline)) inline

TS_PREFETCHER void prefetch(const void* object, size_t bytes) {
  for (size_t at = 0; at < bytes; at += 64)
    __builtin_prefetch(static_cast<const char*>(object) + at);
}

TS_PREFETCHER void prefetch(const Tensor& t) {
  prefetch(t.unsafeGetTensorImpl(), sizeof(c10::TensorImpl));
}

TS_PREFETCHER void prefetch_storage(const Tensor& t) {
  prefetch(t.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl(), 128);
}

// Holds the views of one list for the length of a call.
class Views {
 public:
  explicit Views(TensorList tensors) {
    // After a backward pass these are not in the cache. This asks for all before it waits for one.
    for (const Tensor& t : tensors) prefetch(t);
    for (const Tensor& t : tensors) prefetch_storage(t);
    items_.reserve(tensors.size());
    for (const Tensor& t : tensors) items_.push_back(view(t));
  }
  operator ts_list() const { return {items_.data(), static_cast<int64_t>(items_.size())}; }

 private:
  std::vector<ts_tensor> items_;
};

// The views of a step's gradients, of which a sparse one shows its values.
class Gradients {
 public:
  explicit Gradients(TensorList grads) {
    for (const Tensor& t : grads) prefetch(t);
    for (const Tensor& t : grads) prefetch_storage(t);
    items_.reserve(grads.size());
    for (const Tensor& t : grads) add(t);
  }
  operator ts_list() const { return {items_.data(), static_cast<int64_t>(items_.size())}; }

  std::vector<ts_sparse> sparse;

 protected:
  Gradients() = default;

  // With several sparse axes, the rows are numbered through all of them.
  void add(const Tensor& grad) {
    if (!grad.is_sparse()) return items_.push_back(view(grad));
    const Tensor indices = grad._indices();
    Tensor rows = indices.size(0) == 0 ? indices.new_zeros({1, indices.size(1)}) : indices;
    for (int64_t axis = 1; axis < indices.size(0); ++axis) {
      rows = indices.select(0, axis).add(rows.select(0, 0), grad.size(axis)).unsqueeze(0);
    }
    sparse.push_back({int64_t(items_.size()), view(parts_.emplace_back(rows.contiguous()))});
    items_.push_back(view(parts_.emplace_back(grad._values().contiguous())));
  }

  std::vector<ts_tensor> items_;

 private:
  std::vector<Tensor> parts_;
};

// The views of those gradients that some parameters have. Reading `grad` in Python and passing the
// list takes several times as long.
class OwnGradients : public Gradients {
 public:
  explicit OwnGradients(TensorList params) {
    for (const Tensor& param : params) prefetch(param);
    for (const Tensor& param : params) prefetch(param.unsafeGetTensorImpl()->autograd_meta(), 128);
    for (const Tensor& param : params) prefetch(grad_of(param));
    for (const Tensor& param : params) prefetch_storage(grad_of(param));
    items_.reserve(params.size());
    memory_.reserve(params.size());
    for (const Tensor& param : params) {
      const Tensor& grad = grad_of(param);
      if (!grad.defined()) continue;
      // The dispatcher has seen the parameter, but not its gradient, which may be a subclass.
      const bool is_sparse = grad.is_sparse() && !grad.unsafeGetTensorImpl()->is_python_dispatch();
      TORCH_CHECK_VALUE((grad.key_set() == param.key_set() || is_sparse) && !param.is_nested(),
                        "twinstep: a gradient is another kind of tensor than its parameter");
      const c10::TensorImpl& impl = *grad.unsafeGetTensorImpl();
      memory_.emplace_back(impl.unsafe_storage(), impl.version_counter());
      add(grad);
    }
  }

  void mark_written() {
    for (auto& [storage, version] : memory_) {
      if (version.enabled()) version.bump();
    }
  }

 private:
  static const Tensor& grad_of(const Tensor& param) { return param.unsafeGetTensorImpl()->grad(); }

  // The memory must outlast the kernels. A reference to the tensor itself would take the GIL.
  std::vector<std::pair<c10::Storage, c10::VariableVersion>> memory_;
};

// Weak handles to an optimizer's state. Passing three more tensors for each parameter would double
// the host's time in a step, and strong handles would keep a program from freeing its state.
// Python holds this object as a tensor of one element, which `hold` returns.
class Handles {
 public:
  static Tensor hold(TensorList tensors, int64_t /*threads*/) {
    std::vector<Item> items;
    for (const Tensor& t : tensors) items.emplace_back(t);
    auto* handles = new Handles(std::move(items));
    return at::from_blob(&handles->self_, {1}, [handles](void*) { delete handles; }, at::kLong);
  }

  // A copy of the tensor has another address than the one that it holds.
  static const Handles& in(const Tensor& t) {
    const ts_tensor v = view(t);
    const bool is_word = v.device == TS_HOST && v.dtype == TS_INT64 && v.numel == 1 && v.data;
    TORCH_CHECK_VALUE(is_word && *static_cast<void**>(v.data) == v.data,
                      "twinstep: state must be what the operator hold has returned");
    return *static_cast<const Handles*>(v.data);
  }

  // `memory` keeps the state alive, in case another thread deletes it during the call. It is locked
  // before the check, and not taken from the tensor, which may let go of it at any moment.
  void append_to(std::vector<ts_tensor>& views, std::vector<c10::Storage>& memory) const {
    constexpr size_t kAhead = 12;
    for (size_t i = 0; i < items_.size(); ++i) {
      if (i + kAhead < items_.size()) items_[i + kAhead].prefetch();
      TORCH_CHECK_VALUE(items_[i].is_unchanged(memory.emplace_back(items_[i].storage.lock())),
                        "twinstep: a tensor of state has moved");
      views.push_back(items_[i].flat);
    }
  }

 private:
  struct Item {
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    const void* memory;
    size_t bytes;
    int64_t offset;
    caffe2::TypeMeta dtype;
    std::vector<int64_t> strides;  // empty for a contiguous tensor
    ts_tensor flat;                // the elements in the order of their memory

    explicit Item(const Tensor& t)
        : tensor(t.getIntrusivePtr()),
          storage(t.storage().getWeakStorageImpl()),
          memory(t.storage().data()),
          bytes(t.storage().nbytes()),
          offset(t.storage_offset()),
          dtype(t.dtype()),
          strides(t.is_contiguous() ? std::vector<int64_t>{} : t.strides().vec()),
          flat(view(t)) {
      flat.shape = nullptr;
      flat.ndim = 0;
      flat.contiguous = t.is_non_overlapping_and_dense();
    }

    TS_PREFETCHER void prefetch() const {
      ::prefetch(tensor._unsafe_get_target(), sizeof(c10::TensorImpl));
      __builtin_prefetch(storage._unsafe_get_target(), 1);
    }

    // It takes no strong reference to the tensor, since torch would take the GIL for each one.
    bool is_unchanged(const c10::Storage& held) const {
      const c10::TensorImpl& now = *tensor._unsafe_get_target();
      return held && !tensor.expired() &&
             now.unsafe_storage().unsafeGetStorageImpl() == held.unsafeGetStorageImpl() &&
             held.data() == memory && held.nbytes() == bytes && now.storage_offset() == offset &&
             now.numel() == flat.numel && now.dtype() == dtype &&
             (strides.empty() ? now.is_contiguous() : now.strides().equals(strides));
    }
  };

  explicit Handles(std::vector<Item> items) : items_(std::move(items)) {}

  void* self_ = this;  // first, so that it is at the object's address
  const std::vector<Item> items_;
};

// The views of all that some handles refer to. A steady step reuses the memory of `views`.
class HeldState {
 public:
  HeldState(TensorList handles, std::vector<ts_tensor>& views) : views_(views) {
    views.clear();
    memory_.reserve(views.capacity());
    for (const Tensor& each : handles) Handles::in(each).append_to(views, memory_);
  }
  operator ts_list() const { return {views_.data(), static_cast<int64_t>(views_.size())}; }

 private:
  const std::vector<ts_tensor>& views_;
  std::vector<c10::Storage> memory_;
};

}  // namespace
