// A group's items, kept valid as the particles move. groups.py says what the groups are.
#pragma once

#include <atomic>
#include <vector>

#include "cells.h"
#include "parts.h"
#include "team.h"
#include "triplets.h"

namespace bptt {

struct Group {
  enum Kind { kListed, kPairs, kTriplets } kind;
  size_t most_pairs;
  double cutoff;
  const int32_t* listed;  // [listed_count, members]
  uint32_t listed_count;
  int members;  // of what the list keeps: for pairs a strip, for triplets a centre and neighbour
  const int32_t *excluded_starts, *excluded_partners;  // or null
};

class List {
 public:
  std::vector<Part> parts;
  std::atomic<bool> overflowed{false};

  // For particles that stand still, the skin need only cover rounding.
  List(Group group, Shape shape, Box box, int threads, bool moving)
      : parts(shape.parts()), group_(group), shape_(shape), box_(box),
        skin_((moving ? 0.1 : 1e-3) * group.cutoff), workspaces_(threads) {
    if (searches()) anchors_.resize(size_t(shape.n) * kBlock);
  }

  // Notes how far a block's particles have gone since the list was made.
  void watch(const real* rows, int block) {
    if (!searches() || !built_) return;
    using Short = Vector<real, kBlock>;
    const Short spatial = {1, 1, real(box_.dimension > 2), 0};
    const real limit = real(skin_ * skin_ / 4);
    bool far = false;
    for (size_t k = shape_.block_start(block), end = shape_.block_start(block + 1); k < end; ++k) {
      Short d = load<Short>(rows + k * shape_.width) - load<Short>(&anchors_[k * kBlock]);
      d = spatial > 0 ? d * d : Short{};
      far |= d[0] + d[1] + d[2] > limit;
    }
    if (far) stale_.store(true, std::memory_order_relaxed);
  }

  // Makes the list anew if it may have lost a pair. Every block must have been watched.
  void refresh(Member& member, const real* rows, int stage) {
    if (overflowed || (built_ && !stale_.load(std::memory_order_relaxed))) return;
    if (searches()) member.once([&] { sort(rows, stage); });
    member.each(int(parts.size()), [&](int index) {
      Workspace& workspace = workspaces_[member.rank()];
      const uint32_t count = searches() ? search(index, workspace) : copy_listed(index, workspace);
      arrange(parts[index], count, workspace);
    });
    member.once([&] {
      built_ = true;
      stale_ = false;
      overflowed = found_.exchange(0) > group_.most_pairs;
      for (Part& part : parts) part.count = overflowed ? 0 : part.count;
    });
  }

  // Calls the routine on a part's items. The call's coordinates must be the part's.
  void visit(Member& member, Part& part, Routine routine, Call call) {
    call.items = part.items.data();
    call.stride = padded(part.count);
    call.first = part.first;
    call.count = part.count;
    if (group_.kind != Group::kTriplets) return routine(call);
    Workspace& workspace = workspaces_[member.rank()];
    workspace.near.resize(std::max(workspace.near.size(), padded(part.count)));
    const uint32_t near = pairs_in_range(reinterpret_cast<const Pair*>(call.items), part.count,
                                         call.rows[kCoordinates], box_, real(group_.cutoff),
                                         workspace.near.data());
    each_triplet(workspace.near.data(), near, workspace.triplets,
                 [&](const Item<3>* triplets, uint32_t count) {
                   call.items = triplets->row;
                   call.count = count;
                   routine(call);
                 });
  }

  // What `visit` itself reads.
  Arrays reads() const { return group_.kind == Group::kTriplets ? 1 << kCoordinates : 0; }

 private:
  // Items are gathered here by label: a rank for those found, the particle for those listed.
  struct alignas(64) Workspace {
    std::vector<uint32_t> labels, neighbors, offsets;
    std::vector<uint64_t> used;
    std::vector<Pair> near;
    std::vector<Item<3>> triplets;
  };

  bool searches() const { return group_.kind != Group::kListed; }
  uint32_t particle(uint32_t label) const { return searches() ? cells_.particle(label) : label; }

  void sort(const real* rows, int stage) {
    const double cutoff = group_.cutoff;
    if (built_) {
      // A thicker skin costs pairs at every step and saves searches; this minimises the sum.
      const double speed = skin_ / std::abs(stage - built_at_);
      double pairs = 1;
      for (const Part& part : parts) pairs += part.count * (group_.members - 1);
      const double cost = std::max(kSearchCost, kParticleCost * shape_.n / pairs);
      const double best = std::sqrt(cost * cutoff * speed / box_.dimension);
      skin_ = std::clamp(0.5 * (skin_ + best), 0.02 * cutoff, 0.5 * cutoff);
    }
    // Past half of a slanted cell's width, a search may see the wrong image.
    if (box_.slanted) skin_ = std::min(skin_, std::max(0.0, box_.width / 2 - cutoff));
    built_at_ = stage;
    cells_.sort(rows, shape_.width, shape_.n, box_, cutoff + skin_);
    for (size_t k = 0; k < shape_.n; ++k) {
      std::copy_n(rows + k * shape_.width, kBlock, &anchors_[k * kBlock]);
    }
  }

  uint32_t search(int index, Workspace& workspace) {
    workspace.neighbors.resize(shape_.n + kMostLanes);
    uint32_t* neighbors = workspace.neighbors.data();
    std::vector<uint32_t>& labels = workspace.labels;
    const size_t size = cells_.size();
    size_t length = 0, unreported = 0;
    for (uint32_t rank = size * index / parts.size(); rank < size * (index + 1) / parts.size();
         ++rank) {
      uint32_t more = group_.kind == Group::kPairs ? cells_.later_neighbors(rank, neighbors)
                                                   : cells_.all_neighbors(rank, neighbors);
      if (group_.excluded_partners) more = drop_excluded(rank, neighbors, more);
      const size_t most = length + 2 * (more + kStrip);
      if (labels.size() < most) labels.resize(2 * most);
      uint32_t* const next = labels.data() + length;
      length += group_.kind == Group::kPairs ? write<kStrip>(rank, neighbors, more, next)
                                             : write<1>(rank, neighbors, more, next);
      if ((unreported += more) > 1 << 16) {
        if ((found_ += std::exchange(unreported, 0)) > group_.most_pairs) return 0;
      }
    }
    found_ += unreported;
    return uint32_t(length / group_.members);
  }

  // Writes items of a particle and so many partners, and returns the number of labels in them.
  template <int Partners>
  static size_t write(uint32_t own, uint32_t* partners, uint32_t count, uint32_t* labels) {
    std::fill_n(partners + count, Partners, own);
    size_t length = 0;
    for (uint32_t k = 0; k < count; k += Partners, length += 1 + Partners) {
      labels[length] = own;
      std::memcpy(labels + length + 1, partners + k, Partners * sizeof own);
    }
    return length;
  }

  // Excluded pairs never enter the list: subtracting their cores would cancel badly.
  uint32_t drop_excluded(uint32_t rank, uint32_t* neighbors, uint32_t count) const {
    const int32_t* starts = group_.excluded_starts + particle(rank);
    const int32_t* partners = group_.excluded_partners + starts[0];
    const int size = starts[1] - starts[0];
    if (size == 0) return count;
    uint32_t kept = 0;
    for (uint32_t k = 0; k < count; ++k) {
      // Bisection with no branch on the data, which could not be predicted.
      const int32_t other = int32_t(cells_.particle(neighbors[k]));
      const int32_t* nearest = partners;
      for (int left = size; left > 1; left -= left / 2) {
        nearest += left / 2 * (nearest[left / 2] <= other);
      }
      neighbors[kept] = neighbors[k];
      kept += *nearest != other;
    }
    return kept;
  }

  uint32_t copy_listed(int index, Workspace& workspace) {
    const size_t begin = size_t(group_.listed_count) * index / parts.size();
    const size_t end = size_t(group_.listed_count) * (index + 1) / parts.size();
    workspace.labels.assign(group_.listed + begin * group_.members,
                            group_.listed + end * group_.members);
    parts[index].first = uint32_t(begin);
    return uint32_t(end - begin);
  }

  // Turns the labels into offsets of the part's rows.
  void arrange(Part& part, uint32_t count, Workspace& workspace) const {
    const size_t members = group_.members;
    const uint32_t* source = workspace.labels.data();
    const auto whose = [&](uint32_t label) { return particle(label); };
    if (parts.size() > 1) {
      part.place_rows(shape_, source, count * members, whose, workspace.offsets, workspace.used);
    } else {
      workspace.offsets.resize(shape_.n);
      for (uint32_t k = 0; k < shape_.n; ++k) workspace.offsets[k] = whose(k) * shape_.width;
    }
    part.count = count;
    part.items.resize(padded(count) * members);
    const uint32_t* offsets = workspace.offsets.data();
    uint32_t* target = part.items.data();
    if (group_.kind == Group::kPairs) {
      const size_t stride = padded(count);
      deal<16>(count, [&](size_t k) {
#pragma GCC unroll 8
        for (size_t m = 0; m <= kStrip; ++m) target[m * stride] = offsets[source[(1 + kStrip) * k + m]];
        ++target;
      });
      for (size_t m = 0; m <= kStrip; ++m) std::fill_n(target + m * stride, stride - count, 0);
    } else {  // a listed item's place is its number, and a centre's neighbours must stay together
      for (size_t k = 0; k < count * members; ++k) *target++ = offsets[source[k]];
      std::fill(target, part.items.data() + part.items.size(), 0);
    }
  }

  // A search, in units of a pass over the pairs that it finds. Where those are few, it is the
  // particles that cost, each as much as so many pairs.
  static constexpr double kSearchCost = 1.5, kParticleCost = 30;

  Group group_;
  Shape shape_;
  Box box_;
  double skin_;
  std::vector<Workspace> workspaces_;
  Cells cells_;
  std::vector<real> anchors_;
  bool built_ = false;
  int built_at_ = 0;
  std::atomic<bool> stale_{false};
  std::atomic<size_t> found_{0};
};

}  // namespace bptt
