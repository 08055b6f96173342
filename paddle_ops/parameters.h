// Shows parameters and their gradients to the C ABI, from weak handles to the parameters. Paddle
// takes over a microsecond to pass each tensor of a list, and as long to give Python a gradient.
#pragma once

#include "sparse.h"

// libpaddle exports this, but the wheel lacks its header.
namespace egr {
struct EagerUtils {
  static paddle::Tensor* mutable_grad(const paddle::Tensor& target);
};
}  // namespace egr

namespace {

struct Parameter {
  Weak contents;
  std::weak_ptr<paddle::AbstractAutogradMeta> autograd;
  const phi::TensorBase* address;  // only for prefetching
  const void* autograd_address;

  explicit Parameter(const Tensor& t)
      : contents(t.impl()),
        autograd(t.mutable_autograd_meta()),
        address(t.impl().get()),
        autograd_address(t.get_autograd_meta()) {}
};

// The views of the held parameters' gradients, or of the parameters themselves. A parameter without
// a gradient adds no view of one.
template <bool OfGradients>
class HeldViews {
 public:
  explicit HeldViews(const Tensors& keys) {
    for (const Tensor& key : keys) {
      const auto params = Held<Parameter>::under(key, "parameters must come from hold_parameters");
      for (const Parameter& param : *params) {
        OfGradients ? __builtin_prefetch(param.autograd_address) : prefetch(param.address);
      }
      contents_.reserve(contents_.size() + params->size());
      for (const Parameter& param : *params) keep(param);
    }
    memory_.reserve(contents_.size());
    items_.reserve(contents_.size());
    for (auto& contents : contents_) {
      const bool is_dense = phi::DenseTensor::classof(contents.get());
      const auto* own = OfGradients && !is_dense ? selected_rows(contents.get()) : nullptr;
      if (!is_dense && own == nullptr) throw std::invalid_argument("a tensor is not dense");
      const auto& dense = own ? own->value() : static_cast<const phi::DenseTensor&>(*contents);
      if (OfGradients && Protected::memory_of(dense) == nullptr) {  // It has been cleared.
        contents = nullptr;
        continue;
      }
      // Paddle's versions differ on whether that counts as a gradient, so Python must say.
      if (own && own->rows().empty()) throw std::invalid_argument("a gradient has no rows");
      if (own) sparse.push_back({int64_t(items_.size()), rows_of(*own)});
      memory_.push_back(Protected::memory_of(dense));
      items_.emplace_back(view(dense)).contiguous = is_row_major(dense.meta());
    }
  }
  operator ts_list() const { return {items_.data(), static_cast<int64_t>(items_.size())}; }

  std::vector<ts_sparse> sparse;  // the gradients whose views show only their values

  void mark_written() {
    for (const auto& contents : contents_) {
      if (contents != nullptr) scratch_.set_impl(contents), scratch_.bump_inplace_version();
    }
  }

 private:
  void keep(const Parameter& param) {
    if constexpr (OfGradients) {
      scratch_.set_autograd_meta(param.autograd.lock());
      const Tensor* grad = egr::EagerUtils::mutable_grad(scratch_);
      if (grad == nullptr) throw std::invalid_argument("a parameter has gone");
      if (grad->impl() != nullptr) prefetch(contents_.emplace_back(grad->impl()).get());
    } else if (contents_.emplace_back(param.contents.lock()) == nullptr) {
      throw std::invalid_argument("a parameter has gone");
    }
  }

  // Paddle has not made contiguous copies of these.
  static bool is_row_major(const phi::DenseTensorMeta& meta) {
    if (meta.dims.size() > 0 && meta.strides.size() != meta.dims.size()) return false;
    int64_t stride = 1;
    for (int axis = meta.dims.size() - 1; axis >= 0; stride *= meta.dims[axis--]) {
      if (meta.dims[axis] != 1 && meta.strides[axis] != stride) return false;
    }
    return true;
  }

  Tensor scratch_;  // for the calls that Paddle offers only on a Tensor
  // These keep all alive, in case another thread clears a gradient during the call.
  std::vector<std::shared_ptr<phi::TensorBase>> contents_;
  std::vector<std::shared_ptr<phi::Allocation>> memory_;
  std::vector<ts_tensor> items_;
};

}  // namespace
