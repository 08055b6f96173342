// The second pass: Adam on every tile of every tensor, whatever its dtypes and group.
#pragma once

#include "../step_element.h"
#include "tile.cuh"

namespace twinstep {

// Steps the whole packets of a tile, and returns how many elements they hold.
template <class L, int N, class F>
__device__ __forceinline__ int adam_packets(const Entry& e, F format, Tile tile,
                                            const Decision& decision) {
  using P = Packet<typename L::Bits, N>;
  const Stepper<L> stepper(decision);
  const int moment = size_of(format.moments);
  const Stream grad(e.grad, tile.begin, size_of(format.grad));
  const Stream weight(e.weight, tile.begin, size_of(format.weight));
  const Stream master = Stream(e.master, tile.begin, master_bytes(format.master)).known_aligned();
  const Stream m = Stream(e.moment(0, moment), tile.begin, moment).known_aligned();
  const Stream v = Stream(e.moment(1, moment), tile.begin, moment).known_aligned();
  const Stream v_max = Stream(e.moment(2, moment), tile.begin, moment).known_aligned();
  const uint32_t first_index = e.origin + static_cast<uint32_t>(tile.begin);

#pragma unroll 1
  for (int i = lane() * N; i + N <= tile.count; i += kWarp * N) {
    const Stored<P> in{P::load(weight, i), master.bytes ? P::load(master, i) : P{}, P::load(m, i),
                       P::load(v, i), format.amsgrad ? P::load(v_max, i) : P{}};
    const P g = P::load(grad, i);
    Stored<P> out;
#pragma unroll
    for (int k = 0; k < N; ++k) {
      Stored<typename L::Bits> s{in.weight.get(k, weight.bytes), in.master.get(k, master.bytes),
                                 in.m.get(k, moment), in.v.get(k, moment), in.v_max.get(k, moment)};
      stepper.step(s, stepper.gradient(decode<L>(g.get(k, grad.bytes), format.grad)), format,
                   first_index + i + k);
      out.weight.set(k, weight.bytes, s.weight);
      out.master.set(k, master.bytes, s.master);
      out.m.set(k, moment, s.m);
      out.v.set(k, moment, s.v);
      out.v_max.set(k, moment, s.v_max);
    }
    out.weight.store(weight, i);
    if (master.bytes) out.master.store(master, i);
    out.m.store(m, i);
    out.v.store(v, i);
    if (format.amsgrad) out.v_max.store(v_max, i);
  }
  return tile.count / N * N;
}

// A kernel needs the registers of its widest format, and those limit how many loads an SM has in
// flight. So there is one for each set of formats, and `Any` serves whatever is in none.
struct Any {};

// A packet is as long as 16 bytes of the narrowest array.
template <class Formats>
__device__ __forceinline__ int adam_body(const Entry& e, Tile tile, const Decision& decision) {
  if constexpr (std::is_same_v<Formats, Any>) {
    if (mixes_float64(e.format)) return 0;
    return e.format.weight == TS_FLOAT64
               ? adam_packets<Scalar<double>, 2>(e, e.format, tile, decision)
               : adam_packets<Scalar<float>, 8>(e, e.format, tile, decision);
  } else {
    int done = 0;
    Formats::visit(e.format, [&](auto format) {
      constexpr int N = std::is_same_v<decltype(format), PlainFloat32> ? 4 : 8;
      done = adam_packets<Scalar<float>, N>(e, format, tile, decision);
    });
    return done;
  }
}

template <class Formats>
__global__ void __launch_bounds__(kTileThreads, 1) adam_kernel(const __grid_constant__ Job job) {
  for_each_by_warp(job.tile_count, [&](int64_t index) {
    const Tile tile = find_tile(job, index);
    const Entry& entry = job.entries[tile.index];
    const Decision& decision = job.decisions[tile.index];
    if (!decision.active) return;
    const int done = adam_body<Formats>(entry, tile, decision);
#pragma unroll 1
    for (int i = done + lane(); i < tile.count; i += kWarp) {
      step_element(entry, decision, tile.begin + i);
    }
  });
}

using AdamKernel = void (*)(Job);

// `job` is the host's.
inline AdamKernel adam_kernel_for(const Job& job) {
  const auto all_in = [&](auto formats) {
    return std::all_of(job.entries, job.entries + job.entry_count,
                       [&](const Entry& e) { return formats.contains(e.format); });
  };
  if (all_in(FormatSet<PlainFloat32>{})) return adam_kernel<FormatSet<PlainFloat32>>;
  if (all_in(CommonFormats{})) return adam_kernel<CommonFormats>;
  return adam_kernel<Any>;
}

}  // namespace twinstep
