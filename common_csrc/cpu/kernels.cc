// Vector loops over math/. The build compiles this file once for each instruction set, with
// TS_KERNELS naming the table and TS_VECTOR_BYTES giving the width.
#include "kernels.h"

#include "../step_element.h"
#include "vector.h"

#define TS_INLINE_LAMBDA __attribute__((always_inline))

namespace twinstep {
namespace {

// body(i, count) for each vector of the range. `count` is a constant for all but the last.
template <class L, class Body>
TS_INLINE void for_each_vector(int64_t begin, int64_t end, Body body) {
  int64_t i = begin;
  for (; i + L::kLanes <= end; i += L::kLanes) body(i, L::kLanes);
  if (i < end) body(i, static_cast<int>(end - i));
}

template <class Norm>
TS_INLINE Doubles combine_lanes(Norm norm, Doubles a, Doubles b) {
  for (int i = 0; i < kDoubleLanes; ++i) a[i] = norm.combine(a[i], b[i]);
  return a;
}

TS_INLINE Doubles combine_lanes(L2Norm norm, Doubles a, Doubles b) { return norm.combine(a, b); }

template <class Norm>
TS_INLINE Doubles term_lanes(Norm norm, Doubles x) {
  for (int i = 0; i < kDoubleLanes; ++i) x[i] = norm.term(x[i]);
  return x;
}

TS_INLINE Doubles term_lanes(L2Norm norm, Doubles x) { return norm.term(x); }

template <class Dtype, class Norm>
double measure_tile(const void* grad, int64_t begin, int64_t end, double inverse_scale, Norm norm) {
  using L = typename Dtype::template Choose<Vector>;
  constexpr int kColumns = kRowBytes / Dtype::bytes, kParts = L::kLanes / kDoubleLanes;
  constexpr int kRowsAtOnce = 4;  // the column sums outnumber the registers; store them less often
  constexpr int kPrefetchBytes = 4096;
  const auto inverse = splat<L>(inverse_scale);

  Doubles columns[kColumns / kDoubleLanes] = {};
  const auto add = [&](int64_t i, int count, int rows) TS_INLINE_LAMBDA {
    Doubles* sums = columns + static_cast<uint64_t>(i - begin) % kColumns / kDoubleLanes;
    Doubles held[kParts];
    for (int part = 0; part < kParts; ++part) held[part] = sums[part];
    for (int row = 0; row < rows; ++row) {
      const auto bits = L::load(grad, i + row * kColumns, Dtype::bytes, count);
      const auto u = unscaled<L>(bits, Dtype::value, inverse);
      for (int part = 0; part < kParts; ++part) {
        held[part] = combine_lanes(norm, held[part], term_lanes(norm, to_doubles(u, part)));
      }
    }
    for (int part = 0; part < kParts; ++part) sums[part] = held[part];
  };
  int64_t next = begin;
  for (; next + kRowsAtOnce * kColumns <= end; next += kRowsAtOnce * kColumns) {
    for (int i = 0; i < kColumns; i += L::kLanes) {
      // The hardware prefetcher does not follow this zigzag.
      const uintptr_t ahead = reinterpret_cast<uintptr_t>(grad) +
                              (next + i * kRowsAtOnce) * Dtype::bytes + kPrefetchBytes;
      for (int byte = 0; byte < kRowsAtOnce * L::kLanes * Dtype::bytes; byte += 64) {
        __builtin_prefetch(reinterpret_cast<const void*>(ahead + byte));
      }
      add(next + i, L::kLanes, kRowsAtOnce);
    }
  }
  for_each_vector<L>(next, end, [&](int64_t i, int count) TS_INLINE_LAMBDA { add(i, count, 1); });

  for (int half = kColumns / kDoubleLanes / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) columns[i] = combine_lanes(norm, columns[i], columns[i + half]);
  }
  Doubles last = columns[0];
  for (int half = kDoubleLanes / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) last[i] = norm.combine(last[i], last[i + half]);
  }
  return last[0];
}

double measure(const Entry& e, int64_t begin, int64_t end, double inverse_scale, double norm_type) {
  double sum;
  with_norm(norm_type, [&](auto norm) {
    sum = visit_dtype(e.format.grad, [&](auto dtype) {
      return measure_tile<decltype(dtype)>(e.grad, begin, end, inverse_scale, norm);
    });
  });
  return sum;
}

template <class Dtype>
void scale_range(void* grad, int64_t begin, int64_t end, double factor) {
  using L = typename Dtype::template Choose<Vector>;
  const auto factors = splat<L>(factor);
  for_each_vector<L>(begin, end, [&](int64_t i, int count) TS_INLINE_LAMBDA {
    const auto bits = L::load(grad, i, Dtype::bytes, count);
    L::store(grad, i, Dtype::bytes, count, scaled_bits<L>(bits, Dtype::value, factors));
  });
}

void scale(const Entry& e, int64_t begin, int64_t end, double factor) {
  visit_dtype(e.format.grad,
              [&](auto dtype) { scale_range<decltype(dtype)>(e.grad, begin, end, factor); });
}

// The entry comes by value, so that the compiler knows that no store changes it.
template <class L, class F>
void adam_range(const Entry e, F format, int64_t begin, int64_t end, const Decision& decision) {
  using Bits = typename L::Bits;
  using Real = typename L::Real;
  const Stepper<L> stepper(decision);
  const int weight = size_of(format.weight), moment = size_of(format.moments);
  const int grad = size_of(format.grad), master = master_bytes(format.master);
  void *m = e.moment(0, moment), *v = e.moment(1, moment), *v_max = e.moment(2, moment);
  Bits lane{};
  for (int i = 0; i < L::kLanes; ++i) lane[i] = e.origin + i;

  const auto advance = [&](int64_t i, int count) TS_INLINE_LAMBDA {
    Stored<Bits> s{L::load(e.weight, i, weight, count),
                   master ? L::load(e.master, i, master, count) : Bits{},
                   L::load(m, i, moment, count), L::load(v, i, moment, count),
                   format.amsgrad ? L::load(v_max, i, moment, count) : Bits{}};
    const auto g = stepper.gradient(L::load(e.grad, i, grad, count), format.grad);
    const auto pending = stepper.advance(s, g, format, lane + static_cast<uint32_t>(i));
    L::store(m, i, moment, count, s.m);
    L::store(v, i, moment, count, s.v);
    if (format.amsgrad) L::store(v_max, i, moment, count, s.v_max);
    return pending;
  };
  const auto finish = [&](int64_t i, int count, Real old, Real update) TS_INLINE_LAMBDA {
    Stored<Bits> s{};
    stepper.finish(s, old, update, format, lane + static_cast<uint32_t>(i));
    L::store(e.weight, i, weight, count, s.weight);
    if (master) L::store(e.master, i, master, count, s.master);
  };

  // One vector's chain of dependent instructions is longer than a core can look ahead. So each turn
  // of the loop does the three stages for three different vectors.
  constexpr int kLanes = L::kLanes;
  int64_t i = begin;
  if (end - begin >= 2 * kLanes) {
    Pending<Real> pending = advance(i, kLanes);
    Real old = pending.weight, update = stepper.update(pending);
    pending = advance(i + kLanes, kLanes);
    for (; i + 3 * kLanes <= end; i += kLanes) {
      const Real next_update = stepper.update(pending), next_old = pending.weight;
      pending = advance(i + 2 * kLanes, kLanes);
      finish(i, kLanes, old, update);
      old = next_old;
      update = next_update;
    }
    finish(i, kLanes, old, update);
    finish(i + kLanes, kLanes, pending.weight, stepper.update(pending));
    i += 2 * kLanes;
  }
  for (; i < end; i += kLanes) {
    const int count = static_cast<int>(at_most<int64_t>(end - i, kLanes));
    const Pending<Real> pending = advance(i, count);
    finish(i, count, pending.weight, stepper.update(pending));
  }
}

void adam_entry(const Entry& e, int64_t begin, int64_t end, const Decision& decision) {
  if (mixes_float64(e.format)) {
    for (int64_t i = begin; i < end; ++i) step_element(e, decision, i);
  } else if (e.format.weight == TS_FLOAT64) {
    adam_range<Vector<double>>(e, e.format, begin, end, decision);
  } else {
    const auto run = [&](auto format) {
      adam_range<Vector<float>>(e, format, begin, end, decision);
    };
    if (!CommonFormats::visit(e.format, run)) run(e.format);
  }
}

TS_INLINE float amax_of_lanes(Floats lanes) {
  float amax = 0;
  for (int i = 0; i < kFloatLanes; ++i) amax = at_least(amax, lanes[i]);
  return amax;
}

template <class Dtype, class F>
float fp8_cast_range(const Fp8Cast cast, int64_t begin, int64_t end) {
  using L = Vector<float>;
  const Floats scale = splat<L>(*cast.scale);
  Floats amax{};
  if (cast.quantizes()) {
    for_each_vector<L>(begin, end, [&](int64_t i, int count) TS_INLINE_LAMBDA {
      const Floats x = decode<L>(L::load(cast.values, i, Dtype::bytes, count), Dtype::value);
      amax = raise_amax<L>(amax, x);
      L::store_bytes(cast.codes + i, count, to_fp8<L, F>(x, scale));
    });
  } else {
    for_each_vector<L>(begin, end, [&](int64_t i, int count) TS_INLINE_LAMBDA {
      const Floats x = from_fp8<L, F>(L::load_bytes(cast.codes + i, count), scale);
      L::store(cast.values, i, Dtype::bytes, count, encode<L>(x, Dtype::value));
    });
  }
  return amax_of_lanes(amax);
}

float fp8_cast(const Fp8Cast& cast, int64_t begin, int64_t end) {
  return visit_fp8(cast.dtype, cast.format, [&](auto dtype, auto format) {
    return fp8_cast_range<decltype(dtype), decltype(format)>(cast, begin, end);
  });
}

float roll_history(float* history, int64_t length) {
  using L = Vector<float>;
  Floats amax{};
  for_each_vector<L>(1, length, [&](int64_t i, int count) TS_INLINE_LAMBDA {
    const Words rows = L::load(history, i, 4, count);
    amax = raise_amax<L>(amax, bit_cast<Floats>(rows));
    L::store(history, i - 1, 4, count, rows);
  });
  return amax_of_lanes(amax);
}

}  // namespace

const Kernels TS_KERNELS = {measure, scale, adam_entry, fp8_cast, roll_history};

}  // namespace twinstep
