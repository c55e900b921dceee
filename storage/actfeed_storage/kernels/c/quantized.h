/* The layout of a quantised row, and its values one group at a time in portable C. */
#ifndef ACTFEED_QUANTIZED_H
#define ACTFEED_QUANTIZED_H

#include "kernels.h"

#include <math.h>
#include <string.h>

#ifdef KERNELS_X86
#include <immintrin.h>
#define WITH_AVX2 __attribute__((target("avx2,fma,f16c")))

/* Every processor with the first two has F16C, for which older compilers cannot ask. */
static inline bool has_avx2(void) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}
#endif

enum { GROUP = 32, SCALE_BYTES = 2, LEAST_SCALE = 27 << 23 /* The bits of 2**-100. */ };

#define HALF_OVERFLOW 65520.0f /* The least number that float16 rounds to infinity. */

INLINE size_t group_bytes(size_t values, int bits) {
    return SCALE_BYTES + (values * (size_t)bits + 7) / 8;
}

INLINE uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

INLINE float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE uint32_t load_16(const char *from) {
    uint16_t bits;
    memcpy(&bits, from, sizeof bits);
    return bits;
}

INLINE void store_16(char *to, uint32_t bits) { memcpy(to, &(uint16_t){(uint16_t)bits}, 2); }

INLINE float centre_at(const Coding *coding, size_t index) {
    float centre;
    memcpy(&centre, (const char *)coding->centre.buf + index * sizeof centre, sizeof centre);
    return centre;
}

/* Calls `loop(arguments, bits, type)` with the last two as constants, so that each pair has its
 * own code. */
#define FOR_TYPE(type, loop, ...)                          \
    switch (type) {                                        \
        case FLOAT16: loop(__VA_ARGS__, FLOAT16); break;   \
        case BFLOAT16: loop(__VA_ARGS__, BFLOAT16); break; \
        default: loop(__VA_ARGS__, FLOAT32);               \
    }
#define FOR_CODING(coding, loop, ...)                                 \
    switch ((coding)->bits) {                                         \
        case 4: FOR_TYPE((coding)->type, loop, __VA_ARGS__, 4) break; \
        case 6: FOR_TYPE((coding)->type, loop, __VA_ARGS__, 6) break; \
        default: FOR_TYPE((coding)->type, loop, __VA_ARGS__, 8)       \
    }

#endif
