// The entry point that XLA calls. It is compiled once for each precision; generated routines are
// separate, small libraries that register here by name. fused.py names the buffers.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string_view>
#include <system_error>

#include "replica.h"
#include "xla/ffi/api/ffi.h"

namespace bptt {

namespace ffi = xla::ffi;

// Starting a thread takes as long as about this many steps of one particle.
constexpr size_t kLeastWorkToShare = 4096;
// Every call makes its neighbour lists, which takes as long as about this many steps.
constexpr size_t kStepsOfASearch = 4;

inline std::mutex registry_mutex;
inline std::map<int64_t, Routine> registry;

// Named buffers. All have the same leading axes, over the replicas.
class Buffers {
 public:
  size_t replicas = 1;

  // `names` has a word for each buffer. Those of several lists or routines repeat, side by side.
  Buffers(std::string_view names, std::vector<ffi::AnyBuffer> buffers) : buffers_(buffers) {
    for (size_t start = 0, end; start < names.size(); start = end + 1) {
      end = std::min(names.find(' ', start), names.size());
      names_.push_back(names.substr(start, end - start));
    }
  }

  size_t size(std::string_view name) const { return find(name, 0)->element_count(); }
  int64_t extent(std::string_view name, int from_end, size_t which = 0) const {
    const auto shape = find(name, which)->dimensions();
    return shape[shape.size() - from_end];
  }
  // Null if it is empty or absent.
  template <class T = real>
  T* data(std::string_view name, size_t replica, size_t which = 0) const {
    const ffi::AnyBuffer* buffer = find(name, which);
    const size_t size = buffer ? buffer->element_count() / replicas : 0;
    return size ? static_cast<T*>(buffer->untyped_data()) + replica * size : nullptr;
  }

 private:
  const ffi::AnyBuffer* find(std::string_view name, size_t which) const {
    const auto first = std::find(names_.begin(), names_.end(), name);
    return first == names_.end() ? nullptr : &buffers_[first - names_.begin() + which];
  }

  std::vector<ffi::AnyBuffer> buffers_;
  std::vector<std::string_view> names_;
};

// `common` with one replica's buffers filled in.
inline Job job_for(Job job, const Buffers& in, const Buffers& out, const int64_t* periodic,
                   size_t replica) {
  constexpr std::string_view kRows[] = {"coordinates", "momenta"}, kUniforms[] = {"fixed", "varying"};
  for (int k = 0; k < 2; ++k) {
    job.in[k] = in.data(kRows[k], replica);
    job.out[k] = out.data(kRows[k], replica);
  }
  job.attributes = in.data("attributes", replica);
  job.box = Box(in.data("box", replica), periodic, int(in.extent("box", 1)));
  job.kicks = in.data("kicks", replica);
  job.counters = in.data<uint32_t>("counters", replica);
  job.tape = in.data("tape", replica);
  job.attributes_bar = out.data("attributes", replica);
  job.new_tape = out.data("tape", replica);
  job.length = std::min<int>(job.counters[3], job.steps);
  job.energy = out.data("energy", replica);
  job.overflow = out.data("overflow", replica);
  for (size_t index = 0; index < job.programs.size(); ++index) {
    Program& program = job.programs[index];
    for (int kind = 0; kind < kUniformKinds; ++kind) {
      program.uniforms[kind] = in.data(kUniforms[kind], replica, index);
      program.sizes[kind] = in.extent(kUniforms[kind], 1, index);
      program.uniform_bars[kind] = out.data(kUniforms[kind], replica, index);
    }
  }
  for (size_t index = 0; index < job.groups.size(); ++index) {
    Group& group = job.groups[index];
    group.listed = in.data<int32_t>("listed", replica, index);
    group.listed_count = uint32_t(in.extent("listed", 2, index));
    group.members = int(in.extent("listed", 1, index));
    group.excluded_starts = in.data<int32_t>("excluded_starts", replica, index);
    group.excluded_partners = in.data<int32_t>("excluded_partners", replica, index);
  }
  return job;
}

// Runs every replica. Threads go to replicas first; those left over join teams that share a
// replica's particles.
template <class MakeJob>
ffi::Error run_replicas(size_t replicas, int parts, int budget, MakeJob make_job) {
  struct Crew {
    Team team;
    std::unique_ptr<Replica> replica;
  };
  std::vector<Crew> crews(std::min<size_t>(replicas, budget));
  std::atomic<size_t> next{0};
  std::atomic<int> hired{0};

  const auto work = [&](int thread) {
    while (hired.load() == 0) std::this_thread::yield();
    const FlushDenormals flush;
    Crew& crew = crews[thread % crews.size()];
    Member member(crew.team, int(thread / crews.size()));
    try {
      for (;;) {
        member.once([&] {
          crew.replica.reset();
          const size_t replica = next++;
          if (replica >= replicas) return;
          crew.replica = std::make_unique<Replica>(make_job(replica), member.team_size());
        });
        if (!crew.replica) return;
        crew.replica->run(member);
      }
    } catch (const std::bad_alloc&) {
      // The team has noted it.
    }
  };

  std::vector<std::thread> threads;
  const int wanted = int(std::min<size_t>(budget, crews.size() * parts));
  threads.reserve(wanted);
  try {
    for (int thread = 1; thread < wanted; ++thread) threads.emplace_back(work, thread);
  } catch (const std::system_error&) {
    // The system allows no more threads; those that started do all the work.
  }
  for (size_t thread = crews.size(); thread <= threads.size(); ++thread) {
    ++crews[thread % crews.size()].team.size;
  }
  hired = 1;
  work(0);
  for (std::thread& thread : threads) thread.join();
  for (const Crew& crew : crews) {
    if (crew.team.was_cancelled) {
      return ffi::Error(ffi::ErrorCode::kCancelled, "A signal stopped the fused kernel.");
    }
    if (crew.team.failed) {
      return ffi::Error(ffi::ErrorCode::kResourceExhausted,
                        "The fused kernel ran out of memory. Use fewer particles, a shorter "
                        "cutoff or fewer threads (BPTT_FIT_THREADS).");
    }
  }
  return ffi::Error::Success();
}

using Integers = ffi::Span<const int64_t>;

inline ffi::Error execute(ffi::RemainingArgs args, ffi::RemainingRets rets, std::string_view inputs,
                          std::string_view outputs, bool backward, int64_t steps, int64_t width,
                          Integers periodic, int64_t devices, Integers routines, Integers phases,
                          Integers groups, Integers reads, Integers writes, Integers kinds,
                          Integers most_pairs, ffi::Span<const double> cutoffs) {
  std::vector<ffi::AnyBuffer> given, wanted;
  for (size_t k = 0; k < args.size(); ++k) given.push_back(*args.get<ffi::AnyBuffer>(k));
  for (size_t k = 0; k < rets.size(); ++k) wanted.push_back(**rets.get<ffi::AnyBuffer>(k));
  Buffers in(inputs, given), out(outputs, wanted);
  const size_t replicas = in.replicas = out.replicas = in.size("kicks") / in.extent("kicks", 1);
  if (replicas == 0) return ffi::Error::Success();

  Job common{};
  common.backward = backward;
  common.steps = int(steps);
  common.energies = int(out.extent("energy", 1));
  common.columns = int(in.extent("coordinates", 1));
  common.attribute_columns = int(in.extent("attributes", 1));
  common.shape = {uint32_t(in.extent("coordinates", 2)), int(width)};
  for (size_t index = 0; index < kinds.size(); ++index) {
    common.groups.push_back({Group::Kind(kinds[index]), cutoffs[index], size_t(most_pairs[index])});
  }
  for (size_t index = 0; index < routines.size(); ++index) {
    const std::lock_guard lock(registry_mutex);
    const auto found = registry.find(routines[index]);
    if (found == registry.end()) {
      return ffi::Error(ffi::ErrorCode::kNotFound,
                        "This program's fused kernel was built in another process. Trace it here, "
                        "or export it with backend=\"xla\".");
    }
    common.programs.push_back({found->second, int(phases[index]), int(groups[index]),
                               Arrays(reads[index]), Arrays(writes[index])});
  }

  const bool searches = std::any_of(cutoffs.begin(), cutoffs.end(), [](double x) { return x > 0; });
  const size_t stages = size_t(steps + 1) + (searches ? kStepsOfASearch : 0);
  const bool share = replicas * common.shape.n * stages >= kLeastWorkToShare;
  const int threads = share ? std::max(1, thread_budget() / int(devices)) : 1;
  return run_replicas(replicas, common.shape.parts(), threads, [&](size_t replica) {
    return job_for(common, in, out, periodic.begin(), replica);
  });
}

}  // namespace bptt

BPTT_EXPORT void bptt_register(int64_t name, bptt::Routine routine) {
  const std::lock_guard lock(bptt::registry_mutex);
  bptt::registry[name] = routine;
}

BPTT_EXPORT void bptt_cancel(int cancel) { bptt::cancelled = cancel; }

BPTT_EXPORT XLA_FFI_Error* bptt_execute(XLA_FFI_CallFrame* frame);
XLA_FFI_DEFINE_HANDLER_SYMBOL(bptt_execute, bptt::execute,
                              xla::ffi::Ffi::Bind()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<std::string_view>("inputs")
                                  .Attr<std::string_view>("outputs")
                                  .Attr<bool>("backward")
                                  .Attr<int64_t>("steps")
                                  .Attr<int64_t>("width")
                                  .Attr<bptt::Integers>("periodic")
                                  .Attr<int64_t>("devices")
                                  .Attr<bptt::Integers>("routines")
                                  .Attr<bptt::Integers>("phases")
                                  .Attr<bptt::Integers>("groups")
                                  .Attr<bptt::Integers>("reads")
                                  .Attr<bptt::Integers>("writes")
                                  .Attr<bptt::Integers>("kinds")
                                  .Attr<bptt::Integers>("most_pairs")
                                  .Attr<xla::ffi::Span<const double>>("cutoffs"));
