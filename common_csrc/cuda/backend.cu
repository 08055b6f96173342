// The CUDA back end. A step launches upload, measure, decide, and an update for each format.
//
// Every call uploads its whole table again. So nothing is cached on the device, and a replayed
// graph and an eager step cannot mislead each other.
//
// The table and the settings travel as kernel arguments, so there is no copy from the host, and no
// buffer that must outlive a capture. One upload holds at least 237 tensors, and usually about 400.
// Before CUDA 12.1 arguments are limited to 4 KB, and it holds a ninth of that. Sums have the CPU's
// order whatever the grid, and the only atomic counts blocks.
#include "average.cuh"
#include "decide.cuh"
#include "fp8/launch.cuh"
#include "matrix.cuh"
#include "pinned.h"
#include "sparse.cuh"
#include "table.cuh"
#include "update.cuh"

namespace twinstep {

__global__ void update_scale_kernel(ScaleUpdate update) {
  update_loss_scale(*update.state, *update.scale, update.notice);
}

namespace {

class CudaBackend final : public Backend {
  void run(Place place, const Job& on_host) const override {
    const Launcher launcher(place);
    const Updates updates(on_host);
    const Job job = table::on_device(launcher, updates.job());

    with_norm(job.norm_type, [&](auto norm) {
      using Norm = decltype(norm);
      int64_t decide_blocks = 1;
      if (job.runs(TS_MEASURE)) {
        launch_measure(launcher, job, norm);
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
      updates.launch(launcher, job);
    } else if (job.action == Action::kClip ||
               std::any_of(on_host.entries, on_host.entries + job.entry_count,
                           [](const Entry& e) { return e.written; })) {
      launcher.launch("launch the clip kernel", clip_kernel,
                      blocks_for(job.tile_count, kTileThreads), kTileThreads, job);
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
    Rules::visit_loops(job.rule, [&](auto rule) {
      launcher.launch("launch the packing kernel", repack_kernel<decltype(rule)>,
                      blocks_for(packed_rows_in(job.numel), kTileThreads), kTileThreads, job);
    });
  }

  void average(Place place, const Average& average) const override {
    launch_average(Launcher(place), average);
  }

  void narrow(Place place, const Narrowing& job) const override {
    const int64_t blocks = job.numel / (8 * kTileThreads) + 1;
    Launcher(place).launch("launch the narrowing kernel", narrow_kernel, blocks, kTileThreads, job);
  }

  void merge(Place place, const Merge& merge) const override {
    launch_merge(Launcher(place), merge);
  }

  void mix(Place place, const Mix& mix) const override { launch_mix(Launcher(place), mix); }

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
