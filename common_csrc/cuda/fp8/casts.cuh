// The FP8 passes that keep the order of elements, with a warp for each tile.
#pragma once

#include "codes.cuh"

namespace twinstep {

// body(begin, count) for each tile of a pass, by one whole warp.
template <class Body>
__device__ __forceinline__ void for_each_cast_tile(const Fp8Cast& cast, Body body) {
  for_each_by_warp(tiles_in(cast.numel), [&](int64_t tile) {
    const int64_t begin = tile * kTile;
    body(begin, static_cast<int>(at_most(cast.numel - begin, int64_t{kTile})));
  });
}

template <class Dtype, class F>
__global__ void __launch_bounds__(kTileThreads)
    quantize_kernel(const __grid_constant__ Fp8Cast cast) {
  const float scale = *cast.scale;
  if (blockIdx.x == 0 && threadIdx.x == 0) cast.keep_scale();
  float amax = 0;
  for_each_cast_tile(cast, [&](int64_t begin, int count) {
    const TileView values(cast.values, begin, Dtype::bytes), codes(cast.codes, begin, 1);
    for_each_packet<Dtype>(values, count, [&](int i, const GradPacket<Dtype>& in, int present) {
      quantize_packet<Dtype, F>(in, scale, amax).store(codes, i, present);
    });
  });
  record_by_warp(cast.record, amax);
}

// Without `Scaled` it widens, which neither divides nor rounds.
template <class Dtype, class F, bool Scaled>
__global__ void __launch_bounds__(kTileThreads)
    dequantize_kernel(const __grid_constant__ Fp8Cast cast) {
  using L = Scalar<float>;
  constexpr int N = 16 / Dtype::bytes;
  const float scale = Scaled ? *cast.scale : 1;
  for_each_cast_tile(cast, [&](int64_t begin, int count) {
    const TileView values(cast.values, begin, Dtype::bytes), codes(cast.codes, begin, 1);
    for (int i = lane() * N; i < count; i += kWarp * N) {
      const Codes<N> in = Codes<N>::load(codes, i, count - i);
      GradPacket<Dtype> out;
#pragma unroll
      for (int k = 0; k < N; ++k) {
        const float x = Scaled ? from_fp8<L, F>(in.get(k), scale) : fp8_value<L, F>(in.get(k));
        const bool is_top_half = !Scaled && Dtype::value == TS_BFLOAT16;
        out.set(k, Dtype::bytes,
                is_top_half ? bit_cast<uint32_t>(x) >> 16 : encode<L>(x, Dtype::value));
      }
      out.store(values, i, count - i);
    }
  });
}

// The bias of N neighbouring elements, of which the first is in `column`. They may span rows.
template <int N>
__device__ __forceinline__ void load_bias(const Fp8Cast& cast, uint32_t column, float (&bias)[N]) {
  const int dtype = cast.product.bias_dtype, bytes = size_of(dtype);
  if (cast.columns % N == 0) {
    const auto packet = Packet<uint32_t, N>::load(TileView(cast.product.bias, column, bytes), 0);
#pragma unroll
    for (int k = 0; k < N; ++k) bias[k] = decode<Scalar<float>>(packet.get(k, bytes), dtype);
    return;
  }
#pragma unroll
  for (int k = 0; k < N; ++k) {
    bias[k] = decode<Scalar<float>>(load_bits<uint32_t>(cast.product.bias, column, bytes), dtype);
    if (++column == cast.columns) column = 0;
  }
}

template <class Dtype, class ProductDtype>
__global__ void __launch_bounds__(kTileThreads)
    finish_kernel(const __grid_constant__ Fp8Cast cast) {
  using L = Scalar<float>;
  constexpr int N = 8;
  const float left = *cast.scale, right = *cast.product.right;
  const uint32_t columns = cast.columns;
  for_each_cast_tile(cast, [&](int64_t begin, int count) {
    const TileView values(cast.values, begin, Dtype::bytes);
    const TileView product(cast.product.data, begin, ProductDtype::bytes);
    const uint32_t first_column = begin % columns;
    const auto finish = [&](int i, const Packet<uint32_t, N>& in, int present) {
      float bias[N] = {};
      if (cast.product.bias) load_bias(cast, (first_column + i) % columns, bias);
      Packet<uint32_t, N> out;
#pragma unroll
      for (int k = 0; k < N; ++k) {
        const float sum = decode<L>(in.get(k, ProductDtype::bytes), ProductDtype::value);
        const float y = descaled(sum, left, right);
        out.set(k, Dtype::bytes, encode<L>(cast.product.bias ? y + bias[k] : y, Dtype::value));
      }
      out.store(values, i, present);
    };
    if constexpr (ProductDtype::bytes == 2) {
      for_each_packet<ProductDtype>(product, count, finish);
    } else {  // a packet of N is two loads already
      for (int i = lane() * N; i < count; i += kWarp * N) {
        finish(i, Packet<uint32_t, N>::load(product, i, count - i), count - i);
      }
    }
  });
}

inline void launch_by_tiles(const Launcher& launcher, const Fp8Cast& cast) {
  const auto finishing = [](auto dtype, auto product) {
    return &finish_kernel<decltype(dtype), decltype(product)>;
  };
  const auto casting = [&](auto dtype, auto format) {
    using Dtype = decltype(dtype);
    using F = decltype(format);
    if (cast.pass == Fp8Pass::kQuantize) return &quantize_kernel<Dtype, F>;
    return cast.pass == Fp8Pass::kWiden ? &dequantize_kernel<Dtype, F, false>
                                        : &dequantize_kernel<Dtype, F, true>;
  };
  const auto kernel = cast.pass == Fp8Pass::kFinish ? visit_finish(cast, finishing)
                                                    : visit_fp8(cast.dtype, cast.format, casting);
  launcher.launch("launch the FP8 cast kernel", kernel,
                  blocks_for(tiles_in(cast.numel), kTileThreads), kTileThreads, cast);
}

}  // namespace twinstep
