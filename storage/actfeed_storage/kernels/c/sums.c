/* The sums from which an array's moments are worked out. */

#include "values.h"

typedef double __attribute__((aligned(1), may_alias)) F64;

/* One vector of a row, and its columns of the totals. */
typedef struct {
    const char *values;
    const F64 *origin;
    F64 *sums, *squares;
    size_t count;
} Stretch;

/* Each returns the sum of the squares of the values that it added. */

static double add_rest(Stretch part, size_t first, ValueType type) {
    double length = 0;
    for (size_t i = first; i < part.count; i++) {
        double value = value_at(part.values, i, type), gap = value - part.origin[i];
        length += value * value;
        part.sums[i] += gap;
        part.squares[i] += gap * gap;
    }
    return length;
}

#ifdef KERNELS_X86
INLINE WITH_AVX2 __m256d add_4(Stretch part, size_t i, __m128 four, __m256d lengths) {
    double *sums = (double *)part.sums + i, *squares = (double *)part.squares + i;
    __m256d values = _mm256_cvtps_pd(four);
    __m256d gaps = _mm256_sub_pd(values, _mm256_loadu_pd((const double *)part.origin + i));
    _mm256_storeu_pd(sums, _mm256_add_pd(_mm256_loadu_pd(sums), gaps));
    _mm256_storeu_pd(squares, _mm256_fmadd_pd(gaps, gaps, _mm256_loadu_pd(squares)));
    return _mm256_fmadd_pd(values, values, lengths);
}

INLINE WITH_AVX2 void add_eights(Stretch part, double *length, ValueType type) {
    __m256d low = _mm256_setzero_pd(), high = low;
    size_t i = 0;
    for (; i + 8 <= part.count; i += 8) {
        __m256 eight = load_8(part.values, i, type);
        low = add_4(part, i, _mm256_castps256_ps128(eight), low);
        high = add_4(part, i + 4, _mm256_extractf128_ps(eight, 1), high);
    }
    low = _mm256_add_pd(low, high);
    *length = low[0] + low[1] + low[2] + low[3];
    if (i < part.count) *length += add_rest(part, i, type);
}

static WITH_AVX2 double add_with_avx2(Stretch part, ValueType type) {
    double length;
    FOR_TYPE(type, add_eights, part, &length)
    return length;
}
#endif

static double add(Stretch part, ValueType type) {
#ifdef KERNELS_X86
    if (type != FLOAT64 && has_avx2()) return add_with_avx2(part, type);
#endif
    return add_rest(part, 0, type);
}

PyObject *kernel_sum_rows(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *name;
    PyObject *rows_array, *totals_array, *lengths_array, *result = NULL;
    if (!PyArg_ParseTuple(arguments, "sOOO", &name, &rows_array, &totals_array, &lengths_array))
        return NULL;
    Table rows = {0}, totals = {0}, lengths = {0};
    if (!table_open(&rows, rows_array, false) || !table_open(&totals, totals_array, true) ||
        !table_open(&lengths, lengths_array, true))
        goto end;
    ValueType type;
    size_t size = type_named(name, &type);
    size_t values = totals.width / sizeof(double), vectors = lengths.width / sizeof(double);
    if (!size || totals.rows != 3 || rows.width != values * size || lengths.rows != rows.rows ||
        !vectors || values % vectors) {
        PyErr_SetString(PyExc_ValueError, "the rows and their sums differ in type or shape");
        goto end;
    }
    size_t count = values / vectors;
    Py_BEGIN_ALLOW_THREADS
    for (size_t row = 0; row < rows.rows; row++) {
        F64 *length = (F64 *)(lengths.data + row * lengths.stride);
        for (size_t first = 0; first < values; first += count) {
            char *column = totals.data + first * sizeof(double);
            Stretch part = {.values = rows.data + row * rows.stride + first * size,
                            .origin = (F64 *)column,
                            .sums = (F64 *)(column + totals.stride),
                            .squares = (F64 *)(column + 2 * totals.stride),
                            .count = count};
            *length++ = add(part, type);
        }
    }
    Py_END_ALLOW_THREADS
    result = Py_NewRef(Py_None);
end:
    table_close(&lengths);
    table_close(&totals);
    table_close(&rows);
    return result;
}
