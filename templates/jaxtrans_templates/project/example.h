// What an example needs to read values that were recorded from JAX, and to compare with them.
#ifndef JAXTRANS_EXAMPLE_H
#define JAXTRANS_EXAMPLE_H

#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <type_traits>

namespace jt {

// An array on the heap, filled with zeros.
template <class T>
class Array {
 public:
  explicit Array(size_t size) : size(size), data(static_cast<T*>(calloc(size ? size : 1, sizeof(T)))) {
    if (!data) abort();
  }
  Array(Array&& other) : size(other.size), data(other.data) { other.data = nullptr; }
  ~Array() { free(data); }

  size_t size;
  T* data;
};

// A file of little-endian arrays: the arguments, then for each result JAX's values and, as doubles, how far from each
// a correct value may lie. A complex number is two real ones. Of a large array it holds only a part.
class Recording {
 public:
  explicit Recording(const char* path) : path_(path), file_(fopen(path, "rb")) {}
  Recording(const Recording&) = delete;
  ~Recording() {
    if (file_) fclose(file_);
  }

  void seek(long offset) {
    if (file_) fseek(file_, offset, SEEK_SET);
  }

  template <class T>
  Array<T> read(size_t size) {
    Array<T> array(size);
    if (!file_ || fread(array.data, sizeof(T), size, file_) != size) {
      fprintf(stderr, "cannot read the recorded values from %s\n", path_);
      exit(2);
    }
    return array;
  }

  template <class T>
  void compare(const char* name, const Array<T>& result) {
    compare_at(name, result, result.size, nullptr);
  }

  // For an argument that repeats its first `period` elements.
  template <class T>
  Array<T> read_repeating(size_t size, size_t period) {
    const Array<T> first = read<T>(period);
    Array<T> array(size);
    for (size_t i = 0; i < size; ++i) array.data[i] = first.data[i % period];
    return array;
  }

  // For a result of which `count` elements were recorded, after their positions.
  template <class T>
  void compare_some(const char* name, const Array<T>& result, size_t count) {
    const Array<uint64_t> positions = read<uint64_t>(count);
    compare_at(name, result, count, positions.data);
  }

  // The file of this name in the recording's folder.
  Array<char> beside(const char* name) const {
    size_t folder = strlen(path_);
    while (folder > 0 && !strchr("/\\", path_[folder - 1])) --folder;
    Array<char> path(folder + strlen(name) + 1);
    memcpy(path.data, path_, folder);
    memcpy(path.data + folder, name, strlen(name));
    return path;
  }

  // The exit status.
  int report() const {
    printf("%lu of %lu values agree with JAX\n", compared_ - wrong_, compared_);
    return wrong_ != 0;
  }

 private:
  template <class T>
  void compare_at(const char* name, const Array<T>& result, size_t count, const uint64_t* positions) {
    const Array<T> expected = read<T>(count);
    const Array<double> allowed = read<double>(count);
    size_t wrong = 0;
    for (size_t k = 0; k < count; ++k) {
      const size_t i = positions ? size_t(positions[k] % result.size) : k;
      if (matches(result.data[i], expected.data[k], allowed.data[k]) || wrong++) continue;
      printf("%s[%lu] is %.17g, but JAX gives %.17g\n", name, static_cast<unsigned long>(i), number(result.data[i]),
             number(expected.data[k]));
    }
    compared_ += count;
    wrong_ += wrong;
  }

  template <class T>
  static double number(T x) {
    if constexpr (std::is_class_v<T>) return float(x);
    else return double(x);
  }

  template <class T>
  static bool matches(T got, T expected, double allowed) {
    if constexpr (std::is_class_v<T>) {
      return matches(float(got), float(expected), allowed);
    } else {
      if (got == expected || (got != got && expected != expected) || allowed == HUGE_VAL) return true;
      // Large integers that differ can be the same double.
      return allowed > 0 && ::fabs(double(got) - double(expected)) <= allowed;
    }
  }

  const char* path_;
  FILE* file_;
  unsigned long compared_ = 0, wrong_ = 0;
};

}  // namespace jt

#endif  // JAXTRANS_EXAMPLE_H
