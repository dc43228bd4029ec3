// A list is cut into parts that threads can share. Where there are several, each works on its own
// copy of the rows that it touches: no two threads then write to one row, and the rows stay in the
// core's cache.
#pragma once

#include <algorithm>
#include <limits>
#include <vector>

#include "rows.h"

namespace bptt {

inline size_t padded(size_t count) { return (count + kMostLanes - 1) / kMostLanes * kMostLanes; }

// A set of arrays, with one bit for each.
using Arrays = unsigned;
inline bool contains(Arrays arrays, int array) { return arrays >> array & 1; }

// Calls take(k) for each k below `count`, in an order that keeps consecutive ones apart. Items come
// sorted by a particle, and neighbouring lanes would else queue to add to its row.
template <size_t Hands, class Take>
BPTT_INLINE void deal(size_t count, Take take) {
  size_t done = 0;
  while (count - done >= Hands) {
    const size_t hand = std::min<size_t>((count - done) / Hands, 64);
    for (size_t card = 0; card < hand; ++card) {
      for (size_t k = 0; k < Hands; ++k) take(done + k * hand + card);
    }
    done += Hands * hand;
  }
  for (; done < count; ++done) take(done);
}

// The sizes of one replica.
struct Shape {
  uint32_t n;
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

// An array on cache lines of its own, so that its rows straddle no more of them than they must.
template <class T>
class Aligned {
 public:
  void resize(size_t size) { lines_.resize((size * sizeof(T) + 63) / 64); }
  bool empty() const { return lines_.empty(); }
  T* data() { return reinterpret_cast<T*>(lines_.data()); }
  const T* data() const { return reinterpret_cast<const T*>(lines_.data()); }

 private:
  struct alignas(64) Line {
    T numbers[64 / sizeof(T)];
  };
  std::vector<Line> lines_;
};

struct alignas(64) Part {
  std::vector<uint32_t> items;  // as a `Call` has them
  uint32_t first = 0, count = 0;
  std::vector<uint32_t> particles;     // the particle of each local row, block by block
  std::vector<uint32_t> block_starts;  // the first local row of each block of particles
  Aligned<real> rows[kArrays];

  // Makes a local row for each of the labels, and sets `offsets[label]` to it. `particle` tells
  // whose label it is, and `used` is room to work in.
  template <class Particle>
  void place_rows(Shape shape, const uint32_t* labels, size_t size, Particle particle,
                  std::vector<uint32_t>& offsets, std::vector<uint64_t>& used) {
    constexpr uint32_t kUnused = std::numeric_limits<uint32_t>::max();
    offsets.assign(shape.n, kUnused);
    for (size_t k = 0; k < size; ++k) offsets[labels[k]] = 0;
    // A counting sort by block, so that a block's owner finds its rows side by side.
    const int blocks = shape.parts();
    uint32_t bounds[65];
    for (int block = 0; block <= blocks; ++block) bounds[block] = shape.block_start(block);
    used.clear();
    block_starts.assign(blocks + 2, 0);
    for (uint32_t label = 0; label < shape.n; ++label) {
      if (offsets[label] == kUnused) continue;
      uint32_t block = uint32_t(uint64_t(particle(label)) * blocks / shape.n);
      block -= particle(label) < bounds[block];
      block += particle(label) >= bounds[block + 1];
      used.push_back(uint64_t(block) << 32 | label);
      ++block_starts[block + 2];
    }
    for (int block = 2; block < blocks + 2; ++block) block_starts[block] += block_starts[block - 1];
    particles.resize(used.size());
    for (uint64_t entry : used) {
      const uint32_t row = block_starts[(entry >> 32) + 1]++, label = uint32_t(entry);
      particles[row] = particle(label);
      offsets[label] = row * shape.width;
    }
  }

  // Points `arrays` at local copies of those that are read, and at zeros for those added to.
  void borrow(real** arrays, Arrays reads, Arrays writes, size_t width) {
    for (int array = 0; array < kArrays; ++array) {
      if (!contains(reads | writes, array)) continue;
      rows[array].resize(particles.size() * width);
      const real* shared = std::exchange(arrays[array], rows[array].data());
      if (contains(writes, array)) {
        std::memset(arrays[array], 0, particles.size() * width * sizeof(real));
        continue;
      }
      for (size_t column = 0; column < width; column += kBlock) {
        real* next = arrays[array] + column;
        for (size_t particle : particles) {
          store(next, load<detail::Short>(shared + column + particle * width));
          next += width;
        }
      }
    }
  }

  // Adds the local rows of one block of particles to the shared ones.
  void give_back(int array, real* shared, int block, size_t width) const {
    const size_t begin = block_starts[block], end = block_starts[block + 1];
    const uint32_t* owners = particles.data();
    for (size_t column = 0; column < width; column += kBlock) {
      const real* local = rows[array].data() + column;
      for (size_t row = begin; row < end; ++row) {
        detail::add_to(shared + column + owners[row] * width, load<detail::Short>(local + row * width));
      }
    }
  }
};

}  // namespace bptt
