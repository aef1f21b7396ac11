// Checks sorting and selection against std::stable_sort, bit for bit, with exactly the documented scratch.
#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include "expect.h"
#include "jaxtrans/half.h"
#include "jaxtrans/sort.h"

namespace {

using Order = std::vector<int32_t>;
using Values = std::vector<double>;

bool ascending(double a, double b) { return a < b || (a == a && b != b); }

bool descending_with_signs(double a, double b) {
  if (std::signbit(a) != std::signbit(b)) return std::signbit(b);
  return std::signbit(a) ? ascending(-a, -b) : ascending(b, a);
}

Order reference_order(const Values& values, bool (*before)(double, double), Order order) {
  std::stable_sort(order.begin(), order.end(), [&](int32_t i, int32_t j) { return before(values[i], values[j]); });
  return order;
}

// Every value is one that a double holds, so one reference serves all types.
template <class T>
T draw(std::mt19937_64& random, int pattern, int position) {
  // Clusters that differ only in the low bits of a 64-bit key.
  if (pattern == 3 && sizeof(T) == 8) return T(double(random() % 3 << 50) + double(random() % 5000));
  if constexpr (std::is_integral_v<T>) {
    if (pattern == 0) return T(sizeof(T) == 8 ? random() << 11 : random() % 2 * random());
    return T(pattern == 1 ? int(random() % 5) - 2 * std::is_signed_v<T> : -position % 1000 + 1000);
  } else {
    const double specials[] = {0.0, -0.0, NAN, -NAN, INFINITY, -INFINITY, 1, -1, 1e-40, -1e-310};
    if (pattern == 0) return T(std::normal_distribution<double>()(random));
    return T(pattern == 1 ? specials[random() % 10] : double(-position));
  }
}

template <class T>
void check_row(int n, int pattern) {
  struct Cell {  // std::vector<bool> has no data()
    T value;
  };
  std::mt19937_64 random(n);
  std::vector<Cell> row(n + 1), result(n + 1);
  T *in = reinterpret_cast<T*>(row.data()), *out = reinterpret_cast<T*>(result.data());
  Values values(n);
  for (int i = 0; i < n; ++i) values[i] = double(in[i] = draw<T>(random, pattern, i));
  constexpr char guard = 0x55;
  std::vector<char> scratch(jt::sort_scratch_bytes<T>(n) + 64, guard);
  Order identity(n), got(n);
  std::iota(identity.begin(), identity.end(), 0);
  const Order up = reference_order(values, ascending, identity);
  const Order down = reference_order(values, descending_with_signs, identity);
  const auto values_follow = [&](const Order& order, int k) {
    for (int i = 0; i < k; ++i) {
      if (std::memcmp(out + i, in + order[i], sizeof(T))) return false;
    }
    return true;
  };

  jt::sort(in, out, n, scratch.data());
  EXPECT(values_follow(up, n));
  std::copy(in, in + n, out);
  jt::sort(out, out, n, scratch.data());
  EXPECT(values_follow(up, n));
  jt::argsort(in, got.data(), n, scratch.data());
  EXPECT(got == up);
  std::shuffle(got.begin(), got.end(), random);
  const Order refined = reference_order(values, ascending, got);
  jt::refine_order(in, got.data(), n, scratch.data());
  EXPECT(got == refined);
  for (int k : {0, 1, 3, 50, n / 4, n / 2, n}) {
    if (k > n) continue;
    jt::smallest(in, out, n, k, scratch.data());
    jt::argsmallest(in, got.data(), n, k, scratch.data());
    EXPECT(values_follow(up, k) && std::equal(up.begin(), up.begin() + k, got.begin()));
    jt::top_k(in, out, got.data(), n, k, scratch.data());
    EXPECT(values_follow(down, k) && std::equal(down.begin(), down.begin() + k, got.begin()));
  }
  EXPECT(std::count(scratch.end() - 64, scratch.end(), guard) == 64);
}

template <class... Types>
void check_all() {
  for (int n : {0, 1, 2, 5, 17, 80, 81, 200, 2047, 2048, 5001}) {
    for (int pattern = 0; pattern < 4; ++pattern) (check_row<Types>(n, pattern), ...);
  }
}

}  // namespace

int main() {
  check_all<bool, int8_t, uint16_t, int32_t, uint32_t, int64_t, uint64_t, jt::half, jt::bfloat16, float, double>();
  return exit_status();
}
