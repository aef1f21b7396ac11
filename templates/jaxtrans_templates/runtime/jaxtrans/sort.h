// Stable sorting and selection on one contiguous row of n < 2^31 bools, integers or real floats.
//
// The order is JAX's: NaN is last and -0 equals +0. `scratch` holds sort_scratch_bytes<T>(n) bytes, aligned to 8.
#ifndef JAXTRANS_SORT_H
#define JAXTRANS_SORT_H

#include "jaxtrans/config.h"
#include "jaxtrans/scalar.h"

namespace jt {
namespace detail {

inline constexpr Index insertion_limit = 80;
inline constexpr int widest_digit = 11;

// The type in which a stored element is compared: float for the 16-bit floats.
template <class T>
JT_INLINE auto widen(T x) {
  if constexpr (detail::is_class<T>) return float(x);
  else return x;
}

template <class T>
using Wide = decltype(widen(T()));
// Elements are sorted as unsigned integers.
template <class T>
using SortKey = Word<Wide<T>>;

// Orders floats by their bits: -NaN, -inf, ..., -0, +0, ..., inf, NaN.
template <class T>
JT_INLINE SortKey<T> total_key(T element) {
  const Wide<T> x = widen(element);
  if constexpr (is_float<Wide<T>>) return bits(flip_negative(bit_cast<Key<Wide<T>>>(x))) ^ sign_bit<Wide<T>>;
  else if constexpr (is_signed<T>) return SortKey<T>(bits(x) ^ sign_bit<T>);
  else return x;
}

template <class T>
JT_INLINE T from_total_key(SortKey<T> key) {
  if constexpr (is_float<Wide<T>>) return T(from_key(Key<Wide<T>>(key ^ sign_bit<Wide<T>>)));
  else if constexpr (is_signed<T>) return T(key ^ sign_bit<T>);
  else return T(key);
}

struct Ascending {
  template <class T>
  JT_INLINE SortKey<T> operator()(T element) const {
    const Wide<T> x = widen(element);
    // Adding zero turns -0 into +0.
    if constexpr (is_float<Wide<T>>) return total_key(x + 0) | -SortKey<T>(x != x);
    else return total_key(x);
  }
};

struct TotalDescending {
  template <class T>
  JT_INLINE SortKey<T> operator()(T element) const { return ~total_key(element); }
};

template <class K>
struct Bare {
  K key;
};

template <class K>
struct Indexed {
  K key;
  int32_t index;
};

template <class Item>
JT_INLINE void insertion_sort(Item* items, Index n) {
  for (Index i = 1; i < n; ++i) {
    const Item item = items[i];
    Index place = i;
    for (; place > 0 && item.key < items[place - 1].key; --place) items[place] = items[place - 1];
    items[place] = item;
  }
}

// A stable counting sort by the digit that `mask` picks from key >> shift.
template <class Item>
JT_INLINE void sort_by_digit(const Item* from, Item* to, Index n, int shift, uint32_t mask,
                             uint32_t* JT_RESTRICT places) {
  for (uint32_t digit = 0; digit <= mask; ++digit) places[digit] = 0;
  for (Index i = 0; i < n; ++i) ++places[from[i].key >> shift & mask];
  for (uint32_t digit = 0, total = 0; digit <= mask; ++digit) {
    const uint32_t count = places[digit];
    places[digit] = total;
    total += count;
  }
  for (Index i = 0; i < n; ++i) {
    const Item item = from[i];
    to[places[item.key >> shift & mask]++] = item;
  }
}

// Radix sort by the top 32 of the bits in which keys differ, which leaves few ties for the lower bits to settle.
// Returns the buffer that holds the result.
template <class Item>
JT_NOINLINE Item* sort_items(Item* items, Item* spare, Index n, uint32_t* places) {
  using K = decltype(items->key);
  if (n <= insertion_limit) {
    insertion_sort(items, n);
    return items;
  }
  K varying = 0;
  for (Index i = 0; i < n; ++i) varying |= items[i].key ^ items[0].key;
  const int end = int(width<K> - clz(varying)), start = max(end - 32, 0), step = n < 2048 ? 8 : widest_digit;
  const uint32_t mask = (uint32_t(1) << step) - 1;
  for (int shift = start; shift < end; shift += step) {
    if ((varying >> shift & mask) == 0) continue;
    Item* const from = items;
    sort_by_digit(from, spare, n, shift, mask, places);
    items = spare;
    spare = from;
  }
  if constexpr (sizeof(K) == 8) {
    for (Index first = 0, last = 0; start > 0 && first < n; first = last) {
      while (last < n && items[last].key >> start == items[first].key >> start) ++last;
      const Index ties = last - first;
      if (ties > 1 && sort_items(items + first, spare + first, ties, places) != items + first) {
        JT_BUILTIN(memcpy)(items + first, spare + first, size_t(ties) * sizeof(Item));
      }
    }
  }
  return items;
}

// Lays two buffers of items and the digit counts over the caller's scratch.
template <class Item>
struct Sorter {
  Item* items;
  Item* spare;
  uint32_t* places;

  // The barriers keep the caller's uses of the same bytes, as other types, from being reordered with these.
  JT_INLINE Sorter(void* scratch, Index n)
      : items(static_cast<Item*>(scratch)), spare(items + n), places(reinterpret_cast<uint32_t*>(spare + n)) {
    JT_BARRIER();
  }
  JT_INLINE ~Sorter() { JT_BARRIER(); }

  void sort(Index count) {
    Item* const sorted = sort_items(items, spare, count, places);
    if (sorted != items) spare = items;
    items = sorted;
  }
};

template <class T>
using IndexSorter = Sorter<Indexed<SortKey<T>>>;

// Leaves the first k items of the order at the front of sorter.items. Blocks with no key below the k-th best so far,
// which soon are nearly all, cost one vectorized minimum.
template <class T, class Order>
void select_first(const T* in, Index n, Index k, Order key_of, IndexSorter<T>& sorter) {
  constexpr Index block = 64;
  if (k == 0) return;
  const Index batch = k + max<Index>(k, 16);
  Index count = k > n / 4 ? n : min(n, batch);
  for (Index i = 0; i < count; ++i) sorter.items[i] = {key_of(in[i]), int32_t(i)};
  sorter.sort(count);
  SortKey<T> bound = sorter.items[k - 1].key;
  Index start = count;
  for (count = k; start < n; start += block) {
    const Index end = min(n, start + block);
    SortKey<T> least = bound;
    for (Index i = start; i < end; ++i) least = min(least, key_of(in[i]));
    if (least == bound) continue;
    for (Index i = start; i < end; ++i) {
      const SortKey<T> key = key_of(in[i]);
      sorter.items[count] = {key, int32_t(i)};
      count += key < bound;
    }
    if (count < batch) continue;
    sorter.sort(count);
    count = k;
    bound = sorter.items[k - 1].key;
  }
  if (count > k) sorter.sort(count);
}

// Zeros share one key and NaNs another, so a sort of keys alone takes their signs and payloads from the input.
template <class T>
void restore_ties(const T* in, T* out, Index n, Sorter<Bare<SortKey<T>>>& sorter) {
  using Stored = Unsigned<T>;
  Index zeros = 0, nans = 0, negatives = 0;
  for (Index i = 0; i < n; ++i) {
    const Wide<T> x = widen(in[i]);
    if (x == 0) sorter.spare[zeros++].key = bits(in[i]);
    if (x != x) sorter.spare[n - ++nans].key = bits(in[i]);
    negatives += x < 0;
  }
  for (Index i = 0; i < n - nans; ++i) out[i] = from_total_key<T>(sorter.items[i].key);
  for (Index i = 0; i < zeros; ++i) out[negatives + i] = bit_cast<T>(Stored(sorter.spare[i].key));
  for (Index i = 0; i < nans; ++i) out[n - nans + i] = bit_cast<T>(Stored(sorter.spare[n - 1 - i].key));
}

}  // namespace detail

// Enough for every function here: 16 bytes an element (32 for 8-byte types), and 8 KiB more for rows longer than 80.
template <class T>
constexpr size_t sort_scratch_bytes(Index n) {
  const size_t counts = n > detail::insertion_limit ? sizeof(uint32_t) << detail::widest_digit : 0;
  return 4 * sizeof(detail::SortKey<T>) * size_t(n) + counts;
}

// `out` may be `in`.
template <class T>
void sort(const T* in, T* out, Index n, void* scratch) {
  using namespace detail;
  Sorter<Bare<SortKey<T>>> sorter(scratch, n);
  SortKey<T> changed = 0;
  for (Index i = 0; i < n; ++i) {
    const SortKey<T> key = Ascending()(in[i]);
    changed |= key ^ total_key(in[i]);
    sorter.items[i].key = key;
  }
  sorter.sort(n);
  if constexpr (is_float<Wide<T>>) {
    if (changed) return restore_ties(in, out, n, sorter);
  }
  for (Index i = 0; i < n; ++i) out[i] = from_total_key<T>(sorter.items[i].key);
}

// The first k <= n values of the sort. `out` does not overlap `in`.
template <class T>
void smallest(const T* in, T* out, Index n, Index k, void* scratch) {
  detail::IndexSorter<T> sorter(scratch, n);
  detail::select_first(in, n, k, detail::Ascending(), sorter);
  for (Index i = 0; i < k; ++i) out[i] = in[sorter.items[i].index];
}

// The first k <= n indices of the argsort.
template <class T>
void argsmallest(const T* in, int32_t* order, Index n, Index k, void* scratch) {
  detail::IndexSorter<T> sorter(scratch, n);
  detail::select_first(in, n, k, detail::Ascending(), sorter);
  for (Index i = 0; i < k; ++i) order[i] = sorter.items[i].index;
}

template <class T>
void argsort(const T* in, int32_t* order, Index n, void* scratch) { argsmallest(in, order, n, n, scratch); }

// Re-sorts the permutation `order` by keys[order[i]]. To sort by several keys, argsort the least significant and refine
// by each of the others, the most significant last.
template <class T>
void refine_order(const T* keys, int32_t* order, Index n, void* scratch) {
  detail::IndexSorter<T> sorter(scratch, n);
  for (Index i = 0; i < n; ++i) sorter.items[i] = {detail::Ascending()(keys[order[i]]), order[i]};
  sorter.sort(n);
  for (Index i = 0; i < n; ++i) order[i] = sorter.items[i].index;
}

// The k <= n largest, descending, ties by lowest index. As in lax.top_k, and unlike in a sort, the sign bit always
// counts: NaN > inf, +0 > -0 and -inf > -NaN. `values` does not overlap `in`.
template <class T>
void top_k(const T* in, T* values, int32_t* indices, Index n, Index k, void* scratch) {
  detail::IndexSorter<T> sorter(scratch, n);
  detail::select_first(in, n, k, detail::TotalDescending(), sorter);
  for (Index i = 0; i < k; ++i) {
    indices[i] = sorter.items[i].index;
    values[i] = in[indices[i]];
  }
}

}  // namespace jt

#endif  // JAXTRANS_SORT_H
