// Tells which arguments of a call may be overwritten without changing another.
#ifndef JAXTRANS_OVERLAP_H
#define JAXTRANS_OVERLAP_H

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <vector>

namespace jt {

// The memory of one argument.
struct Extent {
  Extent(const void* data, std::size_t bytes) : begin(reinterpret_cast<std::uintptr_t>(data)), end(begin + bytes) {}
  std::uintptr_t begin, end;
};

// For each extent, whether it shares a byte with another.
inline std::vector<bool> overlapping(const std::vector<Extent>& extents) {
  std::vector<std::size_t> order(extents.size());
  std::iota(order.begin(), order.end(), std::size_t{0});
  std::sort(order.begin(), order.end(), [&](auto a, auto b) { return extents[a].begin < extents[b].begin; });
  std::vector<bool> found(extents.size());
  const Extent* farthest = nullptr;  // of those so far, the one that ends last
  for (const std::size_t position : order) {
    const Extent& extent = extents[position];
    if (extent.begin == extent.end) continue;
    if (farthest && extent.begin < farthest->end) {
      found[position] = found[std::size_t(farthest - extents.data())] = true;
    }
    if (!farthest || extent.end > farthest->end) farthest = &extent;
  }
  return found;
}

}  // namespace jt

#endif  // JAXTRANS_OVERLAP_H
