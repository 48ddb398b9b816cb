#include "pool.h"

#include <chrono>
#include <map>

namespace rushlight {
namespace {

// Longer than the gaps within a step; much shorter than the time slice of a thread that wants the core.
constexpr auto SPIN = std::chrono::microseconds(100);

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

int Pool::Share::take(bool from_front) {
  uint64_t seen = bounds.load();
  while (true) {
    const uint32_t next = uint32_t(seen), end = uint32_t(seen >> 32);
    if (next >= end) return -1;
    if (bounds.compare_exchange_weak(seen, from_front ? seen + 1 : seen - (uint64_t(1) << 32))) {
      return int(from_front ? next : end - 1);
    }
  }
}

template <class Condition>
void Pool::Signal::await(Condition holds) {
  const auto deadline = std::chrono::steady_clock::now() + SPIN;
  do {
    for (int i = 0; i < 32; i++) {
      if (holds()) return;
      relax();
    }
  } while (std::chrono::steady_clock::now() < deadline);

  std::unique_lock lock(mutex);
  sleepers++;
  changed.wait(lock, holds);
  sleepers--;
}

void Pool::Signal::notify() {
  if (sleepers == 0) return;
  // Taking the lock waits out a sleeper that has checked its condition but is not yet asleep.
  mutex.lock();
  mutex.unlock();
  changed.notify_all();
}

Pool::Pool(int threads) : shares_(threads) {
  for (int thread = 1; thread < threads; thread++) workers_.emplace_back([this, thread] { serve(thread); });
}

Pool::~Pool() {
  closing_ = true;
  job_++;
  posted_.notify();
  for (std::thread& worker : workers_) worker.join();
}

std::shared_ptr<Pool> Pool::shared(int threads) {
  static std::mutex mutex;
  static std::map<int, std::weak_ptr<Pool>> by_size;
  std::lock_guard lock(mutex);
  std::shared_ptr<Pool> pool = by_size[threads].lock();
  if (!pool) by_size[threads] = pool = std::make_shared<Pool>(threads);
  return pool;
}

void Pool::run(int tasks, const void* body, Call call) {
  if (tasks <= 1 || workers_.empty() || busy_.exchange(true, std::memory_order_acquire)) {
    for (int task = 0; task < tasks; task++) call(body, task, 0);
    return;
  }
  // Workers read these only while they hold a task, and the last job has none left.
  body_ = body;
  call_ = call;
  unfinished_.store(tasks, std::memory_order_relaxed);
  auto border = [&](int thread) { return (uint64_t(tasks) * thread + threads() - 1) / threads(); };
  for (int thread = 0; thread < threads(); thread++) {
    shares_[thread].bounds.store(border(thread + 1) << 32 | border(thread), std::memory_order_release);
  }
  job_++;
  posted_.notify();
  work(0);
  finished_.await([&] { return unfinished_ == 0; });
  busy_.store(false, std::memory_order_release);
}

void Pool::serve(int thread) {
  for (uint64_t seen = 0; !closing_;) {
    posted_.await([&] { return job_ != seen; });
    seen = job_;
    work(thread);
  }
}

void Pool::work(int thread) {
  int done = 0;
  for (int offset = 0; offset < threads(); offset++) {
    Share& share = shares_[(thread + offset) % threads()];
    for (int task; (task = share.take(offset == 0)) >= 0; done++) call_(body_, task, thread);
  }
  if (done && unfinished_.fetch_sub(done) == done) finished_.notify();
}

}  // namespace rushlight
