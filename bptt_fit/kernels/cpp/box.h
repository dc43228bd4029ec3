// The cell of cell.py.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "simd.h"

namespace bptt {

// In 2D, the third axis is open and of length 1.
struct Box {
  int dimension = 0;
  bool periodic[3] = {}, slanted = false;
  real vectors[3][3] = {{1, 0, 0}, {0, 1, 0}, {0, 0, 1}};
  double reciprocal[3][3] = {};  // row k gives a position's k-th fraction
  real images[3][3] = {};        // the same, but zero for an open axis
  double heights[3] = {};
  double width = std::numeric_limits<double>::infinity();

  Box() = default;
  Box(const real* given, const int64_t* flags, int count) : dimension(count) {
    for (int axis = 0; axis < count; ++axis) {
      periodic[axis] = flags[axis];
      for (int k = 0; k < count; ++k) {
        vectors[axis][k] = given[axis * count + k];
        slanted |= k != axis && vectors[axis][k] != 0;
      }
    }
    const auto cofactor = [&](int axis, int k) {
      const real *a = vectors[(axis + 1) % 3], *b = vectors[(axis + 2) % 3];
      return double(a[(k + 1) % 3]) * b[(k + 2) % 3] - double(a[(k + 2) % 3]) * b[(k + 1) % 3];
    };
    double determinant = 0;
    for (int k = 0; k < 3; ++k) determinant += vectors[0][k] * cofactor(0, k);
    for (int axis = 0; axis < 3; ++axis) {
      double* row = reciprocal[axis];
      for (int k = 0; k < 3; ++k) {
        row[k] = cofactor(axis, k) / determinant;
        images[axis][k] = periodic[axis] ? real(row[k]) : 0;
      }
      heights[axis] = 1 / std::hypot(row[0], row[1], row[2]);
      if (periodic[axis]) width = std::min(width, heights[axis]);
    }
  }

  // The squared lengths of the nearest images, for a vector of displacements at a time.
  BPTT_INLINE V square(V x, V y, V z) const {
    return slanted ? square<true>(x, y, z) : square<false>(x, y, z);
  }
  template <bool Slanted>
  BPTT_INLINE V square(V x, V y, V z) const {
    V d[3] = {x, y, z};
#pragma GCC unroll 3
    for (int axis = 0; axis < 3; ++axis) {
      const real *row = images[axis], *step = vectors[axis];
      if (Slanted) {
        const V cells = rint(x * splat(row[0]) + y * splat(row[1]) + z * splat(row[2]));
        for (int k = 0; k < 3; ++k) d[k] -= cells * splat(step[k]);
      } else {
        d[axis] -= splat(step[axis]) * rint(d[axis] * splat(row[axis]));
      }
    }
    return d[0] * d[0] + d[1] * d[1] + d[2] * d[2];
  }
};

}  // namespace bptt
