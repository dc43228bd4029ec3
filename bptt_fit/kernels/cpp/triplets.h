// Triplets are too many to keep, so they are made from each centre's neighbours at every step.
#pragma once

#include <vector>

#include "box.h"
#include "parts.h"

namespace bptt {

// The rows of an item's members.
template <int Members>
struct Item {
  uint32_t row[Members];
};
using Pair = Item<2>;

// Copies the pairs within the cutoff to `near`, in their order, and returns their number.
inline uint32_t pairs_in_range(const Pair* pairs, uint32_t count, const real* coordinates,
                               const Box& box, real cutoff, Pair* near) {
  const V limit = splat(cutoff * cutoff);
  uint32_t kept = 0;
  for (uint32_t at = 0; at < count; at += kLanes) {
    const uint32_t* rows = pairs[at].row;
    const Block link = gather_link(coordinates, Listed<2>(rows), Listed<2>(rows + 1));
    const V z = box.dimension > 2 ? link.column[2] : V{};
    const Mask beyond = box.square(link.column[0], link.column[1], z) >= limit;
    const uint32_t bits = lane_bits(first_lanes(count - at) & ~beyond);
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) {
      near[kept] = pairs[at + lane];
      kept += bits >> lane & 1;
    }
  }
  return kept;
}

// Calls visit(triplets, their number) for batches of (j, centre, k), from pairs (centre, neighbour)
// in which each centre's are together. `batch` is room to work in.
template <class Visit>
void each_triplet(const Pair* pairs, uint32_t count, std::vector<Item<3>>& batch, Visit visit) {
  constexpr size_t kBatch = 1024;  // stays in the fastest cache
  size_t size = 0;
  const auto flush = [&] {
    const Item<3>* made = batch.data();
    Item<3>* const dealt = batch.data() + size;
    Item<3>* next = dealt;
    deal<16>(size, [&](size_t k) { *next++ = made[k]; });
    std::fill_n(next, kMostLanes, Item<3>{});
    visit(dealt, uint32_t(std::exchange(size, 0)));
  };
  for (uint32_t begin = 0, end = 0; begin < count; begin = end) {
    const uint32_t centre = pairs[begin].row[0];
    while (end < count && pairs[end].row[0] == centre) ++end;
    batch.resize(std::max(batch.size(), 2 * (kBatch + (end - begin)) + kMostLanes));
    for (uint32_t k = begin + 1; k < end; ++k) {
      Item<3>* next = batch.data() + size;
      const uint32_t last = pairs[k].row[1];
      for (uint32_t j = begin; j < k; ++j) *next++ = {pairs[j].row[1], centre, last};
      if ((size += k - begin) >= kBatch) flush();
    }
  }
  if (size) flush();
}

}  // namespace bptt
