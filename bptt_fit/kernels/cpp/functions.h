// Elementary functions on vectors, good to a few units in the last place. Denormals count as zero.
#pragma once

#include <limits>

#include "simd.h"

namespace bptt {

constexpr real kInfinity = std::numeric_limits<real>::infinity();
constexpr real kNaN = std::numeric_limits<real>::quiet_NaN();
constexpr double kPi = 3.14159265358979323846;

namespace detail {

constexpr int kMantissa = std::numeric_limits<real>::digits - 1;
constexpr int kBias = std::numeric_limits<real>::max_exponent - 1;
// Adding this rounds a small number to an integer, and leaves that in the lowest bits.
constexpr real kRounder = real(3ULL << (kMantissa - 1));
// ln 2 in two parts. The first has so few bits that its multiples are exact.
constexpr double kLn2High = 0.693359375, kLn2Low = -2.1219444005469058277e-4;
constexpr double kLn2 = kLn2High + kLn2Low;

constexpr double inverse_factorial(int n) { return n < 2 ? 1 : inverse_factorial(n - 1) / n; }
constexpr double alternating(int k) { return k % 2 ? -1 : 1; }

struct Expm1 {
  static constexpr double at(int k) { return inverse_factorial(k + 1); }
};
struct Sine {
  static constexpr double at(int k) { return alternating(k) * inverse_factorial(2 * k + 1); }
};
struct Cosine {
  static constexpr double at(int k) { return alternating(k) * inverse_factorial(2 * k); }
};
struct Atanh {
  static constexpr double at(int k) { return 1.0 / (2 * k + 1); }
};

// The first Terms terms of a power series.
template <class Series, int Terms, int K = 0>
BPTT_INLINE V series(V x) {
  constexpr real coefficient = real(Series::at(K));
  if constexpr (K + 1 == Terms) {
    return splat(coefficient);
  } else {
    return series<Series, Terms, K + 1>(x) * x + coefficient;
  }
}

// exp x = power (1 + rest). The clamp makes the power exactly zero or infinite at the ends.
// Where `rest` is the result, it needs one more term than where it is added to one.
template <int Extra = 0>
struct Exponential {
  V power, rest;
  BPTT_INLINE explicit Exponential(V x) {
    x = at_most(at_least(x, splat(real(-kBias * kLn2))), splat(real((kBias + 1) * kLn2)));
    const V shifted = x * real(1 / kLn2) + (kRounder + kBias);
    const V k = shifted - (kRounder + kBias);
    const V r = x - k * real(kLn2High) - k * real(kLn2Low);
    power = reinterpret<V>(reinterpret<Bits>(shifted) << kMantissa);
    rest = r * series<Expm1, (kSingle ? 6 : 13) + Extra>(r);
  }
};

BPTT_INLINE V with_sign(V magnitude, V sign) {
  const Bits bit = reinterpret<Bits>(splat(-0.0));
  return reinterpret<V>((reinterpret<Bits>(magnitude) & ~bit) | (reinterpret<Bits>(sign) & bit));
}

// sin(x + Quarters π/2).
template <int Quarters>
BPTT_INLINE V shifted_sine(V x) {
  const V shifted = x * real(2 / kPi) + kRounder;
  const V k = shifted - kRounder;
  const V r = x - k * real(1.5703125) - k * real(4.837512969970703125e-4) -
              k * real(7.5497899548918821692e-8);
  const Bits quadrant = reinterpret<Bits>(shifted) + Quarters;
  const V square = r * r;
  const V value = select((quadrant & 1) == 0, r * series<Sine, kSingle ? 5 : 9>(square),
                         series<Cosine, kSingle ? 5 : 9>(square));
  return reinterpret<V>(reinterpret<Bits>(value) ^ (quadrant >> 1 << (8 * sizeof(real) - 1)));
}

}  // namespace detail

BPTT_INLINE V reciprocal(V x) { return real(1) / x; }
BPTT_INLINE V divide(V a, V b) { return a / b; }
BPTT_INLINE V abs(V x) { return detail::with_sign(x, V{}); }
BPTT_INLINE V max(V a, V b) { return select(b == b, at_least(a, b), b); }
BPTT_INLINE V min(V a, V b) { return select(b == b, at_most(a, b), b); }
BPTT_INLINE V sin(V x) { return detail::shifted_sine<0>(x); }
BPTT_INLINE V cos(V x) { return detail::shifted_sine<1>(x); }

BPTT_INLINE V exp(V x) {
  const detail::Exponential<> e(x);
  return e.power * (e.rest + real(1));
}

BPTT_INLINE V expm1(V x) {
  const detail::Exponential<1> e(x);
  return select(e.power < kInfinity, e.power * e.rest + (e.power - real(1)), e.power + x);
}

BPTT_INLINE V logistic(V x) { return reciprocal(real(1) + exp(-x)); }

BPTT_INLINE V tanh(V x) {
  const detail::Exponential<1> e(real(2) * at_most(x, splat(20)));
  const V grown = e.power * e.rest + (e.power - real(1));
  return grown / (grown + real(2));
}

BPTT_INLINE V log(V x) {
  using namespace detail;
  // x = 2^k m, with m between 1/√2 and √2.
  const Bits one = reinterpret<Bits>(splat(1));
  const Bits moved = reinterpret<Bits>(x) + (one - reinterpret<Bits>(splat(0.70710678118654752)));
  const Bits exponent = moved >> kMantissa;
  const V k = reinterpret<V>(exponent | reinterpret<Bits>(splat(kRounder))) - (kRounder + kBias);
  const V m = reinterpret<V>(reinterpret<Bits>(x) - (exponent << kMantissa) + one);
  const V s = (m - real(1)) / (m + real(1));
  const V value =
      k * real(kLn2High) + (k * real(kLn2Low) + (s + s) * series<Atanh, kSingle ? 5 : 11>(s * s));
  const V limit = select(x == real(0), splat(-kInfinity), select(x > real(0), x, splat(kNaN)));
  return select((x > real(0)) & (x < kInfinity), value, limit);
}

BPTT_INLINE V log1p(V x) {
  const V rounded = real(1) + x;  // the quotient below cancels this rounding
  const Mask plain = (rounded == real(1)) | (x == kInfinity);
  return select(plain, x, log(rounded) * (x / (rounded - real(1))));
}

BPTT_INLINE V pow(V x, V y) {
  const V size = exp(y * log(abs(x))), half = y * real(0.5);
  const V negative = select(floor(y) == y, select(floor(half) == half, size, -size), splat(kNaN));
  return select((y == real(0)) | (x == real(1)), splat(1), select(x < real(0), negative, size));
}

BPTT_INLINE V atan2(V y, V x) {
  const Mask steep = abs(x) < abs(y);
  const V small = select(steep, abs(x), abs(y)), large = select(steep, abs(y), abs(x));
  // Past tan(π/8), turn by π/4.
  const Mask turned = small > large * real(0.41421356237309505);
  const V t = select(turned, small - large, small) / select(turned, small + large, large);
  V angle = t * detail::series<detail::Atanh, kSingle ? 9 : 20>(-t * t);
  angle = select(small + large == real(0), V{}, angle + masked(turned, splat(kPi / 4)));
  angle = select(steep, real(kPi / 2) - angle, angle);
  angle = select(detail::with_sign(splat(1), x) < real(0), real(kPi) - angle, angle);
  return detail::with_sign(angle, y);
}

// Rare enough to leave to the C library.
BPTT_INLINE V erf(V x) {
  return by_lane([&](int lane) { return real(__builtin_erf(x[lane])); });
}
BPTT_INLINE V erfc(V x) {
  return by_lane([&](int lane) { return real(__builtin_erfc(x[lane])); });
}
BPTT_INLINE V fmod(V a, V b) {
  return by_lane([&](int lane) { return real(__builtin_fmod(a[lane], b[lane])); });
}

}  // namespace bptt
