// Find the pairs within a distance, in time proportional to the number of particles.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "box.h"

namespace bptt {

// Particles sorted into cells at least `reach` wide, which are sliced along x if they are full. A
// particle's place in that order is its rank.
class Cells {
 public:
  // Particles that are not finite are left out: they are near nothing.
  void sort(const real* rows, int width, uint32_t n, const Box& box, double reach) {
    const int dimension = box.dimension;
    box_ = box;
    reach_ = real(reach);
    choose_grid(n, reach);
    const uint32_t cells = shape_[0] * shape_[1] * shape_[2];
    starts_.assign(cells + 3, 0);
    places_.resize(n);
    for (uint32_t particle = 0; particle < n; ++particle) {
      places_[particle] = locate(rows + size_t(particle) * width, dimension);
      ++starts_[cell(places_[particle]) + 2];
    }
    for (uint32_t k = 2; k < cells + 3; ++k) starts_[k] += starts_[k - 1];
    particles_.resize(n);
    for (auto& axis : positions_) axis.assign(n + kLanes, 0);
    for (uint32_t particle = 0; particle < n; ++particle) {
      const uint32_t rank = starts_[cell(places_[particle]) + 1]++;
      particles_[rank] = particle;
      for (int axis = 0; axis < dimension; ++axis) {
        positions_[axis][rank] = rows[size_t(particle) * width + axis];
      }
    }
    size_ = starts_[cells];
  }

  uint32_t size() const { return size_; }
  uint32_t particle(uint32_t rank) const { return particles_[rank]; }

  // Writes the ranks of half of a particle's neighbours, such that each pair comes up once, and
  // returns their number. `found` must have room for size() + kMostLanes.
  uint32_t later_neighbors(uint32_t rank, uint32_t* found) const {
    const Place place = places_[particles_[rank]];
    const int nx = shape_[0], ny = shape_[1], beyond = place.x + span_ + 1;
    const uint32_t* line = &starts_[cell(place) - place.x];
    Runs runs;
    runs.add(rank + 1, line[std::min(beyond, nx)]);
    runs.add(line[0], line[std::max(beyond - nx, 0)]);
    if (ny > 1) add_line(place, 1, 0, runs);
    if (shape_[2] > 1) {
      for (int dy = -(ny > 1); dy <= (ny > 1); ++dy) add_line(place, dy, 1, runs);
    }
    return scan(rank, runs, found);
  }

  // The same for all of its neighbours.
  uint32_t all_neighbors(uint32_t rank, uint32_t* found) const {
    Runs runs;
    for (int dz = -(shape_[2] > 1); dz <= (shape_[2] > 1); ++dz) {
      for (int dy = -(shape_[1] > 1); dy <= (shape_[1] > 1); ++dy) {
        add_line(places_[particles_[rank]], dy, dz, runs);
      }
    }
    return uint32_t(std::remove(found, found + scan(rank, runs, found), rank) - found);
  }

 private:
  struct Place {
    int x, y, z;
  };
  uint32_t cell(Place place) const { return (place.z * shape_[1] + place.y) * shape_[0] + place.x; }

  // Stretches of ranks, none of them empty.
  struct Runs {
    uint32_t begins[20], ends[20];
    int count = 0;
    BPTT_INLINE void add(uint32_t begin, uint32_t end) {
      begins[count] = begin, ends[count] = end;
      count += begin < end;
    }
  };

  // The cells in reach along x, a step of dy and dz away. They are contiguous, except across the wall.
  BPTT_INLINE void add_line(Place place, int dy, int dz, Runs& runs) const {
    const int nx = shape_[0], first = place.x - span_, beyond = place.x + span_ + 1;
    const Place start = {0, wrapped(place.y + dy, shape_[1]), wrapped(place.z + dz, shape_[2])};
    const uint32_t* line = &starts_[cell(start)];
    runs.add(line[std::max(first, 0)], line[std::min(beyond, nx)]);
    if (first < 0) runs.add(line[first + nx], line[nx]);
    if (beyond > nx) runs.add(line[0], line[beyond - nx]);
  }

  uint32_t scan(uint32_t rank, const Runs& runs, uint32_t* found) const {
    return box_.slanted ? scan<true>(rank, runs, found) : scan<false>(rank, runs, found);
  }

  // Distances are found for a batch of vectors before any is stored. Else each load would wait to
  // learn where the last store goes.
  template <bool Slanted>
  uint32_t scan(uint32_t rank, const Runs& runs, uint32_t* found) const {
    constexpr int kBatch = 64;
    const real *xs = positions_[0].data(), *ys = positions_[1].data(), *zs = positions_[2].data();
    const V x = splat(xs[rank]), y = splat(ys[rank]), z = splat(zs[rank]);
    const V limit = splat(reach_ * reach_);
    uint32_t starts[kBatch], near[kBatch], count = 0;
    int size = 0;
    const auto flush = [&]() __attribute__((always_inline)) {
      for (int k = 0; k < size; ++k) {
        store_chosen(found + count, lane_numbers<Words>() + starts[k], near[k]);
        count += __builtin_popcount(near[k]);
      }
      size = 0;
    };
    for (int run = 0; run < runs.count; ++run) {
      for (uint32_t at = runs.begins[run], end = runs.ends[run]; at < end; at += kLanes) {
        const V square =
            box_.square<Slanted>(load<V>(xs + at) - x, load<V>(ys + at) - y, load<V>(zs + at) - z);
        const uint32_t live = (1u << std::min<uint32_t>(end - at, kLanes)) - 1;
        starts[size] = at;
        near[size] = lane_bits(square < limit) & live;
        if (++size == kBatch) flush();
      }
    }
    flush();
    return count;
  }

  static int wrapped(int k, int count) { return k < 0 ? k + count : k >= count ? k - count : k; }

  // An open axis is cut into slices as thick as the reach, which take its cells in turn.
  void choose_grid(uint32_t n, double reach) {
    // With fewer than three along an axis, a cell would be its own neighbour twice over.
    const auto cut = [&](double count) {
      return count >= 3 && n > kFewParticles ? int(std::min(count, 1e9)) : 1;
    };
    // Wider cells where there would be many more cells than particles.
    const double most = 4.0 * n + 1;
    double cells = most + 1;
    for (double side = reach; cells > most; side *= 1.25) {
      cells = 1;
      for (int axis = 0; axis < 3; ++axis) {
        cells *= shape_[axis] = box_.periodic[axis] ? cut(box_.heights[axis] / side) : 1;
      }
    }
    const auto open = std::count(box_.periodic, box_.periodic + box_.dimension, false);
    for (int axis = 0; axis < box_.dimension; ++axis) {
      if (!box_.periodic[axis]) shape_[axis] = cut(std::pow(most / cells, 1.0 / open));
      const double scale = box_.periodic[axis] ? 1 : box_.heights[axis] / (shape_[axis] * reach);
      for (int k = 0; k < 3; ++k) rates_[axis][k] = scale * box_.reciprocal[axis][k];
    }
    span_ = shape_[0] > 1;
    const int slices = std::min<int>(n / (2 * shape_[0] * shape_[1] * shape_[2]), kMostSlices);
    if (span_ && box_.periodic[0] && slices > 1) {
      span_ = slices;
      shape_[0] = int(std::min(box_.heights[0] / reach, 2.0 * shape_[0]) * slices);
    }
  }

  Place locate(const real* row, int dimension) const {
    int index[3] = {};
    for (int axis = 0; axis < dimension; ++axis) {
      if (!std::isfinite(row[axis])) return {0, 0, shape_[2]};  // one past the last cell
      if (shape_[axis] == 1) continue;
      double turns = 0;
      for (int k = 0; k < dimension; ++k) turns += row[k] * rates_[axis][k];
      if (!std::isfinite(turns)) return {0, 0, shape_[2]};
      index[axis] = std::min(int((turns - std::floor(turns)) * shape_[axis]), shape_[axis] - 1);
    }
    return {index[0], index[1], index[2]};
  }

  // Up to here, scanning all the others beats visiting cells.
  static constexpr uint32_t kFewParticles = 128;
  static constexpr int kMostSlices = 8;

  int shape_[3];
  int span_;           // how many cells along x are within reach, on each side
  double rates_[3][3];  // row k gives how often a position has gone round the cells of axis k
  Box box_;
  real reach_;
  uint32_t size_ = 0;
  std::vector<uint32_t> starts_, particles_;
  std::vector<Place> places_;
  std::vector<real> positions_[3];
};

}  // namespace bptt
