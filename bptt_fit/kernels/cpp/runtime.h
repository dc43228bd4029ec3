// The entry point that XLA calls. It is compiled once for each precision; generated routines are
// separate, small libraries that register here by name. loading.py builds them.
#pragma once

#include <mutex>
#include <optional>

#include "buffers.h"
#include "pool.h"
#include "replica.h"

namespace bptt {

// Handing work to a thread takes as long as about this many steps of one particle.
constexpr size_t kLeastWorkToShare = 512;
// Every call makes its neighbour lists, which takes as long as about this many steps.
constexpr size_t kStepsOfASearch = 2;

inline std::mutex registry_mutex;
inline std::vector<std::pair<int64_t, Routine>> registry;

inline Routine registered(int64_t name) {
  const std::lock_guard lock(registry_mutex);
  for (const auto& [known, routine] : registry) {
    if (known == name) return routine;
  }
  return nullptr;
}

// `common` with one replica's buffers filled in.
inline Job job_for(Job job, const Buffers& in, const Buffers& out, const int64_t* periodic,
                   size_t replica) {
  constexpr std::string_view kRows[] = {"coordinates", "momenta"}, kUniforms[] = {"fixed", "varying"};
  for (int k = 0; k < 2; ++k) {
    job.in[k] = in.data(kRows[k], replica);
    job.out[k] = out.data(kRows[k], replica);
    job.path_bar[k] = in.data("path", replica, k);
    job.path[k] = out.data("path", replica, k);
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
    program.numbers = in.data("numbers", replica, index);
    for (int kind = 0; kind < kUniformKinds; ++kind) {
      program.uniforms[kind] = in.data(kUniforms[kind], replica, index);
      program.sizes[kind] = in.extent(kUniforms[kind], 1, index);
      program.uniform_bars[kind] = out.data(kUniforms[kind], replica, index);
    }
  }
  for (size_t index = 0; index < job.groups.size(); ++index) {
    Group& group = job.groups[index];
    group.cutoff = in.data("cutoffs", replica)[index];
    group.listed = in.data<int32_t>("listed", replica, index);
    group.listed_count = uint32_t(in.extent("listed", 2, index));
    group.members = group.kind == Group::kPairs ? 1 + kStrip : int(in.extent("listed", 1, index));
    group.excluded_starts = in.data<int32_t>("excluded_starts", replica, index);
    group.excluded_partners = in.data<int32_t>("excluded_partners", replica, index);
  }
  return job;
}

enum class Outcome { kDone, kCancelled, kOutOfMemory };

// Runs every replica. Threads go to replicas first; those left over join teams that share a
// replica's particles.
template <class MakeJob>
Outcome run_replicas(size_t replicas, int parts, int budget, MakeJob make_job) {
  struct Crew {
    Team team;
    std::optional<Replica> replica;
  };
  Threads threads(int(std::min<size_t>(budget, replicas * parts)));
  std::vector<Crew> crews(std::min<size_t>(replicas, threads.count()));
  for (int thread = int(crews.size()); thread < threads.count(); ++thread) {
    ++crews[thread % crews.size()].team.size;
  }
  std::atomic<size_t> next{0};

  threads.run([&](int thread) {
    const FlushDenormals flush;
    Crew& crew = crews[thread % crews.size()];
    Member member(crew.team, int(thread / crews.size()));
    try {
      for (;;) {
        member.once([&] {
          crew.replica.reset();
          const size_t replica = next++;
          if (replica < replicas) crew.replica.emplace(make_job(replica), member.team_size());
        });
        if (!crew.replica) return;
        crew.replica->run(member);
      }
    } catch (const std::bad_alloc&) {
      // The team has noted it.
    }
  });
  for (const Crew& crew : crews) {
    if (crew.team.was_cancelled) return Outcome::kCancelled;
    if (crew.team.failed) return Outcome::kOutOfMemory;
  }
  return Outcome::kDone;
}

// Each attribute that is bound by its own name would take most of a second to compile.
class Attributes {
 public:
  explicit Attributes(ffi::Dictionary all) : all_(all) {}

  __attribute__((noinline)) ffi::Span<const int64_t> integers(std::string_view name) const {
    return *all_.get<ffi::Span<const int64_t>>(name);
  }
  int integer(std::string_view name) const { return int(integers(name)[0]); }
  __attribute__((noinline)) std::string_view text(std::string_view name) const {
    return *all_.get<std::string_view>(name);
  }

 private:
  ffi::Dictionary all_;
};

inline ffi::Error execute(ffi::RemainingArgs args, ffi::RemainingRets rets, ffi::Dictionary named) {
  const Attributes call(named);
  std::vector<ffi::AnyBuffer> given, wanted;
  for (size_t k = 0; k < args.size(); ++k) given.push_back(*args.get<ffi::AnyBuffer>(k));
  for (size_t k = 0; k < rets.size(); ++k) wanted.push_back(**rets.get<ffi::AnyBuffer>(k));
  Buffers in(call.text("inputs"), given), out(call.text("outputs"), wanted);
  const size_t replicas = in.replicas = out.replicas = in.size("kicks") / in.extent("kicks", 1);
  if (replicas == 0) return ffi::Error::Success();

  Job common{};
  common.backward = call.integer("backward");
  common.steps = call.integer("steps");
  common.energies = int(out.extent("energy", 1));
  common.columns = int(in.extent("coordinates", 1));
  common.attribute_columns = int(in.extent("attributes", 1));
  common.shape = {uint32_t(in.extent("coordinates", 2)), call.integer("width")};
  const auto kinds = call.integers("kinds"), routines = call.integers("routines");
  bool searches = false;
  for (size_t index = 0; index < kinds.size(); ++index) {
    const auto kind = Group::Kind(kinds[index]);
    common.groups.push_back({kind, size_t(call.integers("most_pairs")[index])});
    searches |= kind != Group::kListed;
  }
  for (size_t index = 0; index < routines.size(); ++index) {
    const auto its = [&](std::string_view name) { return int(call.integers(name)[index]); };
    const Routine routine = registered(routines[index]);
    if (!routine) {
      return ffi::Error(ffi::ErrorCode::kNotFound,
                        "This program's fused kernel was built in another process. Trace it here, "
                        "or export it with backend=\"xla\".");
    }
    common.programs.push_back(
        {routine, its("phases"), its("groups"), Arrays(its("reads")), Arrays(its("writes"))});
  }

  const size_t stages = size_t(common.steps + 1) + (searches ? kStepsOfASearch : 0);
  const bool share = replicas * common.shape.n * stages >= kLeastWorkToShare;
  const int threads = share ? std::max(1, thread_budget() / call.integer("devices")) : 1;
  const int64_t* periodic = call.integers("periodic").begin();
  const auto job = [&](size_t replica) { return job_for(common, in, out, periodic, replica); };
  switch (run_replicas(replicas, common.shape.parts(), threads, job)) {
    case Outcome::kCancelled:
      return ffi::Error(ffi::ErrorCode::kCancelled, "A signal stopped the fused kernel.");
    case Outcome::kOutOfMemory:
      return ffi::Error(ffi::ErrorCode::kResourceExhausted,
                        "The fused kernel ran out of memory. Use fewer particles, a shorter "
                        "cutoff or fewer threads (BPTT_FIT_THREADS).");
    default:
      return ffi::Error::Success();
  }
}

}  // namespace bptt

BPTT_EXPORT void bptt_register(int64_t name, bptt::Routine routine) {
  const std::lock_guard lock(bptt::registry_mutex);
  bptt::registry.emplace_back(name, routine);
}

BPTT_EXPORT void bptt_cancel(int cancel) { bptt::cancelled = cancel; }

BPTT_EXPORT XLA_FFI_Error* bptt_execute(XLA_FFI_CallFrame* frame);
XLA_FFI_DEFINE_HANDLER_SYMBOL(bptt_execute, bptt::execute,
                              xla::ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs());
