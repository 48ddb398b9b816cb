// Threads that share out numbered tasks. They spin briefly between jobs and then sleep.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace rushlight {

class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  // The process's one pool of this size, which lives as long as anyone holds it.
  static std::shared_ptr<Pool> shared(int threads);

  int threads() const { return int(shares_.size()); }

  // Calls body(task, thread) for each task and returns when all are done. The caller is thread 0.
  // If the pool is busy with another caller's tasks, as when a model loads, this one does its own alone.
  template <class Body>
  void run(int tasks, const Body& body) {
    run(tasks, &body,
        [](const void* erased, int task, int thread) { (*static_cast<const Body*>(erased))(task, thread); });
  }

 private:
  using Call = void (*)(const void* body, int task, int thread);

  // A thread takes its own share from the front, so that its prefetching runs on from task to task.
  // Others take from the back, so a thread that has lost its core holds up one task at most.
  struct alignas(128) Share {
    std::atomic<uint64_t> bounds{0};  // the next task in the low half, the end in the high half
    int take(bool from_front);
  };

  // Lets threads wait for a condition on atomics without a system call in the common case.
  struct alignas(128) Signal {
    template <class Condition>
    void await(Condition holds);
    void notify();

    std::atomic<int> sleepers{0};
    std::mutex mutex;
    std::condition_variable changed;
  };

  void run(int tasks, const void* body, Call call);
  void serve(int thread);
  void work(int thread);

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  Signal posted_, finished_;
  alignas(128) std::atomic<uint64_t> job_{0};
  const void* body_ = nullptr;
  Call call_ = nullptr;
  std::atomic<bool> closing_{false};
  alignas(128) std::atomic<bool> busy_{false};
  alignas(128) std::atomic<int> unfinished_{0};
};

}  // namespace rushlight
