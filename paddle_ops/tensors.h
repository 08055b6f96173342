// Shows Paddle's tensors to the C ABI: those of a call, and the state that handles refer to.
#pragma once

#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <vector>

#if !__has_include("paddle/phi/core/dense_tensor.inl")
#define PADDLE_WITH_CUSTOM_KERNEL  // so that dense_tensor.h does without it, as in Paddle 2.6
#endif

#include "paddle/common/ddim.h"
#include "paddle/phi/api/ext/op_meta_info.h"
#include "paddle/phi/core/dense_tensor.h"
#include "twinstep.h"

namespace {

using paddle::Tensor;
using OptionalTensor = paddle::optional<Tensor>;
// Never an optional list: Paddle drops all of one that holds a tensor without elements.
using Tensors = std::vector<Tensor>;
using Weak = std::weak_ptr<phi::TensorBase>;

int32_t dtype_of(paddle::DataType dtype) {
  switch (dtype) {
    case paddle::DataType::FLOAT32:
      return TS_FLOAT32;
    case paddle::DataType::BFLOAT16:
      return TS_BFLOAT16;
    case paddle::DataType::FLOAT16:
      return TS_FLOAT16;
    case paddle::DataType::FLOAT64:
      return TS_FLOAT64;
    case paddle::DataType::INT16:
      return TS_INT16;
    case paddle::DataType::INT64:
      return TS_INT64;
    case paddle::DataType::BOOL:
      return TS_BOOL;
    case paddle::DataType::UINT8:
      return TS_UINT8;
    case paddle::DataType::INT8:
      return TS_INT8;
    case paddle::DataType::INT32:
      return TS_INT32;
    default:
      return TS_OTHER_DTYPE;
  }
}

// `DenseTensor::Holder` is in the file that Paddle 2.6 lacks.
struct Protected : phi::DenseTensor {
  static const auto& memory_of(const phi::DenseTensor& t) { return t.*&Protected::holder_; }
};

// It reads the dense tensor's fields, since each of Tensor's own methods takes several calls.
ts_tensor view(const phi::DenseTensor& dense) {
  ts_tensor v{};
  v.device = TS_HOST;
  const phi::DenseTensorMeta& meta = dense.meta();
  v.numel = dense.numel();
  v.dtype = dtype_of(meta.dtype);
  v.contiguous = true;
  v.shape = meta.dims.Get();
  v.ndim = meta.dims.size() < 0 ? 0 : meta.dims.size();
  if (const auto& memory = Protected::memory_of(dense); v.numel != 0 && memory && memory->ptr()) {
    const auto kind = memory->place().GetType();
    if (kind == phi::AllocationType::GPU) {
      v.device = memory->place().GetDeviceId();
    } else if (kind != phi::AllocationType::CPU && kind != phi::AllocationType::GPUPINNED) {
      v.device = TS_OTHER_DEVICE;
    }
    v.data = const_cast<void*>(dense.data());  // which checks that the memory is large enough
  }
  return v;
}

ts_tensor view(const Tensor& t) {
  ts_tensor v{};
  if (t.impl() == nullptr) return v;
  if (t.is_dense_tensor()) return view(static_cast<const phi::DenseTensor&>(*t.impl()));
  return v.device = TS_HOST, v.numel = t.numel(), v.dtype = dtype_of(t.dtype()), v;
}

ts_tensor view(const OptionalTensor& t) { return t ? view(*t) : ts_tensor{}; }

ts_tensor host_vector(const void* data, int64_t numel, int32_t dtype) {
  return {const_cast<void*>(data), numel, nullptr, 0, dtype, TS_HOST, true};
}

// GCC finds that a function of prefetches has no effect, and drops each call that is not inlined.
__attribute__((always_inline)) inline void prefetch(const phi::TensorBase* dense) {
  const uintptr_t first = reinterpret_cast<uintptr_t>(dense) - 16;  // from its count of owners
  for (size_t at = 0; at < sizeof(phi::DenseTensorMeta) + 96; at += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(first + at));
  }
}

// Holds the views of one list for the length of a call.
class Views {
 public:
  explicit Views(const Tensors& tensors) : tensors_(tensors) {
    items_.reserve(tensors.size());
    for (const Tensor& t : tensors) items_.push_back(view(t));
  }
  operator ts_list() const { return {items_.data(), static_cast<int64_t>(items_.size())}; }

  // So that autograd sees that a saved tensor changed.
  void mark_written() const {
    for (const Tensor& t : tensors_) const_cast<Tensor&>(t).bump_inplace_version();
  }

 private:
  const Tensors& tensors_;
  std::vector<ts_tensor> items_;
};

// Files handles under a tensor that Python holds. That cannot own them through `from_blob`, whose
// deleter in Paddle 2.6 is the first that the thread ever gave, and is missing in other threads.
//
// A handle cannot see that a Python tensor has let go of its contents while another keeps them. So
// the caller also compares the Python tensors themselves.
template <class Item>
class Held {
 public:
  using Items = std::vector<Item>;

  static void hold(const Tensor& key, const Tensors& tensors) {
    auto items = std::make_shared<const Items>(tensors.begin(), tensors.end());
    const std::lock_guard lock(mutex_);
    for (auto i = by_key_.begin(); i != by_key_.end();) {
      i = i->first.expired() ? by_key_.erase(i) : std::next(i);
    }
    by_key_[key.impl()] = std::move(items);
  }

  static std::shared_ptr<const Items> under(const Tensor& key, const char* refusal) {
    const std::lock_guard lock(mutex_);
    const auto found = by_key_.find(key.impl());
    return found != by_key_.end() ? found->second : throw std::invalid_argument(refusal);
  }

 private:
  static inline std::mutex mutex_;
  static inline std::map<Weak, std::shared_ptr<const Items>, std::owner_less<>> by_key_;
};

// Weak handles to an optimizer's state. Passing five more tensors for each parameter would double
// the host's time in a step, and strong handles would keep a program from freeing its state.
class Handles {
 public:
  using Memory = std::shared_ptr<phi::Allocation>;

  static void hold(const Tensor& key, const Tensors& tensors) { Held<Item>::hold(key, tensors); }

  // `alive` keeps the memory, in case another thread deletes the state during the call.
  static void append(const Tensor& key, std::vector<ts_tensor>& views, std::vector<Memory>& alive) {
    const auto held = Held<Item>::under(key, "state must be what the operator hold has returned");
    constexpr size_t kAhead = 16;
    const auto& items = *held;
    for (size_t i = 0; i < items.size(); ++i) {
      if (i + kAhead < items.size()) items[i + kAhead].prefetch();
      if (!items[i].is_unchanged(alive.emplace_back(items[i].memory.lock()))) {
        throw std::invalid_argument("a tensor of state has moved");
      }
      views.push_back(items[i].flat);
    }
  }

 private:
  // Tensor's own methods would each follow a pointer that is not in the cache.
  struct Item {
    Weak contents;
    const phi::DenseTensor* dense;
    std::weak_ptr<phi::Allocation> memory;
    const phi::Allocation* allocation;
    const void* start;  // of the allocation, which Paddle's compaction of GPU memory can move
    uint64_t meta;
    ts_tensor flat;

    explicit Item(const Tensor& t) : contents(t.impl()), flat(view(t)) {
      if (!t.is_dense_tensor()) throw std::invalid_argument("state must be dense");
      dense = static_cast<const phi::DenseTensor*>(t.impl().get());
      memory = Protected::memory_of(*dense), allocation = Protected::memory_of(*dense).get();
      start = allocation ? allocation->ptr() : nullptr;
      meta = hash_of_meta();
      flat.shape = nullptr;
      flat.ndim = 0;
    }

    __attribute__((always_inline)) void prefetch() const {
      ::prefetch(dense);
      const char* counts;  // A weak_ptr is the object's address, and then that of its counts.
      std::memcpy(&counts, reinterpret_cast<const char*>(&memory) + sizeof(void*), sizeof counts);
      __builtin_prefetch(counts, 1);
      __builtin_prefetch(allocation);
    }

    // Of the bytes of its shape, strides, dtype and offset. A change of one word always shows.
    uint64_t hash_of_meta() const {
      uint64_t words[sizeof(phi::DenseTensorMeta) / 8], hash = 0, factor = 0x9e3779b97f4a7c15u;
      std::memcpy(words, &dense->meta(), sizeof words);
      for (uint64_t word : words) hash += word * (factor *= 0xd1342543de82ef95u);
      return hash;
    }

    bool is_unchanged(const Memory& held) const {
      return !contents.expired() && held.get() == allocation &&
             Protected::memory_of(*dense) == held && hash_of_meta() == meta &&
             (!held || held->ptr() == start);
    }
  };
};

// The views of all that some handles refer to. A steady step reuses the memory of `views`.
class HeldState {
 public:
  HeldState(const Tensors& keys, std::vector<ts_tensor>& views) : views_(views) {
    views.clear();
    alive_.reserve(views.capacity());
    for (const Tensor& key : keys) Handles::append(key, views, alive_);
  }
  operator ts_list() const { return {views_.data(), static_cast<int64_t>(views_.size())}; }

 private:
  const std::vector<ts_tensor>& views_;
  std::vector<Handles::Memory> alive_;
};

}  // namespace
