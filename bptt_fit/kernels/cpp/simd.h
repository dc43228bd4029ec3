// Vectors of reals, on the vector extensions of GCC and Clang.
//
// Every operation has a portable form. On x86, assembly stands in where the extensions have no
// spelling for a single instruction; BPTT_PORTABLE turns that off. The intrinsics would do the
// same, but their header takes longer to compile than most kernels.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#include "routine.h"

#if defined(__AVX512F__)
#define BPTT_VECTOR_BYTES 64
#elif defined(__AVX__)
#define BPTT_VECTOR_BYTES 32
#else
#define BPTT_VECTOR_BYTES 16
#endif

#if defined(__AVX__) && !defined(BPTT_PORTABLE)
#define BPTT_X86
#endif

#if defined(__has_builtin) && !defined(BPTT_PORTABLE)
#if __has_builtin(__builtin_shufflevector)
#define BPTT_SHUFFLE
#endif
#endif

namespace bptt {

constexpr bool kSingle = sizeof(real) == 4;
constexpr int kLanes =
    BPTT_VECTOR_BYTES / sizeof(real) < kBlock ? kBlock : BPTT_VECTOR_BYTES / sizeof(real);

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T, int N = kLanes>
using Vector = typename VectorOf<T, N>::type;

using V = Vector<real>;
using Mask = decltype(V{} < V{});
using Bits = Vector<std::conditional_t<kSingle, uint32_t, uint64_t>>;
using Ints = Vector<int32_t>;
using Words = Vector<uint32_t>;

template <class To, class From>
BPTT_INLINE To reinterpret(From x) {
  static_assert(sizeof(To) == sizeof(From));
  return (To)x;
}

template <class T, class Element>
BPTT_INLINE T load(const Element* source) {
  T x;
  std::memcpy(&x, source, sizeof x);
  return x;
}

template <class T, class Element>
BPTT_INLINE void store(Element* target, T x) {
  std::memcpy(target, &x, sizeof x);
}

BPTT_INLINE V splat(real x) { return x - V{}; }

template <class T, size_t... Lane>
BPTT_INLINE T lane_numbers(std::index_sequence<Lane...>) {
  return T{Lane...};
}
template <class T = V>
BPTT_INLINE T lane_numbers() {
  return lane_numbers<T>(std::make_index_sequence<kLanes>());
}

BPTT_INLINE Mask first_lanes(int32_t count) { return lane_numbers() < splat(real(count)); }
BPTT_INLINE V select(Mask mask, V yes, V no) { return mask ? yes : no; }
BPTT_INLINE V masked(Mask mask, V x) { return reinterpret<V>(mask & reinterpret<Mask>(x)); }

__attribute__((noinline)) inline double sum_lanes(V x) {
  real total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += x[lane];
  return total;
}

template <class Function>
BPTT_INLINE V by_lane(Function function) {
  V result{};
  for (int lane = 0; lane < kLanes; ++lane) result[lane] = function(lane);
  return result;
}

#ifdef BPTT_X86
// The instruction for floats or for doubles.
#define BPTT_ASM(single, other, operands, ...)  \
  if constexpr (kSingle) {                      \
    asm(single " " operands : __VA_ARGS__);     \
  } else {                                      \
    asm(other " " operands : __VA_ARGS__);      \
  }

BPTT_INLINE V sqrt(V x) {
  V root;
  BPTT_ASM("vsqrtps", "vsqrtpd", "%1, %0", "=v"(root) : "v"(x))
  return root;
}

// A NaN in x passes through both.
BPTT_INLINE V at_least(V x, V bound) {
  V result;
  BPTT_ASM("vmaxps", "vmaxpd", "%1, %2, %0", "=v"(result) : "v"(x), "v"(bound))
  return result;
}
BPTT_INLINE V at_most(V x, V bound) {
  V result;
  BPTT_ASM("vminps", "vminpd", "%1, %2, %0", "=v"(result) : "v"(x), "v"(bound))
  return result;
}

template <int Mode>
BPTT_INLINE V rounded(V x) {
  constexpr int kQuiet = 8;  // raises no "inexact" flag
  V whole;
#if BPTT_VECTOR_BYTES == 64
  BPTT_ASM("vrndscaleps", "vrndscalepd", "%2, %1, %0", "=v"(whole) : "v"(x), "n"(Mode | kQuiet))
#else
  BPTT_ASM("vroundps", "vroundpd", "%2, %1, %0", "=x"(whole) : "x"(x), "n"(Mode | kQuiet))
#endif
  return whole;
}
BPTT_INLINE V rint(V x) { return rounded<0>(x); }
BPTT_INLINE V floor(V x) { return rounded<1>(x); }
BPTT_INLINE V trunc(V x) { return rounded<3>(x); }

BPTT_INLINE uint32_t lane_bits(Mask mask) {
#if BPTT_VECTOR_BYTES == 64
  uint16_t bits;
  BPTT_ASM("vptestmd", "vptestmq", "%1, %1, %0", "=k"(bits) : "v"(mask))
#else
  uint32_t bits;
  BPTT_ASM("vmovmskps", "vmovmskpd", "%1, %0", "=r"(bits) : "x"(mask))
#endif
  return bits;
}
#else
#define BPTT_BY_LANE(name)                                                           \
  BPTT_INLINE V name(V x) {                                                          \
    return by_lane([&](int l) {                                                      \
      return kSingle ? __builtin_##name##f(x[l]) : real(__builtin_##name(x[l]));     \
    });                                                                              \
  }
BPTT_BY_LANE(sqrt)
BPTT_BY_LANE(rint)
BPTT_BY_LANE(floor)
BPTT_BY_LANE(trunc)
// A NaN in x passes through both.
BPTT_INLINE V at_least(V x, V bound) { return select(x < bound, bound, x); }
BPTT_INLINE V at_most(V x, V bound) { return select(bound < x, bound, x); }
BPTT_INLINE uint32_t lane_bits(Mask mask) {
  uint32_t bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits |= uint32_t(mask[lane] & 1) << lane;
  return bits;
}
#endif

#if defined(BPTT_X86) && BPTT_VECTOR_BYTES == 32
// For each byte, the places of its set bits, first.
struct SetBits {
  uint8_t places[256][8] = {};
  constexpr SetBits() {
    for (int byte = 0; byte < 256; ++byte) {
      for (int bit = 0, count = 0; bit < 8; ++bit) {
        if (byte >> bit & 1) places[byte][count++] = bit;
      }
    }
  }
};
inline constexpr SetBits kSetBits;
#endif

// Stores the lanes whose `bits` are set, side by side. It may write a whole vector.
BPTT_INLINE void store_chosen(uint32_t* target, Words x, uint32_t bits) {
#if defined(BPTT_X86) && defined(__AVX512VL__)
  asm("vpcompressd %0, %0%{%1%}" : "+v"(x) : "Yk"(uint16_t(bits)));
  return store(target, x);
#elif defined(BPTT_X86) && defined(__AVX2__) && BPTT_VECTOR_BYTES == 32
  if constexpr (kSingle) {
    Words chosen;
    asm("vpmovzxbd %1, %0\n\tvpermd %2, %0, %0" : "=&x"(chosen) : "m"(kSetBits.places[bits]), "x"(x));
    return store(target, chosen);
  }
#endif
#pragma GCC unroll 16
  for (int lane = 0; lane < kLanes; ++lane) {
    *target = x[lane];
    target += bits >> lane & 1;
  }
}

// Lane l of the result is lane Pattern::source(l) of a followed by b.
template <class Pattern, class T, size_t... Lane>
BPTT_INLINE auto shuffle(T a, T b, std::index_sequence<Lane...>) {
#ifdef BPTT_SHUFFLE
  return __builtin_shufflevector(a, b, Pattern::source(Lane)...);
#else
  constexpr int size = sizeof(T) / sizeof(real);
  return Vector<real, sizeof...(Lane)>{
      (Pattern::source(Lane) < size ? a : b)[Pattern::source(Lane) % size]...};
#endif
}
template <class Pattern, int Size, class T>
BPTT_INLINE Vector<real, Size> shuffle(T a, T b) {
  return shuffle<Pattern>(a, b, std::make_index_sequence<Size>());
}

}  // namespace bptt
