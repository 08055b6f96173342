// Shows SelectedRows to the C ABI, and gets the memory in which their repeated rows are summed.
#pragma once

#include "tensors.h"
// After that one, which prepares for Paddle 2.6.
#include "paddle/phi/core/selected_rows.h"
#include "paddle/phi/core/stream.h"

// Their header needs CUDA's in a GPU build.
namespace phi::memory_utils {
std::shared_ptr<Allocation> AllocShared(const Place& place, size_t size);
std::shared_ptr<Allocation> AllocShared(const Place& place, size_t size, const Stream& stream);
}  // namespace phi::memory_utils

namespace {

// Returns null for any other kind of tensor.
const phi::SelectedRows* selected_rows(const phi::TensorBase* t) {
  return t && phi::SelectedRows::classof(t) ? static_cast<const phi::SelectedRows*>(t) : nullptr;
}

// Paddle keeps the row numbers on the host.
ts_tensor rows_of(const phi::SelectedRows& grad) {
  return host_vector(grad.rows().data(), grad.rows().size(), TS_INT64);
}

// The views of a step's gradients, of which a sparse one shows its values.
class GradientViews {
 public:
  explicit GradientViews(const Tensors& grads) {
    items_.reserve(grads.size());
    for (const Tensor& grad : grads) {
      const phi::SelectedRows* own = selected_rows(grad.impl().get());
      if (own) sparse.push_back({int64_t(items_.size()), rows_of(*own)});
      items_.push_back(own ? view(own->value()) : view(grad));
    }
  }
  operator ts_list() const { return {items_.data(), static_cast<int64_t>(items_.size())}; }

  std::vector<ts_sparse> sparse;

 private:
  std::vector<ts_tensor> items_;
};

// A workspace for one call. Paddle reuses its memory only for later work on the same stream.
class Scratch {
 public:
  Scratch(const Tensor& beside, void* stream, int64_t words) : words_(words) {
    const phi::Stream own(reinterpret_cast<phi::StreamId>(stream));
    memory_ = beside.is_gpu() ? phi::memory_utils::AllocShared(beside.place(), 8 * words, own)
                              : phi::memory_utils::AllocShared(beside.place(), 8 * words);
    device_ = view(beside).device;
  }
  operator ts_tensor() const { return {memory_->ptr(), words_, nullptr, 0, TS_INT64, device_, 1}; }

 private:
  std::shared_ptr<phi::Allocation> memory_;
  int64_t words_;
  int32_t device_;
};

}  // namespace
