/* Reads the floating-point types, one value at a time or eight. */
#ifndef ACTFEED_VALUES_H
#define ACTFEED_VALUES_H

#include "kernels.h"

#include <math.h>
#include <string.h>

#ifdef KERNELS_X86
#include <immintrin.h>
#define WITH_AVX2 __attribute__((target("avx2,fma,f16c")))
#define WITH_AVX512 __attribute__((target("avx512f")))

/* Every processor with the first two has F16C, for which older compilers cannot ask. */
static inline bool has_avx2(void) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}
#endif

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

/* It makes no subnormal float, which a processor may be set to flush. */
INLINE float from_half(uint32_t half) {
    uint32_t size = half & 0x7FFF, bias = size < 0x7C00 ? 112u : 224u; /* Or else not finite. */
    float value = size < 0x400 ? (float)size * 0x1p-24f : float_of((size << 13) + (bias << 23));
    return half & 0x8000 ? -value : value;
}

INLINE double value_at(const char *row, size_t index, ValueType type) {
    if (type == FLOAT16) return from_half(load_16(row + 2 * index));
    if (type == BFLOAT16) return float_of(load_16(row + 2 * index) << 16);
    float single;
    double twice;
    if (type == FLOAT32) return memcpy(&single, row + 4 * index, 4), single;
    return memcpy(&twice, row + 8 * index, 8), twice;
}

#ifdef KERNELS_X86
INLINE WITH_AVX2 __m256 load_8(const char *row, size_t index, ValueType type) {
    if (type == FLOAT32) return _mm256_loadu_ps((const float *)(row + 4 * index));
    __m128i halves = _mm_loadu_si128((const __m128i *)(row + 2 * index));
    if (type == FLOAT16) return _mm256_cvtph_ps(halves);
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}
#endif

/* Calls `loop(arguments, type)` with the type as a constant, so that each has its own code. */
#define FOR_TYPE(type, loop, ...)                          \
    switch (type) {                                        \
        case FLOAT16: loop(__VA_ARGS__, FLOAT16); break;   \
        case BFLOAT16: loop(__VA_ARGS__, BFLOAT16); break; \
        default: loop(__VA_ARGS__, FLOAT32);               \
    }

#endif
