// What every operator does around its call of the C ABI: reads its numbers and translates errors.
#pragma once

#include <dlfcn.h>

#include "tensors.h"

namespace {

// `double` attributes do not work in static programs, so doubles come as bit patterns.
// Each operator's numbers end with the thread count and the stream.
using Numbers = std::vector<int64_t>;
constexpr int64_t kAskPaddleForStream = -1;

double as_double(int64_t bits) {
  double value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

// A static program would freeze a stream given as an attribute. Tensor::stream() exists only in GPU
// builds, and its declaration needs CUDA's headers, so it is found at run time.
void* stream_of(const Tensor& t) {
  using Getter = void* (*)(const Tensor*);
  static const Getter get = [] {
    Dl_info self;
    const bool found = dladdr(reinterpret_cast<void*>(&as_double), &self) != 0;
    void* library = found ? dlopen(self.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : nullptr;
    return reinterpret_cast<Getter>(library ? dlsym(library, "_ZNK6paddle6Tensor6streamEv")
                                            : nullptr);
  }();
  if (get == nullptr) throw std::runtime_error("this Paddle does not export Tensor::stream()");
  return get(&t);
}

// The numbers of one call, checked for their count.
class Call {
 public:
  Call(const Tensor& first, const Numbers& numbers, size_t own) : first_(first), numbers_(numbers) {
    if (numbers.size() != own + 2) throw std::invalid_argument("wrong count of numbers");
  }

  ts_context context() const {
    const int64_t stream = numbers_.back();
    const bool ask = stream == kAskPaddleForStream && first_.is_gpu();
    return {ask ? stream_of(first_) : reinterpret_cast<void*>(stream),
            static_cast<int32_t>(numbers_.end()[-2]), nullptr};
  }

  // The last of a multi-tensor operator's own numbers.
  int32_t phases() const { return static_cast<int32_t>(numbers_.end()[-3]); }

  // The number before the phases is the alarm's time, in an operator that takes an alarm.
  ts_pass pass(ts_list grads, const Tensor& sums, const Tensor& norms,
               const OptionalTensor& alarm = {}) const {
    return {context(),   view(first_), grads,       view(sums),
            view(norms), phases(),     view(alarm), alarm ? numbers_.end()[-4] : 0};
  }

 private:
  const Tensor& first_;
  const Numbers& numbers_;
};

void check(ts_status status) {
  if (status == TS_REFUSED) throw std::invalid_argument(ts_last_error());
  if (status != TS_OK) throw std::runtime_error(ts_last_error());
}

// Any exception but Paddle's own would abort the process. Python gets an OSError, and reads the
// error's real type between the tags.
template <class Body>
void catching(Body body) {
  try {
    body();
  } catch (const std::invalid_argument& error) {
    PD_THROW("<refused>twinstep: ", error.what(), "</refused>");
  } catch (const std::exception& error) {
    PD_THROW("<failed>twinstep: ", error.what(), "</failed>");
  }
}

// The dynamic and the static clip have the same numbers.
void clip(const Tensor& workspace, ts_list grads, const Tensor& sums, const Tensor& norms,
          const OptionalTensor& alarm, const Numbers& numbers) {
  const ts_pass pass = Call(workspace, numbers, 6).pass(grads, sums, norms, alarm);
  check(ts_clip(&pass, as_double(numbers[0]), as_double(numbers[1]), as_double(numbers[2]),
                numbers[3] != 0));
}

}  // namespace
