// Vectors of reals, on the vector extensions of GCC and Clang.
//
// Every operation has a portable form. x86 intrinsics stand in only where the extensions have no
// spelling for a single instruction; BPTT_PORTABLE turns them off.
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
#include <immintrin.h>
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
namespace x86 {
#if BPTT_VECTOR_BYTES == 64
BPTT_INLINE __m512 sqrt(__m512 x) { return _mm512_sqrt_ps(x); }
BPTT_INLINE __m512d sqrt(__m512d x) { return _mm512_sqrt_pd(x); }
BPTT_INLINE __m512 max(__m512 a, __m512 b) { return _mm512_max_ps(a, b); }
BPTT_INLINE __m512d max(__m512d a, __m512d b) { return _mm512_max_pd(a, b); }
BPTT_INLINE __m512 min(__m512 a, __m512 b) { return _mm512_min_ps(a, b); }
BPTT_INLINE __m512d min(__m512d a, __m512d b) { return _mm512_min_pd(a, b); }
template <int Mode>
BPTT_INLINE __m512 round(__m512 x) { return _mm512_roundscale_ps(x, Mode); }
template <int Mode>
BPTT_INLINE __m512d round(__m512d x) { return _mm512_roundscale_pd(x, Mode); }
BPTT_INLINE uint32_t bits(__m512 x) { return _mm512_test_epi32_mask((__m512i)x, (__m512i)x); }
BPTT_INLINE uint32_t bits(__m512d x) { return _mm512_test_epi64_mask((__m512i)x, (__m512i)x); }
#else
BPTT_INLINE __m256 sqrt(__m256 x) { return _mm256_sqrt_ps(x); }
BPTT_INLINE __m256d sqrt(__m256d x) { return _mm256_sqrt_pd(x); }
BPTT_INLINE __m256 max(__m256 a, __m256 b) { return _mm256_max_ps(a, b); }
BPTT_INLINE __m256d max(__m256d a, __m256d b) { return _mm256_max_pd(a, b); }
BPTT_INLINE __m256 min(__m256 a, __m256 b) { return _mm256_min_ps(a, b); }
BPTT_INLINE __m256d min(__m256d a, __m256d b) { return _mm256_min_pd(a, b); }
template <int Mode>
BPTT_INLINE __m256 round(__m256 x) { return _mm256_round_ps(x, Mode); }
template <int Mode>
BPTT_INLINE __m256d round(__m256d x) { return _mm256_round_pd(x, Mode); }
BPTT_INLINE uint32_t bits(__m256 x) { return _mm256_movemask_ps(x); }
BPTT_INLINE uint32_t bits(__m256d x) { return _mm256_movemask_pd(x); }
#endif
}  // namespace x86

BPTT_INLINE V sqrt(V x) { return x86::sqrt(x); }
BPTT_INLINE V at_least(V x, V bound) { return x86::max(bound, x); }
BPTT_INLINE V at_most(V x, V bound) { return x86::min(bound, x); }
BPTT_INLINE V rint(V x) { return x86::round<_MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC>(x); }
BPTT_INLINE V floor(V x) { return x86::round<_MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC>(x); }
BPTT_INLINE V trunc(V x) { return x86::round<_MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC>(x); }
BPTT_INLINE uint32_t lane_bits(Mask mask) { return x86::bits(reinterpret<V>(mask)); }
#else
#define BPTT_BY_LANE(name)                                                                    \
  BPTT_INLINE V name(V x) {                                                                   \
    return by_lane([&](int l) { return kSingle ? __builtin_##name##f(x[l]) : real(__builtin_##name(x[l])); }); \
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
