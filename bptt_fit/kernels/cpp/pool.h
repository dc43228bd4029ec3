// Threads that outlive a call. A new thread starts on its parent's core, and a short call is over
// before the system has moved it. XLA's own pool does not promise that a team's members all run at
// once, which their meetings need.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

namespace bptt {

class Helper {
 public:
  template <class Work>
  void start(const Work& work, int number) {
    call_ = [](const void* work, int number) { (*static_cast<const Work*>(work))(number); };
    work_ = &work;
    number_ = number;
    announce(true);
  }

  void finish() { await(false); }

  [[noreturn]] void serve() {
    for (;;) {
      await(true);
      call_(work_, number_);
      announce(false);
    }
  }

 private:
  void announce(bool busy) {
    const std::lock_guard lock(mutex_);
    busy_ = busy;
    changed_.notify_all();
  }

  // A program's calls follow one another closely, and waking a sleeper takes as long as a short one.
  void await(bool busy) {
    const auto until = std::chrono::steady_clock::now() + std::chrono::microseconds(500);
    while (std::chrono::steady_clock::now() < until) {
      if (busy_ == busy) return;
      std::this_thread::yield();
    }
    std::unique_lock lock(mutex_);
    while (busy_ != busy) changed_.wait(lock);
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<bool> busy_{false};
  void (*call_)(const void*, int);
  const void* work_;
  int number_;
};

// The calling thread, and helpers that are its own for as long as this lives.
class Threads {
 public:
  // There may be fewer than are `wanted`, if the system allows no more.
  explicit Threads(int wanted) {
    const std::lock_guard lock(idle().mutex);
    std::vector<Helper*>& spare = idle().helpers;
    while (count() < wanted && (!spare.empty() || add_to(spare))) {
      helpers_.push_back(spare.back());
      spare.pop_back();
    }
  }
  ~Threads() {
    const std::lock_guard lock(idle().mutex);
    for (Helper* helper : helpers_) idle().helpers.push_back(helper);
  }

  int count() const { return 1 + int(helpers_.size()); }

  // Calls work(0) ... work(count() - 1) at the same time.
  template <class Work>
  void run(const Work& work) {
    for (int k = 1; k < count(); ++k) helpers_[k - 1]->start(work, k);
    work(0);
    for (Helper* helper : helpers_) helper->finish();
  }

 private:
  struct Idle {
    std::mutex mutex;
    std::vector<Helper*> helpers;
  };
  // Never destroyed, since a call may still be running when the process exits.
  static Idle& idle() {
    static Idle* const all = new Idle;
    return *all;
  }

  static bool add_to(std::vector<Helper*>& spare) {
    Helper* const helper = new Helper;
    try {
      std::thread([helper] { helper->serve(); }).detach();
    } catch (const std::system_error&) {
      delete helper;
      return false;
    }
    spare.push_back(helper);
    return true;
  }

  std::vector<Helper*> helpers_;
};

}  // namespace bptt
