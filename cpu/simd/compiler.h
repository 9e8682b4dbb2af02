// Compiler hints for the kernels, which need GCC or Clang.
#pragma once

#ifdef INT8_CHECKED  // builds that only test, and should compile quickly
#define INT8_INLINE inline
#define INT8_INLINE_LAMBDA
#define INT8_UNROLL
#else
#define INT8_INLINE inline __attribute__((always_inline))
#define INT8_INLINE_LAMBDA __attribute__((always_inline))
#define INT8_UNROLL _Pragma("GCC unroll 32")
#endif
#define INT8_NOINLINE __attribute__((noinline))
#define INT8_KEEP_LOOP _Pragma("GCC unroll 1")  // so that it is vectorised
#define INT8_PREFETCH(pointer) __builtin_prefetch(pointer, 0, 3)
#define INT8_PREFETCH_L2(pointer) __builtin_prefetch(pointer, 0, 2)
#define INT8_REREAD(pointer) asm volatile("" : "+r"(pointer))
