/* The layout of a quantised row, and its values one group at a time in portable C. */
#ifndef ACTFEED_QUANTIZED_H
#define ACTFEED_QUANTIZED_H

#include "values.h"

enum { GROUP = 32, SCALE_BYTES = 2, LEAST_SCALE = 27 << 23 /* The bits of 2**-100. */ };

#define HALF_OVERFLOW 65520.0f /* The least number that float16 rounds to infinity. */

INLINE size_t group_bytes(size_t values, int bits) {
    return SCALE_BYTES + (values * (size_t)bits + 7) / 8;
}

INLINE float centre_at(const Coding *coding, size_t index) {
    float centre;
    memcpy(&centre, (const char *)coding->centre.buf + index * sizeof centre, sizeof centre);
    return centre;
}

/* Calls `loop(arguments, bits, type)` with the last two as constants, so that each pair has its
 * own code. */
#define FOR_CODING(coding, loop, ...)                                 \
    switch ((coding)->bits) {                                         \
        case 4: FOR_TYPE((coding)->type, loop, __VA_ARGS__, 4) break; \
        case 6: FOR_TYPE((coding)->type, loop, __VA_ARGS__, 6) break; \
        default: FOR_TYPE((coding)->type, loop, __VA_ARGS__, 8)       \
    }

#endif
