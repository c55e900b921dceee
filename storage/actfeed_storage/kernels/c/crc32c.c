/* CRC-32C, with the processor's instruction for it where there is one. */

#include "kernels.h"

#include <string.h>

#if defined(KERNELS_X86)
#include <immintrin.h>
#define WITH_INSTRUCTION __attribute__((target("sse4.2")))
#define HAS_INSTRUCTION() __builtin_cpu_supports("sse4.2")
#define ADD_WORD(crc, word) (uint32_t)_mm_crc32_u64(crc, word)
#elif defined(__AARCH64EL__) && defined(__ARM_FEATURE_CRC32)
#include <arm_acle.h>
#define WITH_INSTRUCTION
#define HAS_INSTRUCTION() true
#define ADD_WORD __crc32cd
#elif defined(__AARCH64EL__) && defined(__linux__) && !defined(__clang__)
#include <arm_acle.h>
#include <sys/auxv.h>
#define WITH_INSTRUCTION __attribute__((target("+crc")))
#define HAS_INSTRUCTION() (getauxval(AT_HWCAP) & HWCAP_CRC32)
#define ADD_WORD __crc32cd
#endif

/* A checksum is a polynomial over GF(2), with the coefficient of x**0 in its top bit. */
#define POLYNOMIAL 0x82F63B78u
enum { STRIP = 4096 };

static uint32_t of_byte[8][256]; /* The checksum of a byte that 0 to 7 zero bytes follow. */
static uint32_t past_strip;      /* x ** (8 * STRIP) */

static uint32_t times_x(uint32_t value) { return value >> 1 ^ (-(value & 1) & POLYNOMIAL); }

__attribute__((constructor)) static void work_out_constants(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t value = byte;
        for (int zeros = 0; zeros < 8; zeros++) {
            for (int bit = 0; bit < 8; bit++) value = times_x(value);
            of_byte[zeros][byte] = value;
        }
    }
    past_strip = 1u << 31;
    for (int bit = 0; bit < 8 * STRIP; bit++) past_strip = times_x(past_strip);
}

static uint32_t add_by_table(uint32_t crc, const unsigned char *data, size_t size) {
    for (; size >= 8; size -= 8, data += 8) {
        uint32_t next = 0;
        for (int i = 0; i < 8; i++, crc >>= 8) next ^= of_byte[7 - i][(data[i] ^ crc) & 0xFF];
        crc = next;
    }
    for (; size; size--) crc = crc >> 8 ^ of_byte[0][(*data++ ^ crc) & 0xFF];
    return crc;
}

#ifdef ADD_WORD
static uint64_t word_at(const unsigned char *data) {
    uint64_t word;
    memcpy(&word, data, sizeof word);
    return word;
}

/* What `crc` becomes after a strip of zero bytes. */
static uint32_t skip_strip(uint32_t crc) {
    uint32_t product = 0, power = past_strip;
    for (; crc; crc <<= 1, power = times_x(power)) product ^= -(crc >> 31) & power;
    return product;
}

/* The instruction takes three cycles, and one can start in each. So three strips run abreast. */
WITH_INSTRUCTION static uint32_t add_by_instruction(uint32_t crc, const unsigned char *data,
                                                    size_t size) {
    for (; size >= 3 * STRIP; size -= 3 * STRIP, data += 3 * STRIP) {
        /* The processor's own prefetching stops at the end of each page. */
        const unsigned char *later = size >= 6 * STRIP ? data + 3 * STRIP : data;
        uint32_t second = 0, third = 0;
        for (size_t line = 0; line < STRIP; line += 64) {
            for (size_t strip = 0; strip < 3; strip++)
                __builtin_prefetch(later + strip * STRIP + line, 0, 2);
            for (size_t at = line; at < line + 64; at += 8) {
                crc = ADD_WORD(crc, word_at(data + at));
                second = ADD_WORD(second, word_at(data + STRIP + at));
                third = ADD_WORD(third, word_at(data + 2 * STRIP + at));
            }
        }
        crc = skip_strip(skip_strip(crc) ^ second) ^ third;
    }
    for (; size >= 8; size -= 8, data += 8) crc = ADD_WORD(crc, word_at(data));
    return add_by_table(crc, data, size);
}
#endif

uint32_t crc32c(const void *data, size_t size) {
#ifdef ADD_WORD
    if (HAS_INSTRUCTION()) return ~add_by_instruction(~0u, data, size);
#endif
    return ~add_by_table(~0u, data, size);
}
