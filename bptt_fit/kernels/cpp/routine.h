// What the runtime hands to a generated routine. BPTT_REAL is float or double.
#pragma once

#include <cstddef>
#include <cstdint>

#define BPTT_EXPORT extern "C" __attribute__((visibility("default")))
#define BPTT_INLINE inline __attribute__((always_inline))

namespace bptt {

using real = BPTT_REAL;

// Rows are loaded and stored in blocks of this many numbers.
constexpr int kBlock = 4;
// Lists and arrays of rows are padded to a multiple of the most that one turn of a loop takes.
constexpr int kMostLanes = 64;
// Pairs that a search finds come in strips: a particle and this many of its partners. It is loaded
// and added to once for them all. Where partners run out, the particle stands in for them.
constexpr int kStrip = 4;

// A row of kCoordinates ends with the particle's attributes. A bar is a cotangent.
enum Array {
  kCoordinates,
  kMomenta,
  kCoordinatesBar,
  kMomentaBar,
  kDensities,
  kDensitiesBar,
  kArrays
};
enum UniformKind { kFixed, kVarying, kUniformKinds };

struct Call {
  real* rows[kArrays];
  const real* numbers;  // the constants of its code
  const real* uniforms[kUniformKinds];
  double* uniform_bars[kUniformKinds];
  double* energy;  // its entries, in order
  // The rows of the members, as offsets in reals: item by item, or for strips, member by member.
  const uint32_t* items;
  size_t stride;   // from one member of a strip to the next
  uint32_t first;  // the number of the first item or particle
  uint32_t count;
  real weight;
  uint32_t key[2];
  uint32_t clock;
};

using Routine = void (*)(const Call&);

}  // namespace bptt
