/* From rows of values to their scales and codes. */

#include "quantized.h"

bool coding_open(Coding *coding, PyObject *fields) {
    const char *name;
    if (!PyArg_Parse(fields, "(isy*)", &coding->bits, &name, &coding->centre)) {
        coding->centre.obj = NULL;
        return false;
    }
    int bits = coding->bits;
    coding->value_bytes = type_named(name, &coding->type);
    coding->values = (size_t)coding->centre.len / sizeof(float);
    if ((bits != 4 && bits != 6 && bits != 8) || !coding->value_bytes || !coding->values ||
        coding->centre.itemsize != sizeof(float)) {
        PyErr_SetString(PyExc_ValueError, "a coding has other bits, type or centre than it may");
        return false;
    }
    size_t rest = coding->values % GROUP;
    coding->stored_bytes = coding->values / GROUP * group_bytes(GROUP, bits);
    coding->stored_bytes += rest ? group_bytes(rest, bits) : 0;
    return true;
}

void coding_close(Coding *coding) { PyBuffer_Release(&coding->centre); }

/* Writes the scale for a group whose farthest value lies `reach` from its centre. */
INLINE float store_scale(char *to, float reach, int bits) {
    uint32_t scale = bits_of(reach / (float)((1 << (bits - 1)) - 1));
    scale = scale < LEAST_SCALE ? LEAST_SCALE : (scale + 0xFFFF) & 0xFFFF0000u;
    store_16(to, scale >> 16);
    return float_of(scale);
}

/* The groups of a row from value `first` on. */
static void quantize_rest(const Coding *coding, const char *row, size_t first, char *to) {
    int bits = coding->bits;
    for (; first < coding->values; first += GROUP) {
        size_t count = coding->values - first < GROUP ? coding->values - first : GROUP;
        float gaps[GROUP], reach = 0;
        for (size_t i = 0; i < count; i++) {
            gaps[i] = (float)value_at(row, first + i, coding->type) - centre_at(coding, first + i);
            if (fabsf(gaps[i]) > reach) reach = fabsf(gaps[i]);
        }
        float scale = store_scale(to, reach, bits), inverse = 1 / scale;
        to += SCALE_BYTES;
        uint32_t pending = 0;
        int held = 0;
        for (size_t i = 0; i < count; i++) {
            float code = rintf(gaps[i] * inverse);
            float value = centre_at(coding, first + i) + scale * code;
            if (coding->type == FLOAT16 && fabsf(value) >= HALF_OVERFLOW)
                code -= copysignf(1, code);
            pending |= ((uint32_t)(int32_t)code & ((1u << bits) - 1)) << held;
            if ((held += bits) >= 8) *to++ = (char)pending, pending >>= 8, held -= 8;
        }
        if (held) *to++ = (char)pending;
    }
}

#ifdef KERNELS_X86
INLINE WITH_AVX2 float largest(__m256 values) {
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(values), _mm256_extractf128_ps(values, 1));
    __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)));
}

INLINE WITH_AVX2 void store_codes(char *to, const __m256i codes[4], int bits) {
    __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(codes[0], codes[1]),
                                       _mm256_packs_epi32(codes[2], codes[3]));
    bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    if (bits == 8) {
        _mm256_storeu_si256((__m256i *)to, bytes);
        return;
    }
    /* Multiplying by powers of two joins neighbours: first pairs, and then fours. */
    bytes = _mm256_and_si256(bytes, _mm256_set1_epi8((char)((1 << bits) - 1)));
    __m256i pairs = _mm256_maddubs_epi16(bytes, _mm256_set1_epi16((short)(1 | 1 << (8 + bits))));
    __m256i fours = _mm256_madd_epi16(pairs, _mm256_set1_epi32(1 | 1 << (16 + 2 * bits)));
    __m128i used = bits == 4 ? _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 0, 0, 0, 0, 0, 0, 0, 0)
                             : _mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, 0, 0, 0, 0);
    __m256i joined = _mm256_shuffle_epi8(fours, _mm256_broadcastsi128_si256(used));
    memcpy(to, &joined, 2 * (size_t)bits);
    memcpy(to + 2 * bits, (const char *)&joined + 16, 2 * (size_t)bits);
}

INLINE WITH_AVX2 __m256 gaps_at(const char *row, const char *centres, size_t at, ValueType type) {
    return _mm256_sub_ps(load_8(row, at, type), load_8(centres, at, FLOAT32));
}

/* All the scales come first. A group's codes would otherwise wait for its two divisions. */
INLINE WITH_AVX2 void quantize_groups(const Coding *coding, const char *row, char *to, int bits,
                                      ValueType type) {
    const __m256 sign = _mm256_set1_ps(-0.0f), one = _mm256_set1_ps(1);
    const char *centres = coding->centre.buf;
    size_t groups = coding->values / GROUP, step = group_bytes(GROUP, bits);
    for (size_t group = 0; group < groups; group++) {
        __m256 reach = _mm256_setzero_ps();
        for (size_t i = 0; i < 4; i++) {
            __m256 gaps = gaps_at(row, centres, group * GROUP + 8 * i, type);
            reach = _mm256_max_ps(reach, _mm256_andnot_ps(sign, gaps));
        }
        store_scale(to + group * step, largest(reach), bits);
    }
    for (size_t group = 0; group < groups; group++, to += step) {
        float scale = float_of(load_16(to) << 16);
        __m256i codes[4];
        for (size_t i = 0; i < 4; i++) {
            size_t at = group * GROUP + 8 * i;
            __m256 code = _mm256_mul_ps(gaps_at(row, centres, at, type), _mm256_set1_ps(1 / scale));
            code = _mm256_round_ps(code, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
            if (type == FLOAT16) {
                __m256 centre = load_8(centres, at, FLOAT32);
                __m256 value = _mm256_fmadd_ps(_mm256_set1_ps(scale), code, centre);
                __m256 over = _mm256_cmp_ps(_mm256_andnot_ps(sign, value),
                                            _mm256_set1_ps(HALF_OVERFLOW), _CMP_GE_OQ);
                __m256 back = _mm256_or_ps(one, _mm256_and_ps(sign, code));
                code = _mm256_sub_ps(code, _mm256_and_ps(over, back));
            }
            codes[i] = _mm256_cvtps_epi32(code);
        }
        store_codes(to + SCALE_BYTES, codes, bits);
    }
    if (groups * GROUP < coding->values) quantize_rest(coding, row, groups * GROUP, to);
}

static WITH_AVX2 void quantize_with_avx2(const Coding *coding, const char *row, char *to) {
    FOR_CODING(coding, quantize_groups, coding, row, to)
}
#endif

static void quantize_row(const Coding *coding, const char *row, char *to) {
#ifdef KERNELS_X86
    if (coding->type != FLOAT64 && has_avx2()) {
        quantize_with_avx2(coding, row, to);
        return;
    }
#endif
    quantize_rest(coding, row, 0, to);
}

PyObject *kernel_quantize(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *fields, *rows_array, *out_array, *result = NULL;
    if (!PyArg_ParseTuple(arguments, "OOO", &fields, &rows_array, &out_array)) return NULL;
    Coding coding = {0};
    Table rows = {0}, out = {0};
    if (!coding_open(&coding, fields) || !table_open(&rows, rows_array, false) ||
        !table_open(&out, out_array, true))
        goto end;
    if (rows.rows != out.rows || rows.width != coding.values * coding.value_bytes ||
        out.width != coding.stored_bytes) {
        PyErr_SetString(PyExc_ValueError, "the rows and their coding differ in shape");
        goto end;
    }
    Py_BEGIN_ALLOW_THREADS
    for (size_t i = 0; i < rows.rows; i++)
        quantize_row(&coding, rows.data + i * rows.stride, out.data + i * out.stride);
    Py_END_ALLOW_THREADS
    result = Py_NewRef(Py_None);
end:
    table_close(&out);
    table_close(&rows);
    coding_close(&coding);
    return result;
}
