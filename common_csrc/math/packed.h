// 8-bit moments, which this source calls packed.
//
// A block is 32 neighbouring elements. It has one byte, a code, for each element of each array, and
// a head of 32 bits for each two arrays, which says what the codes mean. All zeros stand for zeros.
// Every value that codes can stand for is a bfloat16, and packing such values again changes none.
//
// Each array has the format that suits its use:
//
// - Adam's v is on a grid, since its error must be small beside its own value. A v that became zero
//   beside a large one would make an update blow up.
// - Adam's m is in equal steps of a power of two near sqrt(v). That is close to the update itself,
//   which has a similar size in all elements.
// - SGD's buffer is in equal steps, since it is the update. A grid was two to four times worse.
// - Lion's m is a sign and a size on a grid, since only the sign moves the weight. With six decades
//   in a block, equal steps got three times as many signs wrong.
#pragma once

#include "lanes.h"

namespace twinstep {

constexpr int kPackedBlock = 32, kMostHeads = 2;

// How a rule's arrays are packed.
enum class Packing {
  kSteps,    // One array, in equal steps. An error is small beside the block's largest value.
  kSigns,    // One array, as a sign and a size on a grid. An error is small beside its own value.
  kSquares,  // Means of squares on a grid, and before them an array in steps of the first's root.
};

// Where the parts of a tensor's packed state lie, in bytes: the codes of each array, then the
// heads.
struct PackedLayout {
  int64_t pitch;
  int arrays;

  TS_INLINE PackedLayout(int64_t numel, int arrays)
      : pitch((numel + kPackedBlock - 1) / kPackedBlock * kPackedBlock), arrays(arrays) {}

  TS_INLINE int head_count() const { return (arrays + 1) / 2; }
  TS_INLINE int64_t codes(int array, int64_t element) const { return array * pitch + element; }
  // `element` is the first of a block.
  TS_INLINE int64_t heads(int which, int64_t element) const {
    return arrays * pitch + ((which * pitch + element) >> 3);
  }
  TS_INLINE int64_t bytes() const { return (heads(head_count(), 0) + 15) / 16 * 16; }
};

// A Team is the part of a back end that holds whole blocks, as kCount values of lanes.
//
// - for_each(body) calls body(k) for each of those values. `k` converts to an int.
// - largest(value) returns the largest value(k) of each block, as unsigned integers.
// - spread(x, k) takes something of each block, and returns that of the block of value k.

// A grid is `Levels` neighbouring floats whose low `shift` bits are 0, and code 0 stands for zero.
// It ends at the block's largest value, and is as fine as the block's smallest one allows. Where it
// ends does not move its points, so a block that changes slowly gets no noise from that.
template <class Bits, uint32_t Levels>
struct Grid {
  static constexpr uint32_t kFinest = 16, kCoarsest = 21;
  Bits shift, base;  // Code c stands for the bits `base + (c << shift)`.

  static TS_INLINE Grid of(Bits head) {
    const Bits shift = head >> 8 & 31u;
    return {shift, (head & 0xffff0000u) - ((Bits{} + Levels) << shift)};
  }

  static TS_INLINE Bits head_for(Bits high, Bits low) {
    const Bits one = Bits{} + 1u;
    Bits shift = Bits{} + kFinest;
    for (uint32_t s = kFinest; s < kCoarsest; ++s) {
      shift += ((high + ((1u << s) - 1)) >> s) - (low >> s) >= Levels ? one : Bits{};
    }
    const Bits mask = (one << shift) - 1u;
    return ((high + mask) & ~mask) | shift << 8;
  }

  template <class Team, class Index>
  TS_INLINE Grid at(Index k) const {
    return {Team::spread(shift, k), Team::spread(base, k)};
  }

  TS_INLINE Bits value(Bits code) const { return code == 0u ? Bits{} : base + (code << shift); }
};

// Turns the floats' bits in `x` into codes, and returns the heads. It calls then(k, rounded bits).
// A value below the grid is raised to it, and so never becomes zero beside a large one.
template <class Team, class L, bool Signed, class Bits, class Then>
TS_INLINE Bits pack_on_grid(Bits* x, const Bits* random, Then then) {
  using G = Grid<Bits, Signed ? 127 : 255>;
  const auto size = [&](int k) TS_INLINE_LAMBDA { return Signed ? x[k] & 0x7fffffffu : x[k]; };
  const Bits low = 0u - Team::largest([&](int k) TS_INLINE_LAMBDA { return 0u - size(k); });
  const Bits head = G::head_for(Team::largest(size), low);
  const G grids = G::of(head);
  const Bits spacing = (Bits{} + 1u) << grids.shift, masks = spacing - 1u;
  const Bits lowest = grids.base + spacing < 0x80000000u ? grids.base + spacing : Bits{};
  Team::for_each([&](auto k) TS_INLINE_LAMBDA {
    const G grid = grids.template at<Team>(k);
    const Bits mask = Team::spread(masks, k), exact = size(k);
    const Bits least = L::unless_zero(Team::spread(lowest, k), exact);
    const Bits point = at_least((exact + (random[k] & mask)) & ~mask, least);
    const Bits code = L::unless_zero((point - grid.base) >> grid.shift, exact);
    x[k] = Signed ? code | (x[k] >> 24 & 0x80u) : code;
    then(k, point);
  });
  return head;
}

// The size of the largest of each block's floats.
template <class Team, class Bits>
TS_INLINE Bits largest_size(const Bits* x) {
  return Team::largest([&](int k) TS_INLINE_LAMBDA { return x[k] & 0x7fffffffu; });
}

// The exponent of the power of two that puts that size at 127 or below.
template <class Bits>
TS_INLINE Bits step_exponent(Bits largest) {
  return at_least((largest + 0x1ffffu) >> 23, Bits{} + (133u - 60)) - 133u;
}

// Only betas that let the squares fade faster than the mean take a ratio to this bound, which keeps
// the rest of its block finite. Returns the largest size that is left.
template <class Team, class L, class Bits>
TS_INLINE Bits bound_ratios(Bits* ratios) {
  constexpr float kBound = 0x1p24f;
  const Bits largest = largest_size<Team>(ratios), bound = bit_cast<Bits>(splat<L>(kBound));
  if (__builtin_expect(!L::any(largest > bound), 1)) return largest;
  asm volatile("" ::: "memory");  // or compilers prepare this rare case in the usual one
  Team::for_each([&](auto k) TS_INLINE_LAMBDA {
    ratios[k] = bit_cast<Bits>(saturated<L>(bit_cast<typename L::Real>(ratios[k]), kBound));
  });
  return at_most(largest, bound);
}

// A program that zeroes one mean of squares makes that element's ratio huge, and steps that reached
// it would erase the rest of the block. So ratios beyond what Adam's usual betas give are cut to
// the largest of the others. A block that the steps hold exactly, as a saved one, stays as it is.
template <class Team>
TS_INLINE void cut_outliers(uint32_t* ratios) {
  constexpr float kOrdinary = 16;
  const float inverse_step =
      bit_cast<float>((127u - step_exponent(largest_size<Team>(ratios))) << 23);
  const auto size = [&](int k) TS_INLINE_LAMBDA { return fabsf(bit_cast<float>(ratios[k])); };
  const uint32_t is_rounded = Team::largest([&](int k) TS_INLINE_LAMBDA {
    const float steps = size(k) * inverse_step;
    return uint32_t{floorf(steps) != steps};
  });
  const uint32_t bound = Team::largest([&](int k) TS_INLINE_LAMBDA {
    return size(k) <= kOrdinary ? bit_cast<uint32_t>(size(k)) : 0u;
  });
  if (!is_rounded || bound == 0) return;
  Team::for_each([&](auto k) TS_INLINE_LAMBDA {
    if (size(k) > kOrdinary) ratios[k] = (ratios[k] & 0x80000000u) | bound;
  });
}

// Turns the floats' bits in `x` into signed multiples of that step, and returns the heads.
template <class Team, class L, class Bits>
TS_INLINE Bits pack_in_steps(Bits* x, Bits largest, const Bits* random) {
  using Real = typename L::Real;
  const Bits exponent = step_exponent(largest);
  const Bits inverse_steps = (127u - exponent) << 23;
  Team::for_each([&](auto k) TS_INLINE_LAMBDA {
    // The top 11 random bits pick the middle of one of 2,048 equal parts of [0, 1).
    const Real fraction = bit_cast<Real>(random[k] >> 9 | 0x3f800fffu) - (1 + 0x7ffp-23f);
    const Real steps = bit_cast<Real>(x[k]) * bit_cast<Real>(Team::spread(inverse_steps, k));
    x[k] = L::floor(steps + fraction);
  });
  return exponent & 0xffu;
}

// Reads and writes the blocks that a Team holds. `arrays` counts the arrays that the tensor has.
template <Packing P, class L, class Team>
struct Packer {
  using Real = typename L::Real;
  using Bits = typename L::Bits;

  // The meaning of the codes, from the heads.
  struct Reader {
    using G = Grid<Bits, P == Packing::kSigns ? 127 : 255>;
    G grids[kMostHeads];
    Bits steps;

    TS_INLINE explicit Reader(const Bits* heads)
        : grids{G::of(heads[0]), G::of(heads[1])},
          steps((((heads[0] & 0xffu) ^ 0x80u) - 1u) << 23) {}

    template <class Index>
    TS_INLINE void read(Real* state, const Bits* codes, int arrays, Index k) const {
      const auto on_grid = [&](int which, Bits code) TS_INLINE_LAMBDA {
        return grids[which].template at<Team>(k).value(code);
      };
      if constexpr (P == Packing::kSigns) {
        state[0] = bit_cast<Real>(on_grid(0, codes[0] & 0x7fu) | (codes[0] & 0x80u) << 24);
        return;
      }
      // The code becomes the low bits of a float near 2^23, which needs no conversion.
      const Real multiple = bit_cast<Real>(codes[0] ^ 0x4b000080u) - (0x1p23f + 128);
      state[0] = multiple * bit_cast<Real>(Team::spread(steps, k));
      if constexpr (P == Packing::kSquares) {
        const Bits square = on_grid(0, codes[1]);
        state[0] = state[0] * bit_cast<Real>(((square >> 24) + 64u) << 23);
        state[1] = bit_cast<Real>(square);
        if (arrays == 3) state[2] = bit_cast<Real>(on_grid(1, codes[2]));
      }
    }
  };

  // The bits of a value of an array, as `pack` takes them. A NaN would spoil its whole block, so it
  // becomes 0. The step that made it has left the element's weight NaN.
  template <class Lanes>
  static TS_INLINE Bits admitted(int array, Real x) {
    if (kChecked<Lanes>) {
      const Real held = saturated<L>(x, kLargestState<L>);
      x = array == 0 ? (x == x ? held : Real{}) : (x > Real{} ? held : Real{});
    }
    return bit_cast<Bits>(x);
  }

  // Turns admitted values into codes, each in the low byte of its value. Rounding is stochastic:
  // rounded to nearest, a mean of squares would stop decaying. All grids use the low bits of
  // `random`, and steps the high. `Given` values come from a program or a file, and not from a
  // step.
  template <bool Given>
  static TS_INLINE void pack(Bits (*values)[Team::kCount], const Bits* random, int arrays,
                             Bits* heads) {
    const auto nothing = [](int, Bits) TS_INLINE_LAMBDA {};
    if constexpr (P == Packing::kSteps) {
      heads[0] = pack_in_steps<Team, L>(values[0], largest_size<Team>(values[0]), random);
    } else if constexpr (P == Packing::kSigns) {
      heads[0] = pack_on_grid<Team, L, true>(values[0], random, nothing);
    } else {
      // The divisor is a power of two near the root.
      const auto over_root = [&](int k, Bits square) TS_INLINE_LAMBDA {
        const Real inverse_root = bit_cast<Real>((190u - (square >> 24)) << 23);
        values[0][k] = bit_cast<Bits>(bit_cast<Real>(values[0][k]) * inverse_root);
      };
      heads[0] = pack_on_grid<Team, L, false>(values[1], random, over_root);
      Bits largest = bound_ratios<Team, L>(values[0]);
      if constexpr (Given) cut_outliers<Team>(values[0]), largest = largest_size<Team>(values[0]);
      heads[0] |= pack_in_steps<Team, L>(values[0], largest, random);
      if (arrays == 3) heads[1] = pack_on_grid<Team, L, false>(values[2], random, nothing);
    }
  }
};

}  // namespace twinstep
