/* From a row's scales and codes back to its values. */

#include "quantized.h"

/* These round to the nearest, and a tie to even, as NumPy and torch do. */

INLINE uint32_t to_bfloat16(float value) {
    uint32_t bits = bits_of(value);
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

INLINE uint32_t to_half(float value) {
    uint32_t size = bits_of(fabsf(value)), half;
    if (fabsf(value) < 0x1p-14f) { /* Floats just above 0.5 lie as far apart as such halves. */
        half = bits_of(fabsf(value) + 0.5f) - bits_of(0.5f);
    } else {
        half = (size - (112u << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
    }
    return (half < 0x7C00 ? half : 0x7C00) | (bits_of(value) >> 16 & 0x8000);
}

INLINE void store_value(char *row, size_t index, float value, ValueType type) {
    switch (type) {
        case FLOAT16: store_16(row + 2 * index, to_half(value)); break;
        case BFLOAT16: store_16(row + 2 * index, to_bfloat16(value)); break;
        case FLOAT32: memcpy(row + 4 * index, &value, 4); break;
        default: memcpy(row + 8 * index, &(double){value}, 8);
    }
}

/* The groups of a row from value `first` on. */
static void expand_rest(const Coding *coding, const char *from, size_t first, char *row) {
    int bits = coding->bits, top = 1 << (bits - 1);
    for (; first < coding->values; first += GROUP) {
        size_t count = coding->values - first < GROUP ? coding->values - first : GROUP;
        float scale = float_of(load_16(from) << 16);
        from += SCALE_BYTES;
        int pending = 0, held = 0;
        for (size_t i = first; i < first + count; i++, pending >>= bits, held -= bits) {
            if (held < bits) pending |= (uint8_t)*from++ << held, held += 8;
            int code = ((pending & (2 * top - 1)) ^ top) - top;
            store_value(row, i, centre_at(coding, i) + scale * (float)code, coding->type);
        }
    }
}

#ifdef KERNELS_X86
/* Eight codes, which take `bits` bytes. Each is moved to the top of a lane, and then down. */
INLINE WITH_AVX2 __m256i load_codes(const char *from, int bits) {
    if (bits == 8) return _mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)from));
    __m256i lanes, shifts;
    if (bits == 4) {
        int32_t word;
        memcpy(&word, from, sizeof word);
        lanes = _mm256_set1_epi32(word);
        shifts = _mm256_setr_epi32(28, 24, 20, 16, 12, 8, 4, 0);
    } else {
        int64_t word;
        memcpy(&word, from - 2, sizeof word); /* A scale lies before it, and maybe nothing after. */
        __m256i halves = _mm256_setr_m128i(_mm_set1_epi32(0x04030201), _mm_set1_epi32(0x07060504));
        lanes = _mm256_shuffle_epi8(_mm256_set1_epi64x(word), halves);
        shifts = _mm256_setr_epi32(18, 12, 6, 0, 18, 12, 6, 0);
    }
    return _mm256_srai_epi32(_mm256_sllv_epi32(lanes, shifts), 32 - bits);
}

INLINE WITH_AVX2 __m256i to_bfloat16s(__m256 values) {
    __m256i bits = _mm256_castps_si256(values);
    __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    __m256i bias = _mm256_add_epi32(odd, _mm256_set1_epi32(0x7FFF));
    return _mm256_srli_epi32(_mm256_add_epi32(bits, bias), 16);
}

INLINE WITH_AVX2 __m256i narrowed(__m256 low, __m256 high, ValueType type) {
    if (type == BFLOAT16)
        return _mm256_permute4x64_epi64(_mm256_packus_epi32(to_bfloat16s(low), to_bfloat16s(high)),
                                        _MM_SHUFFLE(3, 1, 2, 0));
    return _mm256_setr_m128i(_mm256_cvtps_ph(low, _MM_FROUND_TO_NEAREST_INT),
                             _mm256_cvtps_ph(high, _MM_FROUND_TO_NEAREST_INT));
}

INLINE WITH_AVX2 void expand_groups(const Coding *coding, const char *from, const char *later,
                                    char *row, bool streaming, int bits, ValueType type) {
    const char *centres = coding->centre.buf;
    size_t first = 0, values = coding->values, step = group_bytes(GROUP, bits);
    char *to = row;
    for (; first + GROUP <= values; first += GROUP, from += step, later += step) {
        __builtin_prefetch(later, 0, 2);
        __m256 scale = _mm256_castsi256_ps(_mm256_set1_epi32((int)(load_16(from) << 16))), eight[4];
        for (size_t i = 0; i < 4; i++) {
            __m256i codes = load_codes(from + SCALE_BYTES + i * (size_t)bits, bits);
            __m256 centre = _mm256_loadu_ps((const float *)(centres + 4 * (first + 8 * i)));
            eight[i] = _mm256_fmadd_ps(scale, _mm256_cvtepi32_ps(codes), centre);
        }
        for (size_t i = 0; i < 4; i += type == FLOAT32 ? 1 : 2, to += sizeof(__m256i)) {
            __m256i bytes = type == FLOAT32 ? _mm256_castps_si256(eight[i])
                                            : narrowed(eight[i], eight[i + 1], type);
            if (streaming) {
                _mm256_stream_si256((__m256i *)to, bytes);
            } else {
                _mm256_storeu_si256((__m256i *)to, bytes);
            }
        }
    }
    __builtin_prefetch(later - 1, 0, 2);
    if (first < values) expand_rest(coding, from, first, row);
}

static WITH_AVX2 void expand_with_avx2(const Coding *coding, const char *from, const char *later,
                                       char *row, bool streaming) {
    FOR_CODING(coding, expand_groups, coding, from, later, row, streaming);
}

INLINE WITH_AVX512 __m256i narrowed_16(__m512 values, ValueType type) {
    if (type == FLOAT16) return _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
    __m512i bits = _mm512_castps_si512(values);
    __m512i odd = _mm512_and_si512(_mm512_srli_epi32(bits, 16), _mm512_set1_epi32(1));
    __m512i bias = _mm512_add_epi32(odd, _mm512_set1_epi32(0x7FFF));
    return _mm512_cvtepi32_epi16(_mm512_srli_epi32(_mm512_add_epi32(bits, bias), 16));
}

INLINE WITH_AVX512 void stream_groups(const Coding *coding, const char *from, const char *later,
                                      char *to, ValueType type) {
    const float *centres = coding->centre.buf, *end = centres + coding->values;
    size_t step = group_bytes(GROUP, 8);
    for (; centres < end; centres += GROUP, from += step, later += step) {
        __builtin_prefetch(later, 0, 2);
        __m512 scale = _mm512_set1_ps(float_of(load_16(from) << 16));
        for (size_t i = 0; i < GROUP; i += 16, to += sizeof(__m256i)) {
            __m128i bytes = _mm_loadu_si128((const __m128i *)(from + SCALE_BYTES + i));
            __m512 codes = _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(bytes));
            __m512 values = _mm512_fmadd_ps(scale, codes, _mm512_loadu_ps(centres + i));
            _mm256_stream_si256((__m256i *)to, narrowed_16(values, type));
        }
    }
    __builtin_prefetch(later - 1, 0, 2);
}

/* From 8 bits to 16, in whole cache lines, which are whole groups. With AVX2 alone the arithmetic
 * takes longer than the memory does. */
static WITH_AVX512 void stream_with_avx512(const Coding *coding, const char *from,
                                           const char *later, char *row) {
    if (coding->type == FLOAT16) {
        stream_groups(coding, from, later, row, FLOAT16);
    } else {
        stream_groups(coding, from, later, row, BFLOAT16);
    }
}
#endif

void expand_row(const Coding *coding, const char *from, const char *later, char *row,
                bool streaming) {
#ifdef KERNELS_X86
    if (streaming && coding->bits == 8 && coding->value_bytes == 2 &&
        __builtin_cpu_supports("avx512f")) {
        stream_with_avx512(coding, from, later, row);
        return;
    }
    if (coding->type != FLOAT64 && has_avx2()) {
        expand_with_avx2(coding, from, later, row, streaming);
        return;
    }
#endif
    (void)streaming;
    __builtin_prefetch(later, 0, 2);
    expand_rest(coding, from, 0, row);
}
