// The second pass over packed state, and packing between steps.
#pragma once

#include "../step/packed_element.h"
#include "update.cuh"

namespace twinstep {

// The Team of four neighbouring threads that hold one block. Each works out the heads for itself.
struct Quad : InThread<kPackedBlock / 4> {
  template <class Value>
  static TS_INLINE uint32_t largest(Value value) {
    uint32_t most = InThread::largest(value);
#if defined(__CUDA_ARCH__) || !defined(__CUDACC__)  // nvcc compiles this for the host too
    most = at_least(most, __shfl_xor_sync(kWholeWarp, most, 1));
    most = at_least(most, __shfl_xor_sync(kWholeWarp, most, 2));
#endif
    return most;
  }
};

constexpr int kPackedRow = kWarp * Quad::kCount;

TS_INLINE int64_t packed_rows_in(int64_t numel) { return (numel + kPackedRow - 1) / kPackedRow; }

// All lanes go through each row of the tile, for the sake of the shuffles. Those that are beyond
// the tensor's end have zeros, and those stay zeros.
template <class Rule, class F>
__device__ __forceinline__ void step_packed_tile(const Entry& e, F format, Tile tile,
                                                 const Decision& decision) {
  using L = Scalar<float>;
  constexpr int N = Quad::kCount;
  using P = Packet<uint32_t, N>;
  const Stepper<Rule, L> stepper(decision);
  const bool has_doubles = format.grad == TS_FLOAT64;
  const TileView grad(e.grad, tile.begin, size_of(format.grad));
  const TileView weight(e.weight, tile.begin, size_of(format.weight));
  const TileView master = TileView(e.master, tile.begin, master_bytes(format.master)).of_state();
  const PackedLayout layout(e.numel, format.arrays);
  char* state = in_global_memory(static_cast<char*>(e.moments));
  const uint32_t first_index = e.origin + static_cast<uint32_t>(tile.begin);

#pragma unroll 1
  for (int row = 0; row < tile.count; row += kPackedRow) {
    const int i = row + lane() * N, count = tile.count - i, block = i & -kPackedBlock;
    const bool has_block = block < tile.count;
    const auto codes_of = [&](int a) {
      return reinterpret_cast<uint2*>(state + layout.codes(a, tile.begin + i));
    };
    const auto head_of = [&](int a) {
      return reinterpret_cast<uint32_t*>(state + layout.heads(a / 2, tile.begin + block));
    };
    uint2 codes[kMostArrays] = {};
    uint32_t heads[kMostHeads] = {};
    for_each_array<Rule>(format.arrays, [&](int a) {
      if (has_block) codes[a] = *codes_of(a);
      if (has_block && a % 2 == 0) heads[a / 2] = *head_of(a);
    });
    const P weights = P::load(weight, i, count);
    const P masters = master.bytes ? P::load(master, i, count) : P{};
    const P grads = has_doubles ? P{} : P::load(grad, i, count);

    Blocks<Rule, L, Quad> blocks;
    const typename decltype(blocks)::Reader reader(heads);
    P new_weights, new_masters;
#pragma unroll
    for (int k = 0; k < N; ++k) {
      Stored<uint32_t> s{weights.get(k, weight.bytes), masters.get(k, master.bytes), {}};
      for_each_array<Rule>(format.arrays, [&](int a) {
        s.state[a] = (k < 4 ? codes[a].x : codes[a].y) >> k % 4 * 8 & 0xffu;
      });
      const float g = has_doubles && k < count
                          ? narrowed_gradient(
                                gradient_at<Rule, Scalar<double>>(e, decision, tile.begin + i + k))
                          : stepper.gradient(decode<L>(grads.get(k, grad.bytes), format.grad));
      blocks.step(stepper, reader, k, s, g, format, first_index + i + k);
      new_weights.set(k, weight.bytes, s.weight);
      new_masters.set(k, master.bytes, s.master);
    }
    new_weights.store(weight, i, count);
    if (master.bytes) new_masters.store(master, i, count);

    // Each thread of a quad has read the heads before the shuffles in here let one write them.
    blocks.pack(format.arrays, heads);
    for_each_array<Rule>(format.arrays, [&](int a) {
      const auto word = [&](int k) {
        const uint32_t* c = blocks.values[a] + k;
        return c[0] | c[1] << 8 | c[2] << 16 | c[3] << 24;
      };
      if (has_block) *codes_of(a) = uint2{word(0), word(4)};
      if (has_block && a % 2 == 0 && i == block) *head_of(a) = heads[a / 2];
    });
  }
}

template <class Rule, class Formats>
__global__ void __launch_bounds__(kTileThreads, 1)
    update_packed_kernel(const __grid_constant__ Job job) {
  for_each_by_warp(job.tile_count, [&](int64_t index) {
    const Tile tile = find_tile(job, index);
    const Entry& entry = job.entries[tile.index];
    const Decision& decision = job.decisions[tile.index];
    if (!decision.active || !is_packed(entry.format)) return;
    const auto run = [&](auto format) { step_packed_tile<Rule>(entry, format, tile, decision); };
    if constexpr (std::is_same_v<Formats, Any>) {
      run(entry.format);
    } else {
      Formats::visit(entry.format, run);
    }
  });
}

template <class Rule>
auto update_packed_kernel_for(const Job& job) {
  if constexpr (Rule::kCostly) {
    using Common = CommonPackedFormats<Rule>;
    if (all_in<Common>(job, true)) return update_packed_kernel<Rule, Common>;
  }
  return update_packed_kernel<Rule, Any>;
}

template <class Rule>
__global__ void __launch_bounds__(kTileThreads, 1)
    repack_kernel(const __grid_constant__ Repack job) {
  for_each_by_warp(packed_rows_in(job.numel), [&](int64_t row) {
    repack_from<Rule, Quad>(job, row * kPackedRow + lane() * Quad::kCount);
  });
}

}  // namespace twinstep
