// FP8 codes in registers: how a thread makes, moves and records them.
#pragma once

#include <cuda_fp8.h>

#include "../tile.cuh"

namespace twinstep {

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 890
constexpr bool kConvertsFp8 = false;
#else
constexpr bool kConvertsFp8 = true;
#endif

// The FP8 codes of one packet.
template <int N>
struct alignas(N) Codes {
  using Word = std::conditional_t<N == 4, uint32_t, uint64_t>;
  Word word = 0;

  __device__ __forceinline__ uint32_t get(int k) const { return word >> (8 * k) & 0xffu; }
  __device__ __forceinline__ void set(int k, uint32_t code) { word |= Word{code} << (8 * k); }

  static __device__ __forceinline__ Codes load(TileView s, int i, int count) {
    const auto* from = reinterpret_cast<const uint8_t*>(in_global_memory(s.data)) + i;
    if (s.aligned && count >= N) return {*reinterpret_cast<const Word*>(from)};
    Codes codes;
#pragma unroll
    for (int k = 0; k < N; ++k) {
      if (k < count) codes.set(k, from[k]);
    }
    return codes;
  }

  __device__ __forceinline__ void store(TileView s, int i, int count) const {
    auto* to = reinterpret_cast<uint8_t*>(in_global_memory(s.data)) + i;
    if (s.aligned && count >= N) {
      *reinterpret_cast<Word*>(to) = word;
      return;
    }
#pragma unroll
    for (int k = 0; k < N; ++k) {
      if (k < count) to[k] = get(k);
    }
  }
};

// The codes of N values, whose amax raises `amax`.
//
// The GPU's conversion rounds and saturates as `to_fp8` does, but it would saturate an infinity
// too, and hide an overflow. So it gets only packets that are all finite, with a finite scale.
template <class Dtype, class F, int N>
__device__ __forceinline__ Codes<N> quantize_packet(const Packet<uint32_t, N>& in, float scale,
                                                    float& amax) {
  using L = Scalar<float>;
  float x[N];
#pragma unroll
  for (int k = 0; k < N; ++k) x[k] = decode<L>(in.get(k, Dtype::bytes), Dtype::value);
  Codes<N> codes;
  if constexpr (kConvertsFp8) {
    uint32_t largest = 0;  // As integers, NaN lies above infinity.
#pragma unroll
    for (int k = 0; k < N; ++k) largest = at_least(largest, bit_cast<uint32_t>(x[k]) & 0x7fffffffu);
    if (bit_cast<float>(largest) < INFINITY && magnitude<L>(scale) < INFINITY) {
      constexpr auto kFormat = std::is_same_v<F, E4M3> ? __NV_E4M3 : __NV_E5M2;
      amax = at_least(amax, bit_cast<float>(largest));
#pragma unroll
      for (int k = 0; k < N; k += 2) {
        const float2 pair{x[k] * scale, x[k + 1] * scale};
        codes.set(k, __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, kFormat));
      }
      return codes;
    }
  }
#pragma unroll
  for (int k = 0; k < N; ++k) {
    amax = raise_amax<L>(amax, x[k]);
    codes.set(k, to_fp8<L, F>(x[k], scale));
  }
  return codes;
}

// Floats that are not negative are ordered as their bits are.
__device__ __forceinline__ float amax_across_warp(float amax) {
  unsigned bits = bit_cast<unsigned>(amax);
#pragma unroll
  for (int half = kWarp / 2; half > 0; half /= 2) {
    bits = at_least(bits, __shfl_xor_sync(kWholeWarp, bits, half));
  }
  return bit_cast<float>(bits);
}

// A whole warp calls this, each lane with an amax of its own.
__device__ __forceinline__ void record_by_warp(Record record, float amax) {
  amax = amax_across_warp(amax);
  float* cell = lane() == 0 ? record.history : lane() == 1 ? record.spare : nullptr;
  if (cell != nullptr && amax > 0) atomicMax(reinterpret_cast<int*>(cell), bit_cast<int>(amax));
}

}  // namespace twinstep
