// The thread pool. Each thread owns a run of a job's tasks, so that it can prefetch the next one, and
// takes from the others when it runs out. A job waits for its tasks, never for a thread.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <exception>
#include <thread>
#include <vector>

#include "maths.h"

namespace isoserve {

// Flushes denormals and rounds to nearest while it lives, then restores the caller's mode.
class FloatMode {
 public:
  FloatMode();
  ~FloatMode();

 private:
  uint64_t saved_;
};

// Spins through the gap between two operations, and offers the core to others through the gap between two
// steps. False if it is time to sleep.
template <class Ready>
bool spin_until(Ready ready) {
  using namespace std::chrono;
  for (auto start = steady_clock::now();;) {
    for (int i = 0; i < 32; ++i, relax())
      if (ready()) return true;
    auto waited = steady_clock::now() - start;
    if (waited > 500us) return false;
    if (waited > 20us) std::this_thread::yield();
  }
}

class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return int(shares_.size()); }
  // The first of the tasks that `thread` owns.
  int first_task(int tasks, int thread) const { return part_start(tasks, thread, threads()); }

  // Calls work(task, thread) for each task. The caller is thread 0.
  template <class Work>
  void run(int tasks, const Work& work) {
    if (tasks == 1 || threads() == 1) {
      for (int task = 0; task < tasks; ++task) work(task, 0);
    } else if (tasks > 1) {
      work_ = &work;
      call_ = [](const void* work, int task, int thread) { (*static_cast<const Work*>(work))(task, thread); };
      dispatch(tasks);
    }
  }

 private:
  // The next task in the low half, the end in the high half. Two lines apart, as prefetchers pair lines.
  struct alignas(128) Share {
    std::atomic<uint64_t> range = 0;
  };

  void dispatch(int tasks);
  void drain(int thread);
  void serve(int thread);
  void stop();

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  alignas(128) std::atomic<int> job_ = 0;
  std::atomic<bool> stopping_ = false, failed_ = false;
  std::exception_ptr failure_;
  const void* work_ = nullptr;
  void (*call_)(const void*, int, int) = nullptr;
  alignas(128) std::atomic<int> unfinished_ = 0;
};

}  // namespace isoserve
