/* From Python's buffers to checked pointers and sizes. */

#include "kernels.h"

#include <string.h>

bool table_open(Table *table, PyObject *array, bool writable) {
    Py_buffer *view = &table->view;
    if (PyObject_GetBuffer(array, view, writable ? PyBUF_STRIDED : PyBUF_STRIDED_RO) < 0) {
        view->obj = NULL;
        return false;
    }
    if (view->ndim != 2 || view->itemsize != 1 || (view->shape[1] > 1 && view->strides[1] != 1) ||
        (view->shape[0] > 1 && view->strides[0] < view->shape[1])) {
        PyErr_SetString(PyExc_ValueError, "a table must be rows of bytes, one after another");
        return false;
    }
    table->data = view->buf;
    table->rows = (size_t)view->shape[0];
    table->width = (size_t)view->shape[1];
    table->stride = table->rows > 1 ? (size_t)view->strides[0] : table->width;
    return true;
}

void table_close(Table *table) { PyBuffer_Release(&table->view); }

static bool holds_int64(const Py_buffer *view) {
    const char *code = view->format + (view->format[0] == '=');
    return view->ndim == 1 && view->itemsize == 8 && (!strcmp(code, "l") || !strcmp(code, "q"));
}

int64_t *indices_copy(PyObject *array, uint64_t limit, size_t *count) {
    Py_buffer view;
    if (PyObject_GetBuffer(array, &view, PyBUF_RECORDS_RO) < 0) return NULL;
    int64_t *copy = NULL;
    if (!holds_int64(&view)) {
        PyErr_SetString(PyExc_ValueError, "indices must be a flat array of int64");
    } else if (!(copy = PyMem_Malloc((size_t)view.len))) {
        PyErr_NoMemory();
    } else {
        size_t length = *count = (size_t)view.shape[0];
        const char *next = view.buf;
        Py_ssize_t step = view.strides[0];
        bool outside = false;
        for (size_t i = 0; i < length; i++) {
            int64_t value;
            memcpy(&value, next + (Py_ssize_t)i * step, sizeof value);
            outside |= (uint64_t)value >= limit;
            copy[i] = value;
        }
        if (outside) {
            PyErr_Format(PyExc_IndexError, "an index is outside range(%llu)",
                         (unsigned long long)limit);
            PyMem_Free(copy);
            copy = NULL;
        }
    }
    PyBuffer_Release(&view);
    return copy;
}

size_t type_named(const char *name, ValueType *type) {
    static const char *const names[] = {"float16", "bfloat16", "float32", "float64"};
    static const size_t sizes[] = {2, 2, 4, 8};
    for (*type = FLOAT16; *type < FLOAT64 && strcmp(name, names[*type]);) ++*type;
    return strcmp(name, names[*type]) ? 0 : sizes[*type];
}
