#include "runtime/thread_pool.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>

namespace aelfast {
namespace {

using Lock = std::unique_lock<std::mutex>;

// A kernel's parallel regions follow each other more quickly than a sleeping thread wakes, so a thread polls first.
template <class F>
Lock wait_for(std::mutex& mutex, std::condition_variable& signal, F ready) {
  const auto end = std::chrono::steady_clock::now() + std::chrono::microseconds(100);
  while (!ready() && std::chrono::steady_clock::now() < end) std::this_thread::yield();
  Lock lock(mutex);
  signal.wait(lock, ready);
  return lock;
}

class Pool {
 public:
  // Returns false, and does nothing, if the pool is in use.
  bool run(Index threads, Index parts, void (*work)(const void*, Index), const void* task) {
    if (busy_.exchange(true)) return false;
    try {
      for (; workers_ < threads - 1; ++workers_) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {  // Those that did start share the parts.
    }
    {
      Lock lock(mutex_);
      work_ = work, task_ = task, unfinished_ = unclaimed_ = parts;
      posted_.notify_all();
      drain(lock);
    }
    wait_for(mutex_, finished_, [this] { return unfinished_ == 0; });
    busy_ = false;
    return true;
  }

 private:
  void serve() {
    for (;;) {
      Lock lock = wait_for(mutex_, posted_, [this] { return unclaimed_ > 0; });
      drain(lock);
    }
  }

  void drain(Lock& lock) {
    while (unclaimed_ > 0) {
      const Index part = --unclaimed_;
      lock.unlock();
      work_(task_, part);
      lock.lock();
      if (--unfinished_ == 0) finished_.notify_one();
    }
  }

  std::atomic<bool> busy_ = false;
  Index workers_ = 0;
  std::mutex mutex_;  // Held for every write to what follows.
  std::condition_variable posted_, finished_;
  std::atomic<Index> unclaimed_ = 0, unfinished_ = 0;
  void (*work_)(const void*, Index) = nullptr;
  const void* task_ = nullptr;
};

// Never destroyed, since its threads outlive main. A forked child has none of them, and starts afresh.
Pool* pool = new Pool;
[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });

}  // namespace

void run_in_pool(int threads, Index parts, void (*work)(const void*, Index), const void* task) {
  if (const Index team = std::min<Index>(threads, parts); team > 1 && pool->run(team, parts, work, task)) return;
  for (Index part = 0; part < parts; ++part) work(task, part);
}

}  // namespace aelfast
