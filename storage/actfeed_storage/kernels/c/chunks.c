/* Which chunks hold some rows. */

#include "vectors.h"

/* Sets a bit for each chunk, so that a row's place is the number of set bits before its chunk's.
 * Returns how many chunks there are, or -1 if a row lies outside the span. */
static int64_t place(Vector ids, uint64_t size, uint64_t first, size_t span, uint64_t *words,
                     uint32_t *before, Vector chunks, U32 *places) {
    int shift = size & (size - 1) ? -1 : __builtin_ctzll(size);
    for (size_t i = 0; i < ids.count; i++) {
        uint64_t id = ((U64 *)ids.data)[i], offset = (shift < 0 ? id / size : id >> shift) - first;
        if (offset >= span) return -1;
        words[offset >> 6] |= (uint64_t)1 << (offset & 63);
        places[i] = (uint32_t)offset;
    }
    uint32_t found = 0;
    for (size_t word = 0; word <= span >> 6; word++) {
        before[word] = found;
        for (uint64_t left = words[word]; left; left &= left - 1)
            ((U64 *)chunks.data)[found++] = first + 64 * word + (uint64_t)__builtin_ctzll(left);
    }
    for (size_t i = 0; i < ids.count; i++) {
        size_t offset = places[i], word = Py_MIN(offset, span) >> 6;
        places[i] = before[word] + (uint32_t)bits_below(words[word], offset);
    }
    return found;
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
    found = place(ids, (uint64_t)size, (uint64_t)first, (size_t)span, words, before, chunks,
                  places.data);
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
