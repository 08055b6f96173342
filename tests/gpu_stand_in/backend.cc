// Takes the place of twinstep's CUDA back end. It checks the device, stream and memory of each
// call, and leaves the arithmetic to the CPU's back end. The emulator tests the CUDA source.
#include <memory>

#include "gpus.h"
#include "step/average_job.h"
#include "step/sparse_job.h"

using namespace stand_in;
using namespace twinstep;

namespace {

const Backend* cpu;
int64_t calls = 0;

// A launch copies its arguments, and so a graph outlives the host's arrays.
template <class Item>
std::shared_ptr<void> keep(const Item*& items, int64_t count) {
  const auto copy = std::make_shared<std::vector<Item>>(items, items + count);
  items = copy->data();
  return copy;
}

template <class Argument>
void launch(void (Backend::*method)(Place, const Argument&) const, Place place,
            const Argument& argument, const void* memory, const int64_t* notice = nullptr,
            std::vector<std::shared_ptr<void>> kept = {}) {
  ++calls;
  Stream* stream = paddle_stream(place.device);
  if (place.context.stream != stream) {
    fault("twinstep did not get Paddle's current stream of GPU " + std::to_string(place.device));
  }
  if (gpu_of(memory) != place.device) fault("twinstep got memory that is not on its GPU");
  if (notice && !is_pinned(notice)) fault("twinstep got a host flag that is not pinned");
  stream->submit([method, place, argument, kept] {
    const OnGpu on(place.device);
    (cpu->*method)(place, argument);
  });
}

class CheckedMemory final : public PinnedMemory {
  void* allocate(int, int64_t bytes) const override {
    return bytes > int64_t{1} << 32 ? nullptr : allocate_pinned(bytes);
  }
  void release(int device, void*) const override { wait(device); }
  void wait(int) const override {
    host_wait("twinstep's wait");
    finish_all_streams();
  }
  void* reach(int, void* memory, int64_t) const override {
    return is_pinned(memory) ? memory : nullptr;
  }
};

class CheckedBackend final : public Backend {
  void run(Place place, const Job& given) const override {
    Job job = given;
    const auto entries = keep(job.entries, job.entry_count), rows = keep(job.rows, job.row_count);
    launch(&Backend::run, place, job, job.table, job.notice, {entries, rows});
  }

  void update_scale(Place place, const ScaleUpdate& update) const override {
    launch(&Backend::update_scale, place, update, update.state, update.notice);
  }

  void merge(Place place, const Merge& merge) const override {
    if (merge.count != 0 && gpu_of(merge.rows) != place.device)
      fault("row numbers are not on the GPU");
    launch(&Backend::merge, place, merge, merge.kept);
  }

  void write(Place place, const Write& given) const override {
    Write write = given;
    const auto values = keep(write.values, write.rows * write.width);
    launch(&Backend::write, place, write, write.target, nullptr, {values});
  }

  void repack(Place place, const Repack& job) const override {
    launch(&Backend::repack, place, job, job.packed);
  }

  void average(Place place, const Average& given) const override {
    Average average = given;
    const auto entries = keep(average.job.entries, average.job.entry_count);
    const auto decays = keep(average.decays, average.decay_count);
    launch(&Backend::average, place, average, average.state, average.notice, {entries, decays});
  }

  void narrow(Place place, const Narrowing& job) const override {
    launch(&Backend::narrow, place, job, job.narrow);
  }

  void mix(Place place, const Mix& mix) const override {
    launch(&Backend::mix, place, mix, mix.values);
  }

  const PinnedMemory* pinned_memory() const override {
    static const CheckedMemory memory;
    return &memory;
  }

  void fp8_cast(Place place, const Fp8Cast& cast) const override {
    launch(&Backend::fp8_cast, place, cast, cast.scale ? cast.scale : cast.values);
  }

  void fp8_collect(Place place, const Fp8Collect& given) const override {
    Fp8Collect collect = given;
    const auto records = keep(collect.records, collect.count);
    launch(&Backend::fp8_collect, place, collect, collect.amaxes, nullptr, {records});
  }

  void fp8_update(Place place, const Fp8Update& given) const override {
    Fp8Update update = given;
    const auto quantizers = keep(update.quantizers, update.count);
    launch(&Backend::fp8_update, place, update, update.amaxes, nullptr, {quantizers});
  }
};

}  // namespace

extern "C" {

void use_cpu_backend(const Backend& (*cpu_backend)()) { cpu = &cpu_backend(); }

const Backend* checked_backend() {
  static const CheckedBackend backend;
  return &backend;
}

int64_t count_twinstep_calls() { return calls; }
}
