/* What the kernels of the order share: flat arrays of integers, and counting bits. */
#ifndef ACTFEED_VECTORS_H
#define ACTFEED_VECTORS_H

#include "kernels.h"

#include <string.h>

#define EACH_BYTE 0x0101010101010101u

/* An array may start at any byte, as one that is a view of a message does. */
typedef uint64_t __attribute__((aligned(1), may_alias)) U64;
typedef uint32_t __attribute__((aligned(1), may_alias)) U32;

typedef struct {
    Py_buffer view;
    void *data;
    size_t count;
} Vector;

static inline bool refuse(const char *reason) {
    PyErr_SetString(PyExc_ValueError, reason);
    return false;
}

static inline bool vector_open(Vector *vector, PyObject *array, Py_ssize_t size, bool writable) {
    Py_buffer *view = &vector->view;
    int flags = PyBUF_C_CONTIGUOUS | PyBUF_FORMAT | (writable ? PyBUF_WRITABLE : 0);
    if (PyObject_GetBuffer(array, view, flags) < 0) {
        view->obj = NULL;
        return false;
    }
    const char *code = view->format + (view->format[0] == '=');
    if (view->ndim != 1 || view->itemsize != size || !strchr("ilqILQ", code[0]))
        return refuse("a vector must be a flat array of integers of the kernel's own size");
    vector->data = view->buf;
    vector->count = (size_t)view->shape[0];
    return true;
}

/* Also of a zeroed vector, and of one that failed to open. */
static inline void vector_close(Vector *vector) { PyBuffer_Release(&vector->view); }

static inline bool same_length(size_t one, size_t other) {
    return one == other || refuse("the arrays differ in length");
}

static inline PyObject *none_unless_raised(void) {
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

/* Each byte becomes the number of set bits in it and in those below it. */
static inline uint64_t running_counts(uint64_t word) {
    word -= word >> 1 & 0x5555555555555555u;
    word = (word & 0x3333333333333333u) + (word >> 2 & 0x3333333333333333u);
    return ((word + (word >> 4)) & 0x0F0F0F0F0F0F0F0Fu) * EACH_BYTE;
}

/* Without the instruction for it, `__builtin_popcountll` is a slower call into a library. */
static inline uint32_t count_bits(uint64_t word) { return (uint32_t)(running_counts(word) >> 56); }

/* The bits of `word` below bit `bit % 64`. */
static inline uint64_t bits_below(uint64_t word, size_t bit) {
    return word & (((uint64_t)1 << (bit & 63)) - 1);
}

#endif
