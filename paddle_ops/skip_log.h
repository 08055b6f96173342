// Tells the user of the steps that a static program skips. No Python runs between its steps, so
// this does what core/stability/skips.py does for a dynamic one, and on a GPU as late.
#pragma once

#include <unistd.h>

#include <cinttypes>
#include <cstdio>
#include <string>
#include <utility>

#include "tensors.h"

namespace {

class SkipLog {
 public:
  // A program's operator gets no state of its own, so each log lasts as long as the process.
  static SkipLog& under(int64_t key, int32_t device) {
    static std::map<std::pair<int64_t, int32_t>, SkipLog> logs;
    const std::lock_guard lock(mutex_);
    return logs.try_emplace({key, device}, device).first->second;
  }

  explicit SkipLog(int32_t device) {
    if (device < 0) return;
    if (ts_pin(device, sizeof on_host_, &memory_) != TS_OK)
      throw std::runtime_error(ts_last_error());
    if (memory_ == nullptr) throw std::runtime_error("there is no pinned memory left");
  }

  // It does not read the log, since CUDA may have ended.
  ~SkipLog() {
    if (unexpected_[0] + unexpected_[1] == 0 || getpid() != process_) return;
    std::fprintf(stderr, "twinstep: an optimizer skipped %" PRId64 " of %" PRId64 " steps\n", read_,
                 steps_);
  }

  ts_tensor notice() const { return host_vector(memory_, sizeof on_host_ / 8, TS_INT64); }

  // Prints the 1st, 4th, 16th ... skip of each kind. It leaves out the runs of overflows by which a
  // loss scale finds its level: a long one at the start, and a short one each time that the scale
  // has grown.
  void report(const std::vector<std::string>& names, bool is_scaled) {
    const std::lock_guard lock(mutex_);
    const volatile ts_skip_log& log = *static_cast<ts_skip_log*>(memory_);
    steps_ = log.steps;
    while (read_ < log.skips) {
      const int64_t word = log.ring[read_++ % TS_SKIP_RING], step = word >> (TS_SKIP_SLOT_BITS + 1);
      const bool is_spike = word >> TS_SKIP_SLOT_BITS & 1;
      run_ = step - std::exchange(last_, step) > kCleanStepsToSettle ? 1 : run_ + 1;
      const int64_t expected = step - read_ < kCleanStepsToSettle ? 49 : 4;
      if (is_scaled && !is_spike && run_ <= expected) continue;
      if (++unexpected_[is_spike] < next_report_[is_spike]) continue;
      next_report_[is_spike] *= 4;
      const size_t slot = (word & ((1 << TS_SKIP_SLOT_BITS) - 1)) - 1;
      const std::string culprit = slot < names.size() ? " (" + names[slot] + ")" : "";
      std::fprintf(stderr,
                   "twinstep: optimizer step %" PRId64 " was skipped, because %s%s. So far %" PRId64
                   " of %" PRId64 " steps have been skipped.\n",
                   step,
                   is_spike ? "the norm of its gradients was a spike" : "a gradient was not finite",
                   culprit.c_str(), read_, step);
    }
  }

 private:
  static constexpr int64_t kCleanStepsToSettle = 10;
  static inline std::mutex mutex_;
  ts_skip_log on_host_{};
  void* memory_ = &on_host_;
  const pid_t process_ = getpid();
  int64_t steps_ = 0, read_ = 0, last_ = 0, run_ = 0;
  int64_t unexpected_[2] = {}, next_report_[2] = {1, 1};  // of overflows and of spikes
};

}  // namespace
