// Chooses among a program's variants when it is loaded. variants.cmake compiles each with the features that are asked
// for here. A call that comes before the choice gets the baseline.
#ifndef JAXTRANS_DISPATCH_H
#define JAXTRANS_DISPATCH_H

namespace {

enum Variant : int { baseline = 0, avx2 = 1, avx512 = 2 };

__attribute__((used)) volatile Variant chosen asm("jaxtrans_variant") = baseline;

// These tests also ask whether the operating system saves the wide registers.
__attribute__((constructor(101))) void choose() {
  __builtin_cpu_init();
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                        __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512cd") &&
                          __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq");
  chosen = has_avx512 ? avx512 : has_avx2 ? avx2 : baseline;
}

}  // namespace

// Defines a function as a jump to its chosen variant. In assembly, it serves for any parameters, also edited ones.
#define JT_DISPATCH(binding, function)          \
  asm(".pushsection .text\n"                    \
      binding " " function "\n"                 \
      ".type " function ", @function\n"         \
      ".p2align 4\n" function ":\n"             \
      "  endbr64\n"                             \
      "  cmpl $1, jaxtrans_variant(%rip)\n"     \
      "  jg " function ".avx512@PLT\n"          \
      "  je " function ".avx2@PLT\n"            \
      "  jmp " function ".baseline@PLT\n"       \
      ".size " function ", . - " function "\n"  \
      ".popsection\n")

#endif  // JAXTRANS_DISPATCH_H
