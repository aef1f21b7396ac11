// Finds a program's arrays in the bytes of a safetensors file, by name. The file may hold others too, in any order.
//
// The header is JSON, but nothing is parsed: each array's entry is looked for as the safetensors library writes it.
#ifndef JAXTRANS_WEIGHTS_H
#define JAXTRANS_WEIGHTS_H

#include "jaxtrans/config.h"

#define JT_WEIGHT_ENTRY(name, dtype, shape) \
  "\"" name "\":{\"dtype\":\"" dtype "\",\"shape\":[" shape "],\"data_offsets\":["

// An entry of a program's table of weights.
#define JT_WEIGHT(name, dtype, shape, element, count)                                    \
  {JT_WEIGHT_ENTRY(name, dtype, shape), sizeof JT_WEIGHT_ENTRY(name, dtype, shape) - 1, \
   sizeof(element) * uint64_t(count), alignof(element),                                  \
   "the weights are another model's: they have no " dtype "[" shape "] called " name}

namespace jt {

struct Weight {
  const char* entry;
  size_t entry_length;
  uint64_t bytes;
  size_t alignment;
  const char* message;
};

// How finding weights can fail. `lacks_weight + k` says that the k-th array is not there.
enum WeightsStatus {
  weights_found,
  no_weights,
  weights_truncated,
  weights_linked,
  weights_misaligned,
  weights_foreign,
  lacks_weight
};

// What prepared weights start with. No safetensors file has so long a header.
constexpr uint64_t prepared_mark = 0x6465726170657270;

// The size of a file that is only known by its address.
constexpr size_t unknown_size = ~size_t(0);

template <size_t count>
static inline const char* weights_message(const Weight (&wanted)[count], int status) {
  switch (status) {
    case no_weights: return "the weights are missing, or are not a safetensors file";
    case weights_truncated: return "the weights file is truncated or damaged";
    case weights_linked:
      return "this weights file only names the one that is shared with another program; read that one";
    case weights_misaligned: return "the weights are not aligned as by malloc";
    case weights_foreign: return "these weights are prepared, and only serve calls of the program that prepared them";
    default: return size_t(status - lacks_weight) < count ? wanted[status - lacks_weight].message : nullptr;
  }
}

// The first place after `text` in [from, end), or null. The search starts right after a brace or a comma.
static inline const char* after_entry(const char* from, const char* end, const char* text, size_t length) {
  for (const char* at = from; size_t(end - at) >= length; ++at) {
    const bool starts_entry = at[0] == '"' && (at[-1] == '{' || at[-1] == ',');
    if (starts_entry && JT_BUILTIN(memcmp)(at, text, length) == 0) return at + length;
  }
  return nullptr;
}

// Reads a number, and the character that ends it. Only a damaged file has a number of more than 18 digits.
static inline uint64_t take_offset(const char*& at, const char* end) {
  uint64_t value = 0;
  for (int digits = 0; digits < 18 && at < end && *at >= '0' && *at <= '9'; ++digits) {
    value = 10 * value + uint64_t(*at++ - '0');
  }
  if (at < end) ++at;
  return value;
}

// It takes one pass over the header if that has the names in the order of `wanted`, as jaxtrans writes it.
template <size_t count, size_t room>
static inline int find_weights(const void* file, size_t size, const Weight (&wanted)[count],
                               const void* (&found)[room]) {
  constexpr size_t length_bytes = 8;
  constexpr uint64_t longest_header = 100000000;  // The format's own limit.
  if (!file || size <= length_bytes) return no_weights;
  uint64_t length;
  JT_BUILTIN(memcpy)(&length, file, length_bytes);
  const char* const header = static_cast<const char*>(file) + length_bytes;
  if (length == prepared_mark) return weights_foreign;
  if (length == 0 || length > longest_header || *header != '{') return no_weights;
  if (length > size - length_bytes) return weights_truncated;

  for (size_t k = count; k < room; ++k) found[k] = nullptr;
  const char *const first = header + 1, *const data = header + length, *next = first;
  for (size_t k = 0; k < count; ++k) {
    const char* at = after_entry(next, data, wanted[k].entry, wanted[k].entry_length);
    if (!at) at = after_entry(first, data, wanted[k].entry, wanted[k].entry_length);
    if (!at) {
      static constexpr char link[] = "\"weights_file\":\"";
      return after_entry(first, data, link, sizeof link - 1) ? weights_linked : lacks_weight + int(k);
    }
    const uint64_t start = take_offset(at, data), stop = take_offset(at, data);
    if (start + wanted[k].bytes != stop || stop > size - length_bytes - length) return weights_truncated;
    found[k] = data + start;
    if (reinterpret_cast<uintptr_t>(found[k]) & (wanted[k].alignment - 1)) return weights_misaligned;
    next = at;
  }
  return weights_found;
}

// Prepared weights are the mark, the program's fingerprint, and each array at its offset: first those of the file, then
// those that are derived from them, then those that are packed. An offset of 0 is for one that is no longer read.
template <size_t count>
struct PreparedLayout {
  uint64_t fingerprint;
  size_t first_derived, first_packed;
  uint64_t offsets[count];
};

template <class T>
static inline T* to_fill(const void* array) { return static_cast<T*>(const_cast<void*>(array)); }

// False unless `weights` were prepared by a program with this layout.
template <size_t count>
static inline bool find_prepared(const void* weights, const PreparedLayout<count>& layout,
                                 const void* (&found)[count]) {
  const uint64_t head[] = {prepared_mark, layout.fingerprint};
  if (!weights || reinterpret_cast<uintptr_t>(weights) % 8 || JT_BUILTIN(memcmp)(weights, head, sizeof head) != 0) {
    return false;
  }
  for (size_t k = 0; k < count; ++k) found[k] = static_cast<const char*>(weights) + layout.offsets[k];
  return true;
}

// A call that is not prepared derives its arrays in the workspace, at the same offsets, and packs none.
template <size_t count>
static inline void place_derived(void* memory, const PreparedLayout<count>& layout, const void* (&found)[count]) {
  for (size_t k = layout.first_derived; k < layout.first_packed; ++k) {
    found[k] = static_cast<char*>(memory) + layout.offsets[k];
  }
}

// Copies what calls still read of the file, and gives the other arrays their places.
template <size_t stored, size_t count>
static inline int place_prepared(void* memory, const Weight (&wanted)[stored], const PreparedLayout<count>& layout,
                                 const void* (&found)[count]) {
  if (!memory || reinterpret_cast<uintptr_t>(memory) % 8) return weights_misaligned;
  const uint64_t head[] = {prepared_mark, layout.fingerprint};
  JT_BUILTIN(memcpy)(memory, head, sizeof head);
  for (size_t k = 0; k < count; ++k) {
    char* const place = static_cast<char*>(memory) + layout.offsets[k];
    if (k >= stored) found[k] = place;
    else if (layout.offsets[k]) JT_BUILTIN(memcpy)(place, found[k], size_t(wanted[k].bytes));
  }
  return weights_found;
}

}  // namespace jt

#endif  // JAXTRANS_WEIGHTS_H
