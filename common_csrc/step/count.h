// Counts one parameter's steps, in the tensors that its framework keeps for that.
//
// torch keeps a count. Paddle keeps each beta to the power of the next step, which is less exact.
// Our Paddle optimizers keep both, and behind the count a checksum of the powers as they left them.
// The count decides while the checksum fits. Once a program has written the powers, those decide.
// A static program has only stock's variables, so there the count is found again from the powers.
#pragma once

#include "job.h"

namespace twinstep {

// Shifts a CRC-32 by 32 bits. That is linear, so each bit adds a constant, and none waits for
// another.
template <int Bit = 31, uint32_t Constant = 0xedb88320u>
TS_INLINE uint32_t shift_crc(uint32_t crc) {
  const uint32_t own = (0u - (crc >> Bit & 1)) & Constant;
  if constexpr (Bit > 0) {
    return own ^ shift_crc<Bit - 1, (Constant >> 1) ^ (Constant & 1 ? 0xedb88320u : 0)>(crc);
  } else {
    return own;
  }
}

// The CRC-32 of zlib, over the bytes of both powers. It reads them as the type that they are
// written as, or a compiler could move the read before the write.
template <class T>
TS_INLINE int64_t checksum_of_powers(const Entry& e) {
  using Bits = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
  uint32_t crc = 0xffffffffu;
  for (const void* power : e.powers) {
    const uint64_t bits = bit_cast<Bits>(*static_cast<const T*>(power));
    crc = shift_crc(crc ^ static_cast<uint32_t>(bits));
    if (sizeof(T) == 8) crc = shift_crc(crc ^ static_cast<uint32_t>(bits >> 32));
  }
  return crc ^ 0xffffffffu;
}

template <class T>
TS_INLINE Age add_one(void* cell) {
  const T count = ++*static_cast<T*>(cell);
  if (!(count > 0 && count < T(int64_t{1} << 62))) return {0, false, {}, 0};
  const int64_t whole = static_cast<int64_t>(count);
  return {whole, false, {}, static_cast<double>(count - static_cast<T>(whole))};
}

// The largest exponent that leaves the power of `base` above `bound`, to within rounding.
TS_INLINE int64_t last_exponent_above(double base, double bound) {
  int64_t exponent = 0;
  for (double power = 1; base < 1 && power * base > bound;) {
    double factor = base;
    int64_t stride = 1;
    for (; power * (factor * factor) > bound; stride *= 2) factor *= factor;
    power *= factor, exponent += stride;
  }
  return exponent;
}

// Sets the age to the step for which advance_powers leaves exactly these powers, if there is one.
// Powers below 2^-100 are not searched, since they vanish beside 1 whatever the count.
template <class T>
TS_INLINE bool find_step_in_powers(const Entry& e, const double* betas, Age& age) {
  const T first = *static_cast<T*>(e.powers[0]), second = *static_cast<T*>(e.powers[1]);
  const T beta1 = static_cast<T>(betas[0]), beta2 = static_cast<T>(betas[1]);
  const double power = beta1 > beta2 ? first : second;
  if (!(power > 0x1p-100)) return false;
  const int64_t last = last_exponent_above(beta1 > beta2 ? beta1 : beta2, power);
  for (int64_t step = last + 1; step >= last && step > 0; --step) {
    if (static_cast<T>(integer_power(beta1, step)) == first &&
        static_cast<T>(integer_power(beta2, step)) == second) {
      return age.step = step, true;
    }
  }
  return false;
}

template <class T>
TS_INLINE void advance_powers(const Entry& e, const double* betas, Age& age) {
  int64_t* checksum = e.step == nullptr ? nullptr : static_cast<int64_t*>(e.step) + 1;
  const bool is_in_powers = checksum == nullptr && e.step_dtype != TS_ABSENT;
  age.has_powers = is_in_powers ? !find_step_in_powers<T>(e, betas, age)
                                : checksum == nullptr || *checksum != checksum_of_powers<T>(e);
  for (int i = 0; i < 2; ++i) {
    T& power = *static_cast<T*>(e.powers[i]);
    const T beta = static_cast<T>(betas[i]);
    age.powers[i] = power;
    power = age.has_powers ? power * beta : static_cast<T>(integer_power(beta, age.step + 1));
  }
  // No powers have the checksum -1. The old one would fit again if the old powers came back.
  if (checksum != nullptr) *checksum = age.has_powers ? -1 : checksum_of_powers<T>(e);
}

// The age that count_step has returned in this step, as far as random bits need it.
TS_INLINE Age counted_age(const Entry& e) {
  const double count = Cell{e.step, static_cast<int32_t>(e.step_dtype)}.value_or(2);
  return {count > 0 && count < 0x1p62 ? static_cast<int64_t>(count) : 0, false, {}, 0};
}

// Counts the step that is being taken. A parameter without a count is past its first step.
TS_INLINE Age count_step(const Entry& e, const ts_settings& s) {
  Age age{2, false, {}, 0};
  if (e.step != nullptr) {
    age = e.step_dtype == TS_FLOAT32   ? add_one<float>(e.step)
          : e.step_dtype == TS_FLOAT64 ? add_one<double>(e.step)
                                       : add_one<int64_t>(e.step);
  }
  if (e.powers[0] == nullptr) return age;
  e.format.weight == TS_FLOAT64 ? advance_powers<double>(e, s.own, age)
                                : advance_powers<float>(e, s.own, age);
  return age;
}

}  // namespace twinstep
