// Norms and the clip factor.
//
// The order of every sum is fixed on logical indices, so no back end can change it. Values are laid
// out in rows; each column is summed from top to bottom; then the right half of the columns is
// added to the left half until one is left. That is done to the elements of a tile (rows of
// kRowBytes), to the tile sums of a tensor and to the sums of all tensors (rows of kListColumns).
#pragma once

#include "lanes.h"

namespace twinstep {

constexpr int64_t kTile = 4096;
constexpr int kRowBytes = 512;  // a warp of 16-byte loads
constexpr int kListColumns = 256;

TS_INLINE constexpr int64_t tiles_in(int64_t numel) { return (numel + kTile - 1) / kTile; }

// The square of a float32 is exact in float64 and cannot overflow a sum. So a sum is finite exactly
// when all of its gradients are, and the norm is the overflow check.
struct L2Norm {
  template <class T>
  TS_INLINE T term(T x) const {
    return x * x;
  }
  template <class T>
  TS_INLINE T combine(T a, T b) const {
    return a + b;
  }
  TS_INLINE double finish(double sum) const { return sqrt(sum); }
};

// Any other order. It is a type of its own so that `pow` stays out of the optimizer's kernels.
struct OtherNorm {
  double p;

  TS_INLINE bool is_max() const { return !is_finite(p); }
  TS_INLINE double term(double x) const { return is_max() || p == 1 ? fabs(x) : pow(fabs(x), p); }
  TS_INLINE double combine(double a, double b) const {
    return is_max() ? (b != b ? b : at_least(a, b)) : a + b;
  }
  TS_INLINE double finish(double sum) const { return is_max() || p == 1 ? sum : pow(sum, 1 / p); }
};

template <class Visitor>
void with_norm(double p, Visitor visit) {
  if (p == 2) {
    visit(L2Norm{});
  } else {
    visit(OtherNorm{p});
  }
}

// min(1, limit / (norm + eps)), and 1 for 0/0 or an infinite limit.
TS_INLINE double clip_factor(double norm, double limit, double eps) {
  return norm + eps > limit ? limit / (norm + eps) : 1;
}

}  // namespace twinstep
