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
    PAGE = 4096,
    ABREAST = 4,
    NARROW_AHEAD = 32, /* More misses than the processor can have under way. */
};

/* One layer's part of a gather. Row `i` goes to row `places[i]` of `out`, or else to row `i`. */
typedef struct {
    const char *table;
    char *out;
    const int64_t *sources, *places;
    size_t count, width, table_stride, out_stride;
} Copy;

/* A row past the end stands for the last, so that a prefetch can always look ahead. */
static inline const char *source(Copy copy, size_t i) {
    size_t row = (size_t)copy.sources[i < copy.count ? i : copy.count - 1];
    return copy.table + row * copy.table_stride;
}

static inline char *target(Copy copy, size_t i) {
    return copy.out + (copy.places ? (size_t)copy.places[i] : i) * copy.out_stride;
}

INLINE void one_by_one(Copy copy, size_t first, size_t width) {
    for (size_t i = first; i < copy.count; i++) {
        __builtin_prefetch(source(copy, i + NARROW_AHEAD), 0, 2);
        memcpy(target(copy, i), source(copy, i), width);
    }
}

/* Several rows go abreast, since each has its own page to wait for. A row must fill a line. */
INLINE void abreast(Copy copy, size_t rows, void move_line(char *to, const char *from)) {
    size_t i = 0, last = copy.width - LINE;
    for (; i + rows <= copy.count; i += rows) {
        const char *from[ABREAST], *later[ABREAST];
        char *to[ABREAST];
        for (size_t row = 0; row < rows; row++) {
            from[row] = source(copy, i + row);
            later[row] = source(copy, i + row + rows);
            to[row] = target(copy, i + row);
        }
        for (size_t next = 0; next < copy.width; next += LINE) {
            size_t at = next < last ? next : last; /* The last line may overlap the one before. */
            for (size_t row = 0; row < rows; row++) {
                __builtin_prefetch(later[row] + at, 0, 2);
                move_line(to[row] + at, from[row] + at);
            }
        }
    }
    one_by_one(copy, i, copy.width);
}

INLINE void store_line(char *to, const char *from) { memcpy(to, from, LINE); }

#ifdef KERNELS_X86
/* Stores that bypass the cache spare it the read of each line that they replace. */
INLINE __attribute__((target("avx2"))) void stream_line(char *to, const char *from) {
    __m256i low = _mm256_loadu_si256((const __m256i *)from);
    __m256i high = _mm256_loadu_si256((const __m256i *)from + 1);
    _mm256_stream_si256((__m256i *)to, low);
    _mm256_stream_si256((__m256i *)to + 1, high);
}

static __attribute__((target("avx2"))) void stream_with_avx2(Copy copy) {
    /* Four streams to the same place in their pages halve the speed of AMD's processors. */
    if (copy.out_stride % PAGE) {
        abreast(copy, ABREAST, stream_line);
    } else {
        abreast(copy, 2, stream_line);
    }
    _mm_sfence(); /* Such stores are not ordered with the message that announces them. */
}
#endif

/* Streaming pays only if it writes each cache line whole. */
static bool fills_lines(Copy copy) {
    return ((uintptr_t)copy.out | copy.out_stride | copy.width) % LINE == 0;
}

static void copy_expanded(Copy copy, const Coding *coding, bool streaming) {
    size_t ahead = 1 + PAGE / coding->stored_bytes;
    streaming = streaming && fills_lines(copy);
    for (size_t i = 0; i < copy.count; i++)
        expand_row(coding, source(copy, i), source(copy, i + ahead), target(copy, i), streaming);
#ifdef KERNELS_X86
    if (streaming) _mm_sfence();
#endif
}

static void copy_wide(Copy copy, bool streaming) {
    if (streaming && fills_lines(copy)) {
#ifdef KERNELS_X86
        if (__builtin_cpu_supports("avx2")) {
            stream_with_avx2(copy);
            return;
        }
#endif
    }
    abreast(copy, ABREAST, store_line);
}

static void copy_narrow(Copy copy) {
    /* With its width a constant, a column's value is one load and one store, not a call. */
    switch (copy.width) {
        case 0: break;
        case 1: one_by_one(copy, 0, 1); break;
        case 2: one_by_one(copy, 0, 2); break;
        case 4: one_by_one(copy, 0, 4); break;
        case 8: one_by_one(copy, 0, 8); break;
        default: one_by_one(copy, 0, copy.width);
    }
}

static void copy_layers(const Stack *stack, size_t first, Copy copy, bool streaming) {
    for (size_t at = 0; at < stack->depth; at++, copy.out += copy.width) {
        const Layer *layer = &stack->layers[at];
        copy.table = layer->table.data;
        copy.table_stride = layer->table.stride;
        copy.width = layer->width;
        copy.sources = layer->sources + first;
        if (layer->coding.bits) {
            copy_expanded(copy, &layer->coding, streaming);
        } else if (copy.width < LINE) {
            copy_narrow(copy);
        } else {
            copy_wide(copy, streaming);
        }
    }
}

void stack_copy(const Stack *stack, size_t first, size_t count, char *out) {
    copy_layers(stack, first, (Copy){.count = count, .out_stride = stack->width, .out = out},
                false);
}

static bool layer_open(Layer *layer, PyObject *fields, size_t *rows) {
    PyObject *table, *sources, *coding;
    if (!PyArg_Parse(fields, "(OOO)", &table, &sources, &coding) ||
        !table_open(&layer->table, table, false) ||
        !(layer->sources = indices_copy(sources, layer->table.rows, rows)))
        return false;
    layer->width = layer->table.width;
    if (coding == Py_None) return true;
    if (!coding_open(&layer->coding, coding)) return false;
    layer->width = layer->coding.values * layer->coding.value_bytes;
    if (layer->table.width == layer->coding.stored_bytes) return true;
    PyErr_SetString(PyExc_ValueError, "the rows and their coding differ in shape");
    return false;
}

bool stack_open(Stack *stack, PyObject *layers) {
    *stack = (Stack){0};
    PyObject *each = PySequence_Tuple(layers);
    if (!each) return false;
    size_t depth = (size_t)PyTuple_Size(each);
    if (!depth) {
        PyErr_SetString(PyExc_ValueError, "a stack needs a layer");
    } else if (!(stack->layers = PyMem_Calloc(depth, sizeof(Layer)))) {
        PyErr_NoMemory();
    }
    while (stack->depth < depth && !PyErr_Occurred()) {
        PyObject *fields = PyTuple_GetItem(each, (Py_ssize_t)stack->depth);
        Layer *layer = &stack->layers[stack->depth++];
        size_t rows;
        if (!layer_open(layer, fields, &rows)) break;
        if (stack->depth > 1 && rows != stack->rows)
            PyErr_SetString(PyExc_ValueError, "the layers of a stack differ in length");
        stack->rows = rows;
        stack->width += layer->width;
    }
    Py_DECREF(each);
    return !PyErr_Occurred();
}

void stack_close(Stack *stack) {
    for (size_t at = 0; at < stack->depth; at++) {
        table_close(&stack->layers[at].table);
        PyMem_Free(stack->layers[at].sources);
        coding_close(&stack->layers[at].coding);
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
    Copy copy = {.places = places, .count = count, .out_stride = out.stride, .out = out.data};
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
