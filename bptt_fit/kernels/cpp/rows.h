// Move particles' rows in and out of lanes.
//
// A block of each lane's row is one short load or store, and a transposition turns these into one
// vector a column. That is several times cheaper than gathering each column on its own.
#pragma once

#include "simd.h"

namespace bptt {

struct Block {
  V column[kBlock];
};

// Each of these gives a lane's row, as an offset in reals.
template <int Step>
struct Listed {
  const uint32_t* offsets;
  // Hides where the pointer came from. The compiler would otherwise keep every lane's offset from
  // the gather for the scatter, which means spilling them; reading them again is cheaper.
  BPTT_INLINE explicit Listed(const uint32_t* first) : offsets(first) {
    asm volatile("" : "+r"(offsets));
  }
  BPTT_INLINE size_t operator()(int lane) const { return offsets[lane * Step]; }
};
template <int Width>
struct Consecutive {
  size_t first;
  BPTT_INLINE size_t operator()(int lane) const { return (first + lane) * Width; }
};
struct Indexed {
  uint32_t offsets[kLanes];
  BPTT_INLINE explicit Indexed(V index) { store(offsets, __builtin_convertvector(index, Ints)); }
  BPTT_INLINE size_t operator()(int lane) const { return offsets[lane]; }
};

namespace detail {

using Short = Vector<real, kBlock>;

template <int Start>
struct From {
  static constexpr int source(int lane) { return Start + lane; }
};
template <int A, int B, int C, int D>
struct InEachBlock {  // 0 to 3 pick from the first vector's block, 4 to 7 from the second's
  static constexpr int source(int lane) {
    const int picks[] = {A, B, C, D};
    const int pick = picks[lane % kBlock];
    return lane - lane % kBlock + pick % kBlock + pick / kBlock * kLanes;
  }
};

template <int Start>
struct BlocksInTurn {  // of the first vector and the second
  static constexpr int source(int lane) {
    return Start + lane / (2 * kBlock) * kBlock + lane % kBlock + lane / kBlock % 2 * kLanes;
  }
};

BPTT_INLINE Block transposed(Block x) {
  const V a = shuffle<InEachBlock<0, 4, 1, 5>, kLanes>(x.column[0], x.column[1]);
  const V b = shuffle<InEachBlock<2, 6, 3, 7>, kLanes>(x.column[0], x.column[1]);
  const V c = shuffle<InEachBlock<0, 4, 1, 5>, kLanes>(x.column[2], x.column[3]);
  const V d = shuffle<InEachBlock<2, 6, 3, 7>, kLanes>(x.column[2], x.column[3]);
  return {{shuffle<InEachBlock<0, 1, 4, 5>, kLanes>(a, c),
           shuffle<InEachBlock<2, 3, 6, 7>, kLanes>(a, c),
           shuffle<InEachBlock<0, 1, 4, 5>, kLanes>(b, d),
           shuffle<InEachBlock<2, 3, 6, 7>, kLanes>(b, d)}};
}

// The blocks of the lanes `lane`, `lane + kBlock`, ..., end to end.
template <int Size, class Rows>
BPTT_INLINE Vector<real, Size> joined(const real* data, const Rows& rows, int lane) {
  if constexpr (Size == kBlock) {
    return load<Short>(data + rows(lane));
  } else {
    return shuffle<From<0>, Size>(joined<Size / 2>(data, rows, lane),
                                  joined<Size / 2>(data, rows, lane + Size / 2));
  }
}

template <class Rows>
BPTT_INLINE Block stacked(const real* data, const Rows& rows) {
  return {{joined<kLanes>(data, rows, 0), joined<kLanes>(data, rows, 1),
           joined<kLanes>(data, rows, 2), joined<kLanes>(data, rows, 3)}};
}

// Calls use(lane, piece) for pieces of `Size` numbers, which are those of every kBlock-th lane.
template <int Size, int Which = 0, class Use>
BPTT_INLINE void split(V x, int lane, Use use) {
  if constexpr (Which * Size < kLanes) {
    use(lane + Which * kBlock, shuffle<From<Which * Size>, Size>(x, x));
    split<Size, Which + 1>(x, lane, use);
  }
}

// Calls use(lane, the lane's block), one lane after another, since lanes may share a row.
template <class Use>
BPTT_INLINE void each_row(Block block, Use use) {
  const Block rows = transposed(block);
#pragma GCC unroll 4
  for (int k = 0; k < kBlock; ++k) split<kBlock>(rows.column[k], k, use);
}

BPTT_INLINE Vector<double, kBlock> widened(Short x) {
#ifdef BPTT_X86
  if constexpr (kSingle) {  // GCC would convert each half on its own
    Vector<double, kBlock> wide;
    asm("vcvtps2pd %1, %0" : "=x"(wide) : "x"(x));
    return wide;
  }
#endif
  return __builtin_convertvector(x, Vector<double, kBlock>);
}

template <class T, class Element>
BPTT_INLINE void add_to(Element* target, T x) {
  store(target, load<T>(target) + x);
}

}  // namespace detail

#define BPTT_LAMBDA __attribute__((always_inline))

template <class Rows>
BPTT_INLINE Block gather(const real* data, const Rows& rows) {
  return detail::transposed(detail::stacked(data, rows));
}

// The rows `to`, less the rows `from`.
template <class Rows>
BPTT_INLINE Block gather_link(const real* data, const Rows& from, const Rows& to) {
  const Block i = detail::stacked(data, from), j = detail::stacked(data, to);
  return detail::transposed({{j.column[0] - i.column[0], j.column[1] - i.column[1],
                              j.column[2] - i.column[2], j.column[3] - i.column[3]}});
}

template <class Rows>
BPTT_INLINE void scatter(real* data, const Rows& rows, Block block) {
  detail::each_row(block, [&](int lane, detail::Short x) BPTT_LAMBDA {
    store(data + rows(lane), x);
  });
}

template <class Rows>
BPTT_INLINE void scatter_add(real* data, const Rows& rows, Block block) {
  detail::each_row(block, [&](int lane, detail::Short x) BPTT_LAMBDA {
    detail::add_to(data + rows(lane), x);
  });
}

// Two blocks at once, which halves the loads and stores where a vector holds both.
template <class Rows, int Size = 2 * kBlock>
BPTT_INLINE void scatter_add(real* data, const Rows& rows, Block first, Block second) {
  using namespace detail;
  if constexpr (kLanes < Size) {
    scatter_add(data, rows, first);
    scatter_add(data + kBlock, rows, second);
  } else {
    const auto add = [&](int lane, auto x) BPTT_LAMBDA { add_to(data + rows(lane), x); };
    const Block a = transposed(first), b = transposed(second);
#pragma GCC unroll 4
    for (int k = 0; k < kBlock; ++k) {
      const V x = a.column[k], y = b.column[k];
      split<Size>(shuffle<BlocksInTurn<0>, kLanes>(x, y), k, add);
      split<Size>(shuffle<BlocksInTurn<kLanes / 2>, kLanes>(x, y), k + kLanes / 2, add);
    }
  }
}

// Adds to the rows `to` and subtracts from the rows `from`.
template <class Rows>
BPTT_INLINE void scatter_opposite(real* data, const Rows& from, const Rows& to, Block block) {
  detail::each_row(block, [&](int lane, detail::Short x) BPTT_LAMBDA {
    real *const i = data + from(lane), *const j = data + to(lane);
    store(i, load<detail::Short>(i) - x);
    detail::add_to(j, x);
  });
}

BPTT_INLINE void add_to_table(double* table, const Indexed& rows, Block block) {
  detail::each_row(block, [&](int lane, detail::Short x) BPTT_LAMBDA {
    detail::add_to(table + rows(lane), detail::widened(x));
  });
}

// For single entries. Their blocks would overlap, and a load stalls on a store that it covers in part.
BPTT_INLINE void add_to_table(double* table, const Indexed& rows, V x) {
  for (int lane = 0; lane < kLanes; ++lane) table[rows(lane)] += x[lane];
}

// The lanes of a strip that hold a true partner.
BPTT_INLINE Mask are_pairs(const uint32_t* owners, const uint32_t* partners) {
  return __builtin_convertvector(load<Words>(owners) != load<Words>(partners), Mask);
}

// Pairs that have been found in range, in batches that stay in the fastest cache.
struct Kept {
  static constexpr uint32_t kBatch = 2048;
  uint32_t first[kBatch + 2 * kMostLanes], second[kBatch + 2 * kMostLanes];

  // Appends the lanes in `mask` to the `count` that there are, and returns the new count.
  BPTT_INLINE uint32_t add(uint32_t count, const uint32_t* i, const uint32_t* j, Mask mask) {
    const uint32_t bits = lane_bits(mask);
    store_chosen(first + count, load<Words>(i), bits);
    store_chosen(second + count, load<Words>(j), bits);
    return count + __builtin_popcount(bits);
  }

  // The lanes past the end are read too.
  BPTT_INLINE void pad(uint32_t count) {
    std::memset(first + count, 0, kMostLanes * sizeof(uint32_t));
    std::memset(second + count, 0, kMostLanes * sizeof(uint32_t));
  }
};

}  // namespace bptt
