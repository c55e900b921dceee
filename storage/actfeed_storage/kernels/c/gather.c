/* Copies scattered rows.
 *
 * A shuffled row is in no cache, and the processor cannot guess where the next one lies. So each
 * copy asks for a later row while it moves this one.
 */

#include "kernels.h"

#include <string.h>

#ifdef KERNELS_X86
#include <immintrin.h>
#endif

enum {
    LINE = 64,
    AHEAD_BYTES = 4096,   /* How far ahead of the copy its prefetches run. */
    MOST_AHEAD_ROWS = 32, /* More misses than the processor can have under way. */
    STREAM_FROM = 256,    /* In a narrower row, too few cache lines are written whole. */
};

/* One layer's part of a gather. Row `i` goes to row `places[i]` of `out`, or else to row `i`. */
typedef struct {
    const Table *table;
    const int64_t *sources, *places;
    size_t count, stride;
    char *out;
} Copy;

typedef void MoveRow(char *to, const char *from, const char *later, size_t width);

static inline __attribute__((always_inline)) void each_row(Copy copy, size_t width, MoveRow move) {
    const char *table = copy.table->data;
    size_t stride = copy.table->stride, ahead = (AHEAD_BYTES + width - 1) / width;
    if (ahead > MOST_AHEAD_ROWS) ahead = MOST_AHEAD_ROWS;
    for (size_t i = 0; i < copy.count; i++) {
        size_t later = i + ahead < copy.count ? i + ahead : i;
        move(copy.out + (copy.places ? (size_t)copy.places[i] : i) * copy.stride,
             table + (size_t)copy.sources[i] * stride, table + (size_t)copy.sources[later] * stride,
             width);
    }
}

static inline __attribute__((always_inline)) void move_plain(char *to, const char *from,
                                                             const char *later, size_t width) {
    size_t at = 0;
    for (; at + LINE <= width; at += LINE) {
        __builtin_prefetch(later + at, 0, 2);
        memcpy(to + at, from + at, LINE);
    }
    if (at < width) {
        __builtin_prefetch(later + at, 0, 2);
        memcpy(to + at, from + at, width - at);
    }
}

static void copy_plain(Copy copy) {
    /* With its width a constant, a column's value is one load and one store, not a call. */
    switch (copy.table->width) {
        case 0: break;
        case 1: each_row(copy, 1, move_plain); break;
        case 2: each_row(copy, 2, move_plain); break;
        case 4: each_row(copy, 4, move_plain); break;
        case 8: each_row(copy, 8, move_plain); break;
        default: each_row(copy, copy.table->width, move_plain);
    }
}

#ifdef KERNELS_X86
/* Stores that bypass the cache spare it the read of each line that they are about to replace. */
static inline __attribute__((always_inline, target("avx2"))) void move_streaming(char *to,
                                                                                 const char *from,
                                                                                 const char *later,
                                                                                 size_t width) {
    size_t at = -(uintptr_t)to % LINE;
    if (at) memcpy(to, from, at);
    for (; at + LINE <= width; at += LINE) {
        __builtin_prefetch(later + at, 0, 2);
        __m256i low = _mm256_loadu_si256((const __m256i *)(from + at));
        __m256i high = _mm256_loadu_si256((const __m256i *)(from + at + 32));
        _mm256_stream_si256((__m256i *)(to + at), low);
        _mm256_stream_si256((__m256i *)(to + at + 32), high);
    }
    if (at < width) memcpy(to + at, from + at, width - at);
}

static __attribute__((target("avx2"))) void copy_streaming(Copy copy) {
    each_row(copy, copy.table->width, move_streaming);
    _mm_sfence(); /* Such stores are not ordered with the message that announces them. */
}
#endif

static void copy_layers(const Stack *stack, size_t first, Copy copy, bool streaming) {
    for (size_t at = 0; at < stack->depth; at++) {
        copy.table = &stack->layers[at].table;
        copy.sources = stack->layers[at].sources + first;
        void (*run)(Copy) = copy_plain;
        if (streaming && copy.table->width >= STREAM_FROM) {
#ifdef KERNELS_X86
            if (__builtin_cpu_supports("avx2")) run = copy_streaming;
#endif
        }
        run(copy);
        copy.out += copy.table->width;
    }
}

void stack_copy(const Stack *stack, size_t first, size_t count, char *out) {
    copy_layers(stack, first, (Copy){.count = count, .stride = stack->width, .out = out}, false);
}

bool stack_open(Stack *stack, PyObject *layers) {
    *stack = (Stack){0};
    PyObject *pairs = PySequence_Tuple(layers);
    if (!pairs) return false;
    size_t depth = (size_t)PyTuple_Size(pairs);
    if (!depth) {
        PyErr_SetString(PyExc_ValueError, "a stack needs a layer");
    } else if (!(stack->layers = PyMem_Calloc(depth, sizeof(Layer)))) {
        PyErr_NoMemory();
    }
    while (stack->depth < depth && !PyErr_Occurred()) {
        PyObject *table, *sources, *pair = PyTuple_GetItem(pairs, (Py_ssize_t)stack->depth);
        Layer *layer = &stack->layers[stack->depth++];
        size_t rows;
        if (!PyArg_Parse(pair, "(OO)", &table, &sources) ||
            !table_open(&layer->table, table, false) ||
            !(layer->sources = indices_copy(sources, layer->table.rows, &rows)))
            break;
        if (stack->depth > 1 && rows != stack->rows)
            PyErr_SetString(PyExc_ValueError, "the layers of a stack differ in length");
        stack->rows = rows;
        stack->width += layer->table.width;
    }
    Py_DECREF(pairs);
    return !PyErr_Occurred();
}

void stack_close(Stack *stack) {
    for (size_t at = 0; at < stack->depth; at++) {
        table_close(&stack->layers[at].table);
        PyMem_Free(stack->layers[at].sources);
    }
    PyMem_Free(stack->layers);
    *stack = (Stack){0};
}

PyObject *kernel_gather(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *layers, *out_array, *places_array = Py_None, *result = NULL;
    int streaming = 0;
    if (!PyArg_ParseTuple(arguments, "OO|Op", &layers, &out_array, &places_array, &streaming))
        return NULL;
    Stack stack;
    Table out = {0};
    int64_t *places = NULL;
    if (!stack_open(&stack, layers) || !table_open(&out, out_array, true)) goto end;
    size_t count = out.rows;
    if (places_array != Py_None && !(places = indices_copy(places_array, out.rows, &count)))
        goto end;
    if (count != stack.rows || out.width != stack.width) {
        PyErr_SetString(PyExc_ValueError, "the rows and their places differ in shape");
        goto end;
    }
    Copy copy = {.places = places, .count = count, .stride = out.stride, .out = out.data};
    Py_BEGIN_ALLOW_THREADS
    copy_layers(&stack, 0, copy, streaming);
    Py_END_ALLOW_THREADS
    result = Py_NewRef(Py_None);
end:
    PyMem_Free(places);
    table_close(&out);
    stack_close(&stack);
    return result;
}
