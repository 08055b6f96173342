// The second pass: one rule on every tile of every tensor, whatever its dtypes and group.
#pragma once

#include "../step/step_element.h"
#include "tile.cuh"

namespace twinstep {

// Steps the whole packets of a tile, and returns how many elements they hold.
template <class Rule, class L, int N, class F>
__device__ __forceinline__ int step_packets(const Entry& e, F format, Tile tile,
                                            const Decision& decision) {
  using Bits = typename L::Bits;
  using P = Packet<Bits, N>;
  const Stepper<Rule, L> stepper(decision);
  const int moment = size_of(format.moments);
  const TileView grad(e.grad, tile.begin, size_of(format.grad));
  const TileView weight(e.weight, tile.begin, size_of(format.weight));
  const TileView master = TileView(e.master, tile.begin, master_bytes(format.master)).of_state();
  const TileView first_array = TileView(e.moments, tile.begin, moment).of_state();
  const int64_t pitch = padded(e.numel);
  const uint32_t first_index = e.origin + static_cast<uint32_t>(tile.begin);

#pragma unroll 1
  for (int i = lane() * N; i + N <= tile.count; i += kWarp * N) {
    Stored<P> in{P::load(weight, i), master.bytes ? P::load(master, i) : P{}, {}}, out;
    for_each_array<Rule>(format.arrays,
                         [&](int a) { in.state[a] = P::load(first_array.moved_by(a * pitch), i); });
    const P g = P::load(grad, i);
#pragma unroll
    for (int k = 0; k < N; ++k) {
      Stored<Bits> s{in.weight.get(k, weight.bytes), in.master.get(k, master.bytes), {}};
      for_each_array<Rule>(format.arrays, [&](int a) { s.state[a] = in.state[a].get(k, moment); });
      stepper.step(s, stepper.gradient(decode<L>(g.get(k, grad.bytes), format.grad)), format,
                   first_index + i + k);
      out.weight.set(k, weight.bytes, s.weight);
      out.master.set(k, master.bytes, s.master);
      for_each_array<Rule>(format.arrays, [&](int a) { out.state[a].set(k, moment, s.state[a]); });
    }
    out.weight.store(weight, i);
    if (master.bytes) out.master.store(master, i);
    for_each_array<Rule>(format.arrays,
                         [&](int a) { out.state[a].store(first_array.moved_by(a * pitch), i); });
  }
  return tile.count / N * N;
}

// A kernel needs the registers of its widest format, and those limit how many loads an SM has in
// flight. So there is one for each set of formats, and `Any` serves whatever is in none.
struct Any {};

template <class Rule>
using OnlyFloat32 =
    FormatSet<KnownFormat<Rule::kUsualArrays, TS_FLOAT32, TS_NO_MASTER, TS_FLOAT32>>;

// A packet is as long as 16 bytes of the narrowest array.
template <class Rule, class Formats>
__device__ __forceinline__ int step_tile(const Entry& e, Tile tile, const Decision& decision) {
  if constexpr (std::is_same_v<Formats, Any>) {
    if (mixes_float64(e.format)) return 0;
    return e.format.weight == TS_FLOAT64
               ? step_packets<Rule, Scalar<double>, 2>(e, e.format, tile, decision)
               : step_packets<Rule, Scalar<float>, 8>(e, e.format, tile, decision);
  } else {
    int done = 0;
    Formats::visit(e.format, [&](auto format) {
      constexpr int N = decltype(format)::weight == TS_FLOAT32 ? 4 : 8;
      done = step_packets<Rule, Scalar<float>, N>(e, format, tile, decision);
    });
    return done;
  }
}

template <class Rule, class Formats>
__global__ void __launch_bounds__(kTileThreads, 1) update_kernel(const __grid_constant__ Job job) {
  for_each_by_warp(job.tile_count, [&](int64_t index) {
    const Tile tile = find_tile(job, index);
    const Entry& entry = job.entries[tile.index];
    const Decision& decision = job.decisions[tile.index];
    if (!decision.active || is_packed(entry.format)) return;
    const int done = step_tile<Rule, Formats>(entry, tile, decision);
#pragma unroll 1
    for (int i = done + lane(); i < tile.count; i += kWarp) {
      if constexpr (std::is_same_v<Formats, Any>) {
        step_element<Rule>(entry, decision, tile.begin + i);
      } else {
        step_float_element<Rule>(entry, decision, tile.begin + i);
      }
    }
  });
}

// Whether the formats include those of all entries that are packed, or of all that are not. `job`
// is the host's, since its entries are read here.
template <class Formats>
bool all_in(const Job& job, bool packed) {
  return std::all_of(job.entries, job.entries + job.entry_count, [&](const Entry& e) {
    return is_packed(e.format) != packed || Formats::contains(e.format);
  });
}

template <class Rule>
auto update_kernel_for(const Job& job) {
  if (all_in<OnlyFloat32<Rule>>(job, false)) return update_kernel<Rule, OnlyFloat32<Rule>>;
  if (all_in<CommonFormats<Rule>>(job, false)) return update_kernel<Rule, CommonFormats<Rule>>;
  return update_kernel<Rule, Any>;
}

}  // namespace twinstep
