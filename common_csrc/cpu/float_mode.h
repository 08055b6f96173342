// Puts this thread in the default IEEE mode for a while: round to nearest, subnormals kept, no
// traps. Frameworks and other libraries may have turned on flush-to-zero.
#pragma once

#include <stdint.h>

#if defined(__x86_64__)
#include <xmmintrin.h>
#elif !defined(__aarch64__)
#include <fenv.h>
#endif

namespace twinstep {

class DefaultFloatMode {
 public:
  DefaultFloatMode(const DefaultFloatMode&) = delete;
#if defined(__x86_64__)
  DefaultFloatMode() : saved_(_mm_getcsr()) { _mm_setcsr(0x1f80); }
  ~DefaultFloatMode() { _mm_setcsr(saved_); }

 private:
  unsigned saved_;
#elif defined(__aarch64__)
  DefaultFloatMode() { asm volatile("mrs %0, fpcr\n\tmsr fpcr, xzr" : "=r"(saved_) : : "memory"); }
  ~DefaultFloatMode() { asm volatile("msr fpcr, %0" : : "r"(saved_) : "memory"); }

 private:
  uint64_t saved_;
#else
  DefaultFloatMode() {
    fegetenv(&saved_);
    fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatMode() { fesetenv(&saved_); }

 private:
  fenv_t saved_;
#endif
};

}  // namespace twinstep
