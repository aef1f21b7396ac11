// Elementary functions of float and double that vectorize, and are right over the whole range.
//
// Special cases are selected last, from values that are already computed: in a SIMD loop that is a blend, and in scalar
// code a predictable branch that adds no latency. A product that must be exact has short factors, so no result depends
// on whether the compiler fuses a * b + c.
#ifndef JAXTRANS_MATH_H
#define JAXTRANS_MATH_H

#include "jaxtrans/exponential.h"
#include "jaxtrans/floating.h"
#include "jaxtrans/trigonometric.h"

#endif  // JAXTRANS_MATH_H
