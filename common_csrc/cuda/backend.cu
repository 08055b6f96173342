// The CUDA back end. A step is four launches (table, measure, decide, update) and the scaler's one.
//
// Every call uploads its whole table again. So nothing is cached on the device, and a replayed
// graph and an eager step cannot mislead each other.
#include <vector>

#include "decide.cuh"
#include "fp8/launch.cuh"
#include "pinned.h"
#include "update_packed.cuh"
#include "upload.cuh"

namespace twinstep {

__global__ void update_scale_kernel(ScaleUpdate update) {
  update_loss_scale(*update.state, *update.scale, update.notice);
}

namespace {

// Returns the job as the kernels see it. Its rows are null if they fit in a Payload.
Job upload_table(const Launcher& launcher, Job job) {
  const int64_t entry_bytes = job.entry_count * sizeof(Entry);
  int64_t row_bytes = job.row_count * sizeof(Row);
  if (row_bytes <= launcher.payload_limit()) row_bytes = 0;

  thread_local std::vector<uint64_t> words;
  words.assign((kTablePrefix + entry_bytes + row_bytes) / 8, 0);
  char* host = reinterpret_cast<char*>(words.data()) + kTablePrefix;
  if (entry_bytes) memcpy(host, job.entries, entry_bytes);
  if (row_bytes) memcpy(host + entry_bytes, job.rows, row_bytes);
  const int64_t size = words.size();
  upload(launcher, {static_cast<uint64_t*>(job.table), words.data(), 1, size, size});

  const char* device = static_cast<const char*>(job.table) + kTablePrefix;
  job.entries = reinterpret_cast<const Entry*>(device);
  job.rows = row_bytes ? reinterpret_cast<const Row*>(device + entry_bytes) : nullptr;
  job.notice = launcher.mapped(job.notice);
  return job;
}

class CudaBackend final : public Backend {
  void run(Place place, const Job& on_host) const override {
    const Launcher launcher(place);
    const Job job = upload_table(launcher, on_host);
    const int64_t tile_blocks = blocks_for(job.tile_count, kTileThreads);

    with_norm(job.norm_type, [&](auto norm) {
      using Norm = decltype(norm);
      int64_t decide_blocks = 1;
      if (job.runs(TS_MEASURE)) {
        launcher.launch("launch the measure kernel", measure_kernel<Norm>, tile_blocks,
                        kTileThreads, job, norm);
        decide_blocks = blocks_for(job.entry_count, kDecideThreads);
      }
      with_payload(on_host.rows, job.rows ? 0 : job.row_count * sizeof(Row), [&](const auto& rows) {
        launcher.launch("launch the decide kernel",
                        decide_kernel<Norm, std::decay_t<decltype(rows)>>, decide_blocks,
                        kDecideThreads, job, norm, rows);
      });
    });
    if (!job.runs(TS_APPLY)) return;
    if (job.updates()) {
      const int64_t packed = std::count_if(on_host.entries, on_host.entries + job.entry_count,
                                           [](const Entry& e) { return is_packed(e.format); });
      const auto launch = [&](auto kernel) {
        launcher.launch("launch the update kernel", kernel, tile_blocks, kTileThreads, job);
      };
      Rules::visit(job.rule, [&](auto rule) {
        using Rule = decltype(rule);
        if (packed > 0) launch(update_packed_kernel_for<Rule>(on_host));
        if (packed == 0 || packed < job.entry_count) launch(update_kernel_for<Rule>(on_host));
      });
    } else if (job.action == Action::kClip ||
               std::any_of(on_host.entries, on_host.entries + job.entry_count,
                           [](const Entry& e) { return e.written; })) {
      launcher.launch("launch the clip kernel", clip_kernel, tile_blocks, kTileThreads, job);
    }
  }

  void update_scale(Place place, const ScaleUpdate& update) const override {
    const Launcher launcher(place);
    launcher.launch("launch the loss-scale kernel", update_scale_kernel, 1, 1,
                    ScaleUpdate{update.state, update.scale, launcher.mapped(update.notice)});
  }

  void write(Place place, const Write& write) const override { upload(Launcher(place), write); }

  void repack(Place place, const Repack& job) const override {
    const Launcher launcher(place);
    Rules::visit(job.rule, [&](auto rule) {
      launcher.launch("launch the packing kernel", repack_kernel<decltype(rule)>,
                      blocks_for(packed_rows_in(job.numel), kTileThreads), kTileThreads, job);
    });
  }

  const PinnedMemory* pinned_memory() const override { return &cuda_pinned_memory(); }

  void fp8_cast(Place place, const Fp8Cast& cast) const override {
    launch_cast(Launcher(place), cast);
  }

  void fp8_collect(Place place, const Fp8Collect& collect) const override {
    launch_collect(Launcher(place), collect);
  }

  void fp8_update(Place place, const Fp8Update& update) const override {
    launch_update(Launcher(place), update);
  }
};

}  // namespace

const Backend& cuda_backend() {
  static const CudaBackend backend;
  return backend;
}

}  // namespace twinstep
