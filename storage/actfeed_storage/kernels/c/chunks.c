/* Which chunks hold some rows. */

#include "vectors.h"

typedef struct {
    Vector ids, chunks, places;
    uint64_t size, first, span, *words;
    uint32_t *before;
} Placing;

/* Sets a bit for each chunk, so that a row's place is the number of set bits before its chunk's.
 * Returns how many chunks there are, or -1 if a row lies outside the span. */
static inline __attribute__((always_inline)) int64_t place(Placing in, bool has_popcount) {
    U64 *ids = in.ids.data, *chunks = in.chunks.data;
    U32 *places = in.places.data;
    int shift = in.size & (in.size - 1) ? -1 : __builtin_ctzll(in.size);
    for (size_t i = 0; i < in.ids.count; i++) {
        uint64_t offset = (shift < 0 ? ids[i] / in.size : ids[i] >> shift) - in.first;
        if (offset >= in.span) return -1;
        in.words[offset >> 6] |= (uint64_t)1 << (offset & 63);
        places[i] = (uint32_t)offset;
    }
    uint32_t found = 0;
    for (size_t word = 0; word <= in.span >> 6; word++) {
        in.before[word] = found;
        for (uint64_t left = in.words[word]; left; left &= left - 1)
            chunks[found++] = in.first + 64 * word + (uint64_t)__builtin_ctzll(left);
    }
    for (size_t i = 0; i < in.ids.count; i++) {
        size_t offset = places[i], word = Py_MIN(offset, in.span) >> 6;
        uint64_t below = bits_below(in.words[word], offset);
        places[i] = in.before[word] +
                    (has_popcount ? (uint32_t)__builtin_popcountll(below) : count_bits(below));
    }
    return found;
}

#ifdef KERNELS_X86
__attribute__((target("popcnt,bmi,bmi2"))) static int64_t place_with_bmi2(Placing in) {
    return place(in, true);
}
#endif

static int64_t place_fastest(Placing in) {
#ifdef KERNELS_X86
    if (__builtin_cpu_supports("bmi2")) return place_with_bmi2(in);
#endif
    return place(in, false);
}

PyObject *kernel_place_rows(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *ids_array, *chunks_array, *places_array;
    long long size, first, span;
    if (!PyArg_ParseTuple(arguments, "OLLLOO", &ids_array, &size, &first, &span, &chunks_array,
                          &places_array))
        return NULL;
    Vector ids = {0}, chunks = {0}, places = {0};
    uint64_t *words = NULL;
    uint32_t *before = NULL;
    int64_t found = 0;
    if (size < 1 || first < 0 || span < 0 || span > INT32_MAX) {
        refuse("a chunk needs a row, and a span must fit 31 bits");
        goto end;
    }
    size_t length = (size_t)span / 64 + 1;
    if (!vector_open(&ids, ids_array, 8, false) || !vector_open(&chunks, chunks_array, 8, true) ||
        !vector_open(&places, places_array, 4, true) || !same_length(ids.count, places.count) ||
        !same_length(chunks.count, Py_MIN(ids.count, (size_t)span)))
        goto end;
    if (!(words = PyMem_Calloc(length, 8)) || !(before = PyMem_Malloc(4 * length))) {
        PyErr_NoMemory();
        goto end;
    }
    Py_BEGIN_ALLOW_THREADS
    found = place_fastest((Placing){ids, chunks, places, (uint64_t)size, (uint64_t)first,
                                    (uint64_t)span, words, before});
    Py_END_ALLOW_THREADS
    if (found < 0) PyErr_Format(PyExc_IndexError, "an index is outside range(%lld)", span);
end:
    PyMem_Free(words);
    PyMem_Free(before);
    vector_close(&ids);
    vector_close(&chunks);
    vector_close(&places);
    return PyErr_Occurred() ? NULL : PyLong_FromLongLong(found);
}
