// One replica's run, forwards or backwards. plan.py says what a run is.
#pragma once

#include <deque>
#include <vector>

#include "lists.h"

namespace bptt {

// One generated routine and one replica's data for it.
struct Program {
  Routine routine;
  int phase, group;  // of a pass; the move has no group
  Arrays reads, writes;
  const real* numbers;
  const real* uniforms[kUniformKinds];  // [size] and [stage, size]
  real* uniform_bars[kUniformKinds];    // the same, going backwards
  size_t sizes[kUniformKinds];
};

// One replica's inputs and outputs. Going backwards, `in` and `out` hold cotangents.
struct Job {
  bool backward;
  Shape shape;
  Box box;
  int columns, attribute_columns, energies;
  int steps, length;  // the room for steps, and their number
  const real* in[2];  // coordinates and momenta, [n, columns]
  real* out[2];
  const real *attributes, *kicks;
  const uint32_t* counters;  // the key's two words, the clock and the length
  const real* tape;          // [stage, 2, n, columns], after each stage's kick
  real* new_tape;            // null unless recording
  real* path[2];             // [step, n, columns], as if the run had ended there; or null
  const real* path_bar[2];
  real* attributes_bar;
  real *energy, *overflow;
  std::vector<Group> groups;
  std::vector<Program> programs;  // the passes, phase by phase; then, if there are steps, the move
};

class Replica {
 public:
  Replica(Job job, int threads)
      : job_(std::move(job)), shape_(job_.shape), parts_(shape_.parts()),
        passes_(job_.programs.size() - (job_.steps > 0)),
        phases_(job_.programs[passes_ - 1].phase + 1), energies_(parts_),
        accesses_(phases_ * job_.groups.size()) {
    for (const Group& group : job_.groups) {
      lists_.emplace_back(group, shape_, job_.box, threads, job_.steps > 0);
    }
    Arrays used = (1 << (job_.backward ? kDensities : kCoordinatesBar)) - 1;
    for (size_t index = 0; index < passes_; ++index) {
      const Program& pass = job_.programs[index];
      access(pass.phase, pass.group).reads |= pass.reads | lists_[pass.group].reads();
      access(pass.phase, pass.group).writes |= pass.writes;
      used |= pass.reads | pass.writes;
    }
    for (int array = 0; array < kArrays; ++array) {
      if (contains(used, array)) rows_[array].resize(padded(shape_.n) * shape_.width);
    }
    if (job_.path[0] || job_.path_bar[0]) spare_.resize(padded(shape_.n) * shape_.width);
    for (Aligned<double>& sums : energies_) sums.resize(job_.energies);
    for (const Program& program : job_.programs) {
      for (int part = 0; part < parts_; ++part) {
        Bars& bars = bars_.emplace_back();
        for (int kind = 0; kind < kUniformKinds && job_.backward; ++kind) {
          bars.sums[kind].resize(program.sizes[kind]);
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
  struct Bars {
    Aligned<double> sums[kUniformKinds];
  };
  // What the passes of one phase do over one list.
  struct Access {
    Arrays reads = 0, writes = 0;
  };

  void forward(Member& member) {
    for (int stage = 0; stage <= job_.length; ++stage) {
      interact(member, stage);
      member.each(parts_, [&](int block) {
        const uint32_t begin = shape_.block_start(block), end = shape_.block_start(block + 1);
        collect(block, stage, phases_ - 1);
        // The last state also fills the tape's spare room, which the other back end reads.
        const int last = stage < job_.length ? stage : job_.steps;
        for (int row = stage; row <= last && job_.new_tape; ++row) {
          for (int k = 0; k < 2; ++k) {
            pack(rows(k), job_.new_tape + tape_offset(row, k), job_.columns, begin, end);
          }
        }
        if (job_.path[0] && stage > 0) record(stage, begin, end);
        move(block, stage);
        if (job_.path[0]) blend(spare_.data(), 0, rows(kMomenta), 1, begin, end);
      });
    }
  }

  void backward(Member& member) {
    for (int stage = job_.length; stage >= 0; --stage) {
      member.each(parts_, [&](int block) {
        const uint32_t begin = shape_.block_start(block), end = shape_.block_start(block + 1);
        if (stage < job_.length) collect(block, stage + 1, phases_ - 1);
        if (job_.path_bar[0] && stage < job_.length) {
          blend(rows(kMomentaBar), 1, spare_.data(), 1 - closing(stage + 1), begin, end);
        }
        for (int k = 0; k < 2; ++k) {
          unpack(job_.tape + tape_offset(stage, k), job_.columns, rows(k), begin, end);
        }
        move(block, stage);
        if (job_.path_bar[0] && stage > 0) add_path_bars(stage, begin, end);
      });
      // A meeting separates these reads from the next writes, in both cases.
      if (member.rank() == 0 && job_.steps) flush(passes_, kVarying, stage);
      interact(member, stage);
      for (size_t index = 0; index < passes_ && member.rank() == 0; ++index) {
        flush(index, kVarying, stage);
      }
    }
    member.each(parts_, [&](int block) { collect(block, 0, phases_ - 1); });
  }

  // The share of a stage's kick that closes the step before it.
  real closing(int stage) const { return kick(stage) == 0 ? 0 : job_.kicks[2] / kick(stage); }

  // The state after the step that leads to `stage`.
  void record(int stage, size_t begin, size_t end) {
    const size_t at = (stage - 1) * state_size();
    blend(spare_.data(), 1 - closing(stage), rows(kMomenta), closing(stage), begin, end);
    pack(rows(kCoordinates), job_.path[0] + at, job_.columns, begin, end);
    pack(spare_.data(), job_.path[1] + at, job_.columns, begin, end);
  }

  // The reverse of `record`, but for what the momenta before the kick are to get from `spare_`.
  void add_path_bars(int stage, size_t begin, size_t end) {
    for (int k = 0; k < 2; ++k) {
      unpack(job_.path_bar[k] + (stage - 1) * state_size(), job_.columns, spare_.data(), begin, end);
      blend(rows(kCoordinatesBar + k), 1, spare_.data(), k ? closing(stage) : 1, begin, end);
    }
  }

  // x = a x + b y, for some rows. With a = 0, what x held does not matter.
  void blend(real* x, real a, const real* y, real b, size_t begin, size_t end) const {
    for (size_t k = begin * shape_.width; k < end * shape_.width; k += kLanes) {
      store(x + k, (a == 0 ? V{} : a * load<V>(x + k)) + b * load<V>(y + k));
    }
  }

  real kick(int stage) const { return job_.kicks[stage == 0 ? 0 : stage < job_.length ? 1 : 2]; }
  Access& access(int phase, size_t list) { return accesses_[phase * lists_.size() + list]; }
  real* rows(int array) { return rows_[array].data(); }
  size_t state_size() const { return size_t(shape_.n) * job_.columns; }
  size_t tape_offset(int stage, int k) const { return (size_t(stage) * 2 + k) * state_size(); }

  Call prepare(size_t index, int part, int stage) {
    const Program& program = job_.programs[index];
    Call call{};
    for (int array = 0; array < kArrays; ++array) call.rows[array] = rows(array);
    for (int kind = 0; kind < kUniformKinds; ++kind) {
      call.uniforms[kind] = program.uniforms[kind] + kind * stage * program.sizes[kind];
      call.uniform_bars[kind] = bars_[index * parts_ + part].sums[kind].data();
    }
    call.numbers = program.numbers;
    call.energy = energies_[part].data();
    call.weight = kick(stage);
    call.key[0] = job_.counters[0];
    call.key[1] = job_.counters[1];
    call.clock = job_.counters[2] + stage;
    return call;
  }

  void move(int block, int stage) {
    if (stage < job_.length) {
      Call call = prepare(passes_, block, stage);
      call.first = shape_.block_start(block);
      call.count = shape_.block_start(block + 1) - call.first;
      job_.programs.back().routine(call);
    }
    for (List& list : lists_) list.watch(rows(kCoordinates), block);
    for (Array array : {kDensities, kDensitiesBar}) {
      if (rows_[array].empty()) continue;
      const size_t width = shape_.width;
      std::fill(rows(array) + shape_.block_start(block) * width,
                rows(array) + shape_.block_start(block + 1) * width, real(0));
    }
  }

  // Runs the passes. What the last phase finds is left for the caller to collect.
  void interact(Member& member, int stage) {
    if (kick(stage) == 0) return member.once([] {});
    for (List& list : lists_) list.refresh(member, rows(kCoordinates), stage);
    for (int phase = 0; phase < phases_; ++phase) {
      if (phase > 0 && parts_ > 1) {
        member.each(parts_, [&](int block) { collect(block, stage, phase - 1); });
      }
      member.each(parts_, [&](int part) {
        for (size_t list = 0; list < lists_.size(); ++list) visit(member, stage, phase, list, part);
      });
    }
  }

  // Runs a phase's passes over one part of one list.
  void visit(Member& member, int stage, int phase, size_t list, int number) {
    Part& part = lists_[list].parts[number];
    if (part.count == 0) return;
    real* arrays[kArrays];
    for (int array = 0; array < kArrays; ++array) arrays[array] = rows(array);
    const Access needs = access(phase, list);
    if (parts_ > 1) part.borrow(arrays, needs.reads, needs.writes, shape_.width);
    for (size_t index = 0; index < passes_; ++index) {
      const Program& pass = job_.programs[index];
      if (pass.phase != phase || size_t(pass.group) != list) continue;
      Call call = prepare(index, number, stage);
      std::copy_n(arrays, kArrays, call.rows);
      lists_[list].visit(member, part, pass.routine, call);
    }
  }

  // Adds what the parts found in a phase to a block's rows, always in the same order.
  void collect(int block, int stage, int phase) {
    if (parts_ == 1 || kick(stage) == 0) return;
    for (size_t list = 0; list < lists_.size(); ++list) {
      for (int array = 0; array < kArrays; ++array) {
        if (!contains(access(phase, list).writes, array)) continue;
        for (const Part& part : lists_[list].parts) {
          if (part.count) part.give_back(array, rows(array), block, shape_.width);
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
        total += std::exchange(bars_[index * parts_ + part].sums[kind].data()[k], 0.0);
      }
      output[k] = real(total);
    }
  }

  void finish() {
    const int first = job_.backward ? kCoordinatesBar : kCoordinates;
    for (int k = 0; k < 2; ++k) pack(rows(first + k), job_.out[k], job_.columns, 0, shape_.n);
    if (job_.backward) {
      pack(rows(first) + job_.columns, job_.attributes_bar, job_.attribute_columns, 0, shape_.n);
      for (size_t index = 0; index < job_.programs.size(); ++index) {
        flush(index, kFixed, 0);
        for (int spare = job_.steps; spare > job_.length; --spare) flush(index, kVarying, spare);
      }
    }
    for (int k = 0; k < job_.energies; ++k) {
      double total = 0;
      for (const Aligned<double>& part : energies_) total += part.data()[k];
      job_.energy[k] = real(total);
    }
    *job_.overflow = std::any_of(lists_.begin(), lists_.end(),
                                 [](const List& list) { return list.overflowed.load(); });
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
    // One more number makes whole blocks, and the next row then overwrites it.
    const size_t last = columns % kBlock == kBlock - 1 && end > begin ? end - 1 : begin;
    copy(wide, shape_.width, tight, columns, columns + 1, begin, last);
    copy(wide, shape_.width, tight, columns, columns, last, end);
  }
  void unpack(const real* tight, int columns, real* wide, size_t begin, size_t end) const {
    copy(tight, columns, wide, shape_.width, columns, begin, end);
  }

  Job job_;
  Shape shape_;
  int parts_;
  size_t passes_;
  int phases_;
  std::vector<Aligned<double>> energies_;  // by part
  Aligned<real> rows_[kArrays];
  Aligned<real> spare_;  // rows for a path: the momenta before a kick, or cotangents
  std::deque<List> lists_;
  std::vector<Access> accesses_;  // [phase, list]
  std::vector<Bars> bars_;  // [program, part]
};

}  // namespace bptt
