// One replica's run, forwards or backwards. system.py says what a run is.
#pragma once

#include <deque>
#include <vector>

#include "pairs.h"

namespace bptt {

// One generated routine and one replica's data for it.
struct Program {
  Routine routine;
  const real* uniforms[kUniformKinds];  // [size] and [stage, size]
  real* uniform_bars[kUniformKinds];    // the same, going backwards
  size_t sizes[kUniformKinds];
  double cutoff;
  size_t most_pairs;
  const int32_t* listed;
  uint32_t listed_count;
};

// One replica's inputs and outputs. Going backwards, `in` and `out` hold cotangents.
struct Job {
  bool backward;
  Shape shape;
  int columns, attribute_columns, steps;
  const real* in[2];  // coordinates and momenta, [n, columns]
  real* out[2];
  const real *attributes, *box, *kicks;
  const uint32_t* counters;  // the key's two words and the clock
  const real* tape;          // [stage, 2, n, columns], after each stage's kick
  real* new_tape;            // null unless recording
  real* attributes_bar;
  real* summary;                  // the energy, and 1 if a list overflowed
  std::vector<Program> programs;  // the terms; then, if there are steps, the move
};

class Replica {
 public:
  Replica(Job job, int threads)
      : job_(std::move(job)), shape_(job_.shape), parts_(shape_.parts()), energies_(parts_) {
    for (int array = 0; array < (job_.backward ? kArrays : kCoordinatesBar); ++array) {
      rows_[array].resize(padded(shape_.n) * shape_.width);
    }
    for (size_t index = 0; index < job_.programs.size(); ++index) {
      const Program& program = job_.programs[index];
      if (index < job_.programs.size() - (job_.steps > 0)) {
        lists_.emplace_back(shape_, job_.box, program.cutoff, program.most_pairs, program.listed,
                            program.listed_count, threads);
      }
      for (int part = 0; part < parts_; ++part) {
        Bars& bars = bars_.emplace_back();
        for (int kind = 0; kind < kUniformKinds && job_.backward; ++kind) {
          bars.sums[kind].resize(kBlock * program.sizes[kind] + kCacheLine);
        }
      }
    }
    const int first = job_.backward ? kCoordinatesBar : kCoordinates;
    for (int k = 0; k < 2; ++k) unpack(job_.in[k], job_.columns, rows(first + k), 0, shape_.n);
    unpack(job_.attributes, job_.attribute_columns, rows(kCoordinates) + job_.columns, 0, shape_.n);
  }

  void run(Member& member) {
    job_.backward ? backward(member) : forward(member);
    member.once([&] { finish(); });
  }

 private:
  using Short = Vector<real, kBlock>;
  static constexpr size_t kCacheLine = 8;  // doubles; keeps one part's sums off another's line
  struct Bars {
    std::vector<double> sums[kUniformKinds];
  };
  struct alignas(64) Energy {
    double sum = 0;
  };

  void forward(Member& member) {
    for (int stage = 0; stage <= job_.steps; ++stage) {
      interact(member, stage);
      member.each(parts_, [&](int block) {
        const uint32_t begin = shape_.block_start(block), end = shape_.block_start(block + 1);
        collect(block, stage);
        for (int k = 0; k < 2 && job_.new_tape; ++k) {
          pack(rows(k), job_.new_tape + tape_offset(stage, k), job_.columns, begin, end);
        }
        move(block, stage);
      });
    }
  }

  void backward(Member& member) {
    for (int stage = job_.steps; stage >= 0; --stage) {
      member.each(parts_, [&](int block) {
        const uint32_t begin = shape_.block_start(block), end = shape_.block_start(block + 1);
        if (stage < job_.steps) collect(block, stage + 1);
        for (int k = 0; k < 2; ++k) {
          unpack(job_.tape + tape_offset(stage, k), job_.columns, rows(k), begin, end);
        }
        move(block, stage);
      });
      // A meeting separates these reads from the next writes, in both cases.
      if (member.rank() == 0 && job_.steps) flush(lists_.size(), kVarying, stage);
      interact(member, stage);
      for (size_t term = 0; term < lists_.size() && member.rank() == 0; ++term) {
        flush(term, kVarying, stage);
      }
    }
    member.each(parts_, [&](int block) { collect(block, 0); });
  }

  real kick(int stage) const { return job_.kicks[stage == 0 ? 0 : stage < job_.steps ? 1 : 2]; }
  Array target() const { return job_.backward ? kCoordinatesBar : kMomenta; }
  real* rows(int array) { return rows_[array].data(); }
  size_t tape_offset(int stage, int k) const {
    return (size_t(stage) * 2 + k) * shape_.n * job_.columns;
  }

  Call prepare(size_t index, int part, int stage) {
    const Program& program = job_.programs[index];
    Call call{};
    for (int array = 0; array < kArrays; ++array) call.rows[array] = rows(array);
    for (int kind = 0; kind < kUniformKinds; ++kind) {
      call.uniforms[kind] = program.uniforms[kind] + kind * stage * program.sizes[kind];
      call.uniform_bars[kind] = bars_[index * parts_ + part].sums[kind].data();
    }
    call.energy = &energies_[part].sum;
    call.weight = kick(stage);
    call.key[0] = job_.counters[0];
    call.key[1] = job_.counters[1];
    call.clock = job_.counters[2] + stage;
    return call;
  }

  void move(int block, int stage) {
    if (stage < job_.steps) {
      Call call = prepare(lists_.size(), block, stage);
      call.first = shape_.block_start(block);
      call.count = shape_.block_start(block + 1) - call.first;
      job_.programs.back().routine(call);
    }
    for (PairList& list : lists_) list.watch(rows(kCoordinates), block);
  }

  void interact(Member& member, int stage) {
    const bool idle = kick(stage) == 0;
    for (size_t term = 0; term < lists_.size() && !idle; ++term) {
      lists_[term].refresh(member, rows(kCoordinates), stage);
    }
    member.each(idle ? 0 : parts_, [&](int index) {
      for (size_t term = 0; term < lists_.size(); ++term) {
        Part& part = lists_[term].parts[index];
        if (part.count == 0) continue;
        Call call = prepare(term, index, stage);
        call.pairs = part.pairs.data();
        call.scratch = part.scratch.data();
        call.first = part.first;
        call.count = part.count;
        if (parts_ > 1) borrow(part, call);
        job_.programs[term].routine(call);
      }
    });
  }

  // Points the call at the part's own copies of the rows.
  void borrow(Part& part, Call& call) {
    const size_t width = shape_.width, size = part.members.size() * width;
    part.rows[target()].resize(size);
    std::memset(call.rows[target()] = part.rows[target()].data(), 0, size * sizeof(real));
    for (Array array : {kCoordinates, kMomentaBar}) {
      if (rows_[array].empty()) continue;
      part.rows[array].resize(size);
      real* local = call.rows[array] = part.rows[array].data();
      for (size_t column = 0; column < width; column += kBlock) {
        const real* shared = rows(array) + column;
        real* next = local + column;
        for (size_t particle : part.members) {
          store(next, load<Short>(shared + particle * width));
          next += width;
        }
      }
    }
  }

  // Adds what the parts found to a block's rows, always in the same order.
  void collect(int block, int stage) {
    if (parts_ == 1 || kick(stage) == 0) return;
    const size_t width = shape_.width;
    for (const PairList& list : lists_) {
      for (const Part& part : list.parts) {
        if (part.count == 0) continue;
        const size_t begin = part.block_starts[block], end = part.block_starts[block + 1];
        const uint32_t* members = part.members.data();
        for (size_t column = 0; column < width; column += kBlock) {
          const real* local = part.rows[target()].data() + column;
          real* shared = rows(target()) + column;
          for (size_t row = begin; row < end; ++row) {
            detail::add_to(shared + members[row] * width, load<Short>(local + row * width));
          }
        }
      }
    }
  }

  // Moves a program's sums over all parts to its output.
  void flush(size_t index, int kind, int stage) {
    const size_t size = job_.programs[index].sizes[kind];
    real* output = job_.programs[index].uniform_bars[kind] + stage * size;
    for (size_t k = 0; k < size; ++k) {
      double total = 0;
      for (int part = 0; part < parts_; ++part) {
        double* sums = bars_[index * parts_ + part].sums[kind].data();
        for (size_t c = 0; c < kBlock && c <= k; ++c) {
          total += std::exchange(sums[kBlock * (k - c) + c], 0.0);
        }
      }
      output[k] = real(total);
    }
  }

  void finish() {
    const int first = job_.backward ? kCoordinatesBar : kCoordinates;
    for (int k = 0; k < 2; ++k) pack(rows(first + k), job_.out[k], job_.columns, 0, shape_.n);
    if (job_.backward) {
      pack(rows(first) + job_.columns, job_.attributes_bar, job_.attribute_columns, 0, shape_.n);
      for (size_t index = 0; index < job_.programs.size(); ++index) flush(index, kFixed, 0);
    }
    double energy = 0;
    for (const Energy& part : energies_) energy += part.sum;
    job_.summary[0] = real(energy);
    job_.summary[1] = std::any_of(lists_.begin(), lists_.end(),
                                  [](const PairList& list) { return list.overflowed.load(); });
  }

  // A size that is known to the compiler turns each row's copy into a move or two.
  template <int Columns = 8>
  static void copy(const real* from, size_t from_width, real* to, size_t to_width, int columns,
                   size_t begin, size_t end) {
    if constexpr (Columns > 0) {
      if (columns != Columns) {
        return copy<Columns - 1>(from, from_width, to, to_width, columns, begin, end);
      }
    }
    const size_t bytes = (Columns ? Columns : columns) * sizeof(real);
    for (size_t k = begin; k < end && bytes; ++k) {
      std::memcpy(to + k * to_width, from + k * from_width, bytes);
    }
  }
  void pack(const real* wide, real* tight, int columns, size_t begin, size_t end) const {
    copy(wide, shape_.width, tight, columns, columns, begin, end);
  }
  void unpack(const real* tight, int columns, real* wide, size_t begin, size_t end) const {
    copy(tight, columns, wide, shape_.width, columns, begin, end);
  }

  Job job_;
  Shape shape_;
  int parts_;
  std::vector<Energy> energies_;
  std::vector<real> rows_[kArrays];
  std::deque<PairList> lists_;
  std::vector<Bars> bars_;  // [program, part]
};

}  // namespace bptt
