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

// Two rows, as offsets in reals.
struct Pair {
  uint32_t i, j;
};

// A row of kCoordinates ends with the particle's attributes. A bar is a cotangent.
enum Array { kCoordinates, kMomenta, kCoordinatesBar, kMomentaBar, kArrays };
enum UniformKind { kFixed, kVarying, kUniformKinds };

struct Call {
  real* rows[kArrays];
  const real* uniforms[kUniformKinds];
  // Entry [kBlock * k + c] collects for uniform k + c. Blocks that never overlap keep a table's
  // updates from stalling on one another.
  double* uniform_bars[kUniformKinds];
  double* energy;
  const Pair* pairs;
  Pair* scratch;   // as long as pairs
  uint32_t first;  // the number of the first pair or particle
  uint32_t count;
  real weight;
  uint32_t key[2];
  uint32_t clock;
};

using Routine = void (*)(const Call&);

}  // namespace bptt
