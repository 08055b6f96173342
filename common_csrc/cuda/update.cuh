// The second pass. It has a kernel for each common format, since a kernel needs the registers of
// its widest loop, and those limit how many loads an SM has in flight. Each is launched over its
// own tensors alone.
#pragma once

#include <tuple>
#include <vector>

#include "../step/sparse_job.h"
#include "update_packed.cuh"
#include "update_plain.cuh"

namespace twinstep {

// The tiles of one launch. Each is cut into `1 << cuts` pieces.
struct TileRange {
  int64_t first, count;
  int cuts;

  TS_INLINE int64_t pieces() const { return count << cuts; }
};

// Calls body(entry, decision, piece) for each piece of a tensor that is to be stepped.
template <class Body>
__device__ __forceinline__ void for_each_piece(const Job& job, TileRange tiles, Body body) {
  for_each_by_warp(tiles.pieces(), [&](int64_t number) {
    const Tile tile = find_tile(job, tiles.first + (number >> tiles.cuts));
    const Decision& decision = job.decisions[tile.index];
    const int size = kTile >> tiles.cuts, skipped = (number & ((1 << tiles.cuts) - 1)) * size;
    const Piece piece{tile.begin + skipped, at_most(tile.count - skipped, size)};
    if (piece.count > 0 && decision.active) body(job.entries[tile.index], decision, piece);
  });
}

// `F` is a KnownFormat, or Format for the general kernels, which go element by element.
template <class Rule, class F, bool Packed>
__global__ void __launch_bounds__(kTileThreads, 1)
    update_kernel(const __grid_constant__ Job job, TileRange tiles) {
  for_each_piece(job, tiles, [&](const Entry& entry, const Decision& decision, Piece piece) {
    F format{};
    if constexpr (std::is_same_v<F, Format>) {
      format = entry.format;
    } else {
      int done;
      if constexpr (Packed) {
        done = step_packed_rows<Rule, F>(entry, decision, piece);
      } else {
        done = step_plain_rows<Rule, F>(entry, decision, piece);
      }
      if (done == piece.count) return;
      piece = {piece.begin + done, piece.count - done};
    }
    if constexpr (Packed) {
      step_packed_elements<Rule>(entry, format, decision, piece);
    } else {
      step_plain_elements<Rule>(entry, format, decision, piece);
    }
  });
}

template <class Rule>
__global__ void __launch_bounds__(kTileThreads, 1)
    sparse_update_kernel(const __grid_constant__ Job job, TileRange tiles) {
  for_each_piece(job, tiles, [&](const Entry& e, const Decision& decision, Piece piece) {
#pragma unroll 1
    for (int64_t i = piece.begin + lane(); i < piece.begin + piece.count; i += kWarp) {
      if (e.kept[i / e.width] < 0) continue;
      step_element<Rule>(row_at_position(e, i / e.width), e.format, decision, i % e.width);
    }
  });
}

using UpdateKernel = void (*)(Job, TileRange);

template <class Rule>
UpdateKernel update_kernel_for(Format format, bool suits_rows) {
  UpdateKernel kernel =
      is_packed(format) ? update_kernel<Rule, Format, true> : update_kernel<Rule, Format, false>;
  if (suits_rows) {
    GpuFormats<Rule>::visit(format, [&](auto known) {
      using F = decltype(known);
      kernel = update_kernel<Rule, F, F::moments == TS_UINT8>;
    });
  }
  return kernel;
}

// The launches of a job's second pass, and its entries in the order that they need.
class Updates {
 public:
  explicit Updates(const Job& job) : job_(job) {
    if (!job.updates() || !job.runs(TS_APPLY)) return;
    launch_of_.reserve(job.entry_count);
    size_t launch = 0;
    for (int64_t i = 0; i < job.entry_count; ++i) {
      const Entry& e = job.entries[i];
      if (i == 0 || kind_of(e) != kind_of(job.entries[i - 1])) launch = launch_for(e);
      launches_[launch].tiles.count += tiles_in(e.numel);
      launch_of_.push_back(launch);
    }
    if (launches_.size() > 1) sort();
  }

  // The job, with each launch's entries next to each other.
  const Job& job() const { return job_; }

  void launch(const Launcher& launcher, const Job& on_device) const {
    // A few tiles would leave most of a GPU idle while each warp goes through its 4,096 elements.
    constexpr int64_t kEnoughWarps = 1 << 14;
    constexpr int kMostCuts = 3;
    static_assert((kTile >> kMostCuts) % kPackedRow == 0);
    for (auto [kernel, tiles] : launches_) {
      if (tiles.count == 0) continue;
      while (tiles.cuts < kMostCuts && tiles.pieces() < kEnoughWarps) ++tiles.cuts;
      launcher.launch("launch the update kernel", kernel, blocks_for(tiles.pieces(), kTileThreads),
                      kTileThreads, on_device, tiles);
    }
  }

 private:
  struct Launch {
    UpdateKernel kernel;
    TileRange tiles;
  };

  // Whether the loops over rows can step the tensor.
  static bool suits_rows(const Entry& e) {
    uintptr_t addresses = 0;
    for (const void* array : {e.grad, e.weight, e.master, e.arrays[0], e.arrays[1], e.arrays[2]}) {
      addresses |= reinterpret_cast<uintptr_t>(array);
    }
    return addresses % 16 == 0 && !e.needs_checks();
  }

  static std::tuple<uint32_t, bool, bool> kind_of(const Entry& e) {
    return {bit_cast<uint32_t>(e.format), suits_rows(e), e.kept != nullptr};
  }

  size_t launch_for(const Entry& e) {
    UpdateKernel kernel = nullptr;
    Rules::visit_loops(job_.rule, [&](auto rule) {
      kernel = update_kernel_for<decltype(rule)>(e.format, suits_rows(e));
      if (e.kept != nullptr) kernel = sparse_update_kernel<decltype(rule)>;
    });
    size_t launch = 0;
    while (launch < launches_.size() && launches_[launch].kernel != kernel) ++launch;
    if (launch == launches_.size()) launches_.push_back({kernel, {}});
    return launch;
  }

  void sort() {
    std::vector<uint32_t> places(job_.entry_count);
    sorted_.reserve(job_.entry_count);
    int64_t tile = 0;
    for (size_t launch = 0; launch < launches_.size(); ++launch) {
      launches_[launch].tiles.first = tile;
      for (int64_t i = 0; i < job_.entry_count; ++i) {
        if (launch_of_[i] != launch) continue;
        places[i] = sorted_.size();
        sorted_.emplace_back(job_.entries[i]).first_tile = tile;
        tile += tiles_in(job_.entries[i].numel);
      }
    }
    for (uint32_t i = 0; i < places.size(); ++i) sorted_[i].moved = places[i] ^ i;
    job_.entries = sorted_.data();
  }

  Job job_;
  std::vector<Launch> launches_;
  std::vector<size_t> launch_of_;  // for each entry
  std::vector<Entry> sorted_;
};

}  // namespace twinstep
