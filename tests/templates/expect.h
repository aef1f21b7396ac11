// Counts failed expectations, and compares floats exactly.
#ifndef JAXTRANS_TESTS_EXPECT_H
#define JAXTRANS_TESTS_EXPECT_H

#include <cmath>
#include <cstdio>

inline int failed_expectations = 0;

inline void expect(bool holds, const char* text, const char* function, int line) {
  if (!holds && ++failed_expectations <= 40) std::printf("FAILED line %d, %s: %s\n", line, function, text);
}

#define EXPECT(...) expect((__VA_ARGS__), #__VA_ARGS__, __PRETTY_FUNCTION__, __LINE__)

// Tells -0 from +0, and takes all NaNs as one.
template <class T>
bool identical(T a, T b) {
  return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b);
}

inline int exit_status() { return failed_expectations != 0; }

#endif  // JAXTRANS_TESTS_EXPECT_H
