// Prints how fast the given number of threads can read memory and do float32 multiply-adds.
#include <chrono>
#include <cstdio>
#include <cstdlib>

#include "../csrc/memory.h"
#include "../csrc/pool.h"

using namespace isoserve;

// The best of several tries, since a limit is what the machine does when nothing disturbs it.
template <class Work>
double shortest(Pool& pool, Work work) {
  std::chrono::duration<double> best(1e9);
  for (int attempt = 0; attempt < 7; ++attempt) {
    auto start = std::chrono::steady_clock::now();
    pool.run(pool.threads(), [&](int task, int) {
      volatile float keep = largest(work(task));
      (void)keep;
    });
    best = std::min<decltype(best)>(best, std::chrono::steady_clock::now() - start);
  }
  return best.count();
}

int main(int, char** arguments) {
  Pool pool(atoi(arguments[1]));
  constexpr size_t kStreams = 4;
  size_t stream_bytes = round_up((size_t{1} << 30) / kStreams / pool.threads(), 4096) + 1024;
  size_t bytes = stream_bytes * kStreams * pool.threads();
  Mapping memory(bytes);
  pool.run(pool.threads(),
           [&](int task, int) { memset(memory.data() + task * kStreams * stream_bytes, 0, kStreams * stream_bytes); });
  double reading = shortest(pool, [&](int task) {
    const char* at = memory.data() + task * kStreams * stream_bytes;
    U seen = {};
    for (const char* end = at + stream_bytes; at < end; at += kVectorBytes) UNROLL
      for (size_t s = 0; s < kStreams; ++s) seen |= load<U>(at + s * stream_bytes);
    return F(seen);
  });

  constexpr int kChains = 2 * kTileRows, kLinks = 10'000'000;
  double computing = shortest(pool, [&](int) {
    F sums[kChains] = {}, factor = load<F>(memory.data()) + 0.001f, all = {};
    UNROLL for (F& sum : sums)
      sum = factor + float(&sum - sums);
    for (int link = 0; link < kLinks; ++link) UNROLL
      for (F& sum : sums) sum = fma(factor, factor, sum), pin(sum);
    UNROLL for (F sum : sums)
      all += sum;
    return all;
  });
  printf("%g %g\n", bytes / reading, 2.0 * kLanes * kChains * kLinks * pool.threads() / computing);
}
