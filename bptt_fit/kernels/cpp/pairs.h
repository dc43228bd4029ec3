// A term's pairs, kept valid as the particles move, and cut into parts that threads can share.
#pragma once

#include <atomic>
#include <limits>
#include <vector>

#include "cells.h"
#include "rows.h"
#include "team.h"

namespace bptt {

inline size_t padded(size_t count) { return (count + kMostLanes - 1) / kMostLanes * kMostLanes; }

// The sizes of one replica.
struct Shape {
  uint32_t n;
  int dimension;
  int width;  // of a row

  // A power of two, so that the usual numbers of threads divide it.
  int parts() const {
    int parts = 1;
    while (parts < 64 && parts * 1024u <= n) parts *= 2;
    return parts;
  }
  // The particles are cut into as many blocks as there are parts.
  uint32_t block_start(int block) const {
    return uint32_t(std::min<size_t>(n, padded(size_t(n) * block / parts())));
  }
};

// Some of the pairs. Where there are several parts, each works on its own copy of the rows that
// it touches: no two threads then write to one row, and the rows stay in the core's cache.
struct alignas(64) Part {
  std::vector<Pair> pairs, scratch;
  uint32_t first = 0, count = 0;
  std::vector<uint32_t> members;       // the particle of each local row, block by block
  std::vector<uint32_t> block_starts;  // the first local row of each block of particles
  std::vector<real> rows[kArrays];
};

class PairList {
 public:
  std::vector<Part> parts;
  std::atomic<bool> overflowed{false};

  // Over `listed` if the cutoff is zero, and else over at most `most_pairs` that it finds.
  PairList(Shape shape, const real* box, double cutoff, size_t most_pairs, const int32_t* listed,
           uint32_t listed_count, int threads)
      : parts(shape.parts()), shape_(shape), box_(box), cutoff_(cutoff), skin_(0.1 * cutoff),
        most_pairs_(most_pairs), listed_(listed), listed_count_(listed_count),
        workspaces_(threads) {
    if (cutoff > 0) anchors_.resize(size_t(shape.n) * kBlock);
  }

  // Notes how far a block's particles have gone since the list was made.
  void watch(const real* rows, int block) {
    if (cutoff_ == 0 || !built_) return;
    using Short = Vector<real, kBlock>;
    const Short spatial = {1, 1, real(shape_.dimension > 2), 0};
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
    if (cutoff_ > 0) member.once([&] { sort(rows, stage); });
    member.each(int(parts.size()), [&](int index) {
      Workspace& workspace = workspaces_[member.rank()];
      const uint32_t count = cutoff_ > 0 ? search(index, workspace) : copy_listed(index, workspace);
      arrange(parts[index], count, workspace);
    });
    member.once([&] {
      built_ = true;
      stale_ = false;
      overflowed = found_.exchange(0) > most_pairs_;
      for (Part& part : parts) part.count = overflowed ? 0 : part.count;
    });
  }

 private:
  static constexpr uint32_t kUnused = std::numeric_limits<uint32_t>::max();

  // Pairs are gathered here by label: a rank for those found, the particle for those listed.
  struct alignas(64) Workspace {
    std::vector<Pair> pairs;
    std::vector<uint32_t> neighbors, offsets;
    std::vector<uint64_t> used;
  };

  void sort(const real* rows, int stage) {
    if (built_) {
      // A thicker skin costs pairs at every step and saves searches; this minimises the sum.
      const double speed = skin_ / std::abs(stage - built_at_);
      const double best = std::sqrt(kSearchCost * cutoff_ * speed / shape_.dimension);
      skin_ = std::clamp(0.5 * (skin_ + best), 0.02 * cutoff_, 0.3 * cutoff_);
    }
    built_at_ = stage;
    cells_.sort(rows, shape_.width, shape_.n, box_, shape_.dimension, cutoff_ + skin_);
    for (size_t k = 0; k < shape_.n; ++k) {
      std::copy_n(rows + k * shape_.width, kBlock, &anchors_[k * kBlock]);
    }
  }

  uint32_t search(int index, Workspace& workspace) {
    workspace.neighbors.resize(shape_.n + kMostLanes);
    uint32_t* neighbors = workspace.neighbors.data();
    const size_t size = cells_.size();
    size_t count = 0, reported = 0;
    for (uint32_t rank = size * index / parts.size(); rank < size * (index + 1) / parts.size();
         ++rank) {
      const uint32_t more = cells_.neighbors(rank, neighbors);
      if (workspace.pairs.size() < count + more) workspace.pairs.resize(2 * (count + more));
      Pair* pairs = workspace.pairs.data() + count;
      for (uint32_t k = 0; k < more; ++k) pairs[k] = {rank, neighbors[k]};
      count += more;
      if (count - reported > 1 << 16) {
        if ((found_ += count - reported) > most_pairs_) return 0;
        reported = count;
      }
    }
    found_ += count - reported;
    return uint32_t(count);
  }

  uint32_t copy_listed(int index, Workspace& workspace) {
    const size_t begin = size_t(listed_count_) * index / parts.size();
    const size_t end = size_t(listed_count_) * (index + 1) / parts.size();
    workspace.pairs.resize(end - begin);
    for (size_t k = begin; k < end; ++k) {
      workspace.pairs[k - begin] = {uint32_t(listed_[2 * k]), uint32_t(listed_[2 * k + 1])};
    }
    parts[index].first = uint32_t(begin);
    return uint32_t(end - begin);
  }

  uint32_t particle(uint32_t label) const { return cutoff_ > 0 ? cells_.particle(label) : label; }

  // Gives each label that the part uses the offset of its row.
  void place_rows(Part& part, uint32_t count, Workspace& workspace) const {
    std::vector<uint32_t>& offsets = workspace.offsets;
    if (parts.size() == 1) {
      offsets.resize(shape_.n);
      for (uint32_t label = 0; label < shape_.n; ++label) {
        offsets[label] = particle(label) * shape_.width;
      }
      return;
    }
    offsets.assign(shape_.n, kUnused);
    for (uint32_t k = 0; k < count; ++k) {
      offsets[workspace.pairs[k].i] = offsets[workspace.pairs[k].j] = 0;
    }
    // A counting sort by block, so that a block's owner finds its rows side by side.
    const int blocks = int(parts.size());
    uint32_t bounds[65];
    for (int block = 0; block <= blocks; ++block) bounds[block] = shape_.block_start(block);
    workspace.used.clear();
    part.block_starts.assign(blocks + 2, 0);
    for (uint32_t label = 0; label < shape_.n; ++label) {
      if (offsets[label] == kUnused) continue;
      uint32_t block = uint32_t(uint64_t(particle(label)) * blocks / shape_.n);
      block -= particle(label) < bounds[block];
      block += particle(label) >= bounds[block + 1];
      workspace.used.push_back(uint64_t(block) << 32 | label);
      ++part.block_starts[block + 2];
    }
    for (int block = 2; block < blocks + 2; ++block) {
      part.block_starts[block] += part.block_starts[block - 1];
    }
    part.members.resize(workspace.used.size());
    for (uint64_t entry : workspace.used) {
      const uint32_t row = part.block_starts[(entry >> 32) + 1]++, label = uint32_t(entry);
      part.members[row] = particle(label);
      offsets[label] = row * shape_.width;
    }
  }

  void arrange(Part& part, uint32_t count, Workspace& workspace) const {
    place_rows(part, count, workspace);
    part.count = count;
    part.pairs.resize(padded(count));
    part.scratch.resize(padded(count) + kMostLanes);
    const uint32_t* offsets = workspace.offsets.data();
    const Pair* source = workspace.pairs.data();
    Pair* target = part.pairs.data();
    const auto emit = [&](size_t k) { *target++ = {offsets[source[k].i], offsets[source[k].j]}; };
    // Found pairs come sorted by their first particle. Dealing them out keeps neighbouring lanes
    // from queueing to add to one row. Listed pairs keep their order, which is their number.
    size_t done = 0;
    for (; cutoff_ > 0 && count - done >= kHands;) {
      const size_t hand = std::min<size_t>((count - done) / kHands, 64);
      for (size_t card = 0; card < hand; ++card) {
        for (size_t k = 0; k < kHands; ++k) emit(done + k * hand + card);
      }
      done += kHands * hand;
    }
    for (; done < count; ++done) emit(done);
    std::fill(target, part.pairs.data() + part.pairs.size(), Pair{0, 0});
  }

  // A search, in units of a pass over the pairs that it finds.
  static constexpr double kSearchCost = 3;
  static constexpr size_t kHands = 8;

  Shape shape_;
  const real* box_;
  double cutoff_, skin_;
  size_t most_pairs_;
  const int32_t* listed_;
  uint32_t listed_count_;
  std::vector<Workspace> workspaces_;
  Cells cells_;
  std::vector<real> anchors_;
  bool built_ = false;
  int built_at_ = 0;
  std::atomic<bool> stale_{false};
  std::atomic<size_t> found_{0};
};

}  // namespace bptt
