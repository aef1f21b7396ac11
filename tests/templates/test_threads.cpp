#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <thread>
#include <vector>

#include "expect.h"
#include "jaxtrans/threads.h"

namespace {

// Whether a loop, with another inside each iteration, runs each iteration once.
bool runs_each_once(jt::Index start, jt::Index stop) {
  std::vector<int> counts(size_t(stop + 1));
  jt::parallel_simd({start, stop}, [](jt::Index i, int* own) { own[i] += 1; }, counts.data());
  jt::parallel_for({start, stop}, [&](jt::Index i) {
    std::atomic<int> inner = 0;
    jt::parallel_for({0, 3}, [&](jt::Index) { ++inner; });
    counts[size_t(i)] += inner;
  });
  for (jt::Index i = 0; i <= stop; ++i) {
    if (counts[size_t(i)] != 4 * (i >= start && i < stop)) return false;
  }
  return true;
}

bool has_scratch_to_itself(jt::Index size) {
  std::vector<jt::Index> own(static_cast<size_t>(size));
  std::atomic<bool> is_intact = true;
  jt::parallel_for({0, 64}, {own.data(), size * jt::Index(sizeof(jt::Index))}, [&](jt::Index i, void* memory) {
    volatile jt::Index* const cells = static_cast<jt::Index*>(memory);
    for (jt::Index j = 0; j < size; ++j) cells[j] = i;
    for (jt::Index j = 0; j < size; ++j) is_intact = is_intact && cells[j] == i;
  });
  return is_intact;
}

// The first iteration stalls until all the others have run, which needs its thread's share to be taken over.
bool takes_over_a_stalled_share() {
  std::atomic<int> done = 0, seen = 0;
  jt::parallel_for({0, 32}, [&](jt::Index i) {
    for (int wait = 0; i == 0 && done < 31 && wait < 60000; ++wait) usleep(1000);
    if (i == 0) seen = done.load();
    ++done;
  });
  return seen == 31;
}

}  // namespace

int main() {
  for (const int threads : {1, 2, 5, 3}) {
    jt::threads::set_count(threads);
    EXPECT(jt::thread_count() == (JAXTRANS_THREADS ? threads : 1));
    if (jt::thread_count() > 1) EXPECT(takes_over_a_stalled_share());
    for (jt::Index stop = 0; stop < 3000; stop += 1 + stop / 5 + threads) EXPECT(runs_each_once(stop / 7, stop));
    for (const jt::Index size : {10, 5000, 100}) EXPECT(has_scratch_to_itself(size));
  }
  std::atomic<bool> are_right = true;
  const auto call = [&] {
    for (int i = 0; i < 300; ++i) {
      if (!runs_each_once(0, 200)) are_right = false;
    }
  };
  std::thread other(call);
  call();
  other.join();
  EXPECT(are_right);

  const pid_t child = fork();
  if (child == 0) exit(!runs_each_once(0, 1000));
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT(status == 0);
  return exit_status();
}
