/* What the kernels share. `_native.pyi` has their signatures, and `reference/` their meaning.
 *
 * Each kernel checks its arguments while it holds the GIL, and copies any indices that it will
 * follow, because another thread could change them afterwards. Only then does it release the GIL.
 * Arrays as long as a whole window are not copied: their values are bounded where they are used.
 */
#ifndef ACTFEED_KERNELS_H
#define ACTFEED_KERNELS_H

#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <time.h>

#if defined(__x86_64__) && !defined(ACTFEED_PORTABLE)
#define KERNELS_X86 1
#endif

#define INLINE static inline __attribute__((always_inline))

static inline double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

/* arguments.c: each returns false or NULL with an exception set. */

/* A `[rows, width]` array of bytes, whose rows may lie apart. */
typedef struct {
    Py_buffer view;
    char *data;
    size_t rows, width, stride;
} Table;

bool table_open(Table *table, PyObject *array, bool writable);
void table_close(Table *table); /* Also of a zeroed table, and of one that failed to open. */

/* A copy of a flat int64 array, each of whose values is in `range(limit)`. Use PyMem_Free. */
int64_t *indices_copy(PyObject *array, uint64_t limit, size_t *count);

typedef enum { FLOAT16, BFLOAT16, FLOAT32, FLOAT64 } ValueType;

/* The size of a value of the type that has this name, or 0 if none has. It sets no exception. */
size_t type_named(const char *name, ValueType *type);

/* quantize.c and expand.c */

/* How an array's rows are quantised. A row has `values` values, and takes `stored_bytes`. */
typedef struct {
    int bits;
    ValueType type;
    Py_buffer centre;
    size_t values, value_bytes, stored_bytes;
} Coding;

bool coding_open(Coding *coding, PyObject *fields);
void coding_close(Coding *coding); /* Also of a zeroed coding, and of one that failed to open. */

/* It asks for the stored row `later` meanwhile. Only whole cache lines may be `streaming`. */
void expand_row(const Coding *coding, const char *from, const char *later, char *row,
                bool streaming);

/* gather.c */

typedef struct {
    Table table;
    int64_t *sources;
    Coding coding; /* It has no bits if the rows are copied as they are. */
    size_t width;  /* Of a row as it is written. */
} Layer;

/* Layers of equal length. A row of the stack is that row of each layer, side by side. */
typedef struct {
    Layer *layers;
    size_t depth, rows, width;
} Stack;

bool stack_open(Stack *stack, PyObject *layers);
void stack_close(Stack *stack); /* Also of a zeroed stack, and of one that failed to open. */

/* Write `count` rows from `first` on, one after another. It needs no GIL. */
void stack_copy(const Stack *stack, size_t first, size_t count, char *out);

/* crc32c.c */

uint32_t crc32c(const void *data, size_t size);

/* The module's functions. */

PyObject *kernel_rank_bits(PyObject *module, PyObject *arguments);
PyObject *kernel_select_bits(PyObject *module, PyObject *arguments);
PyObject *kernel_place_rows(PyObject *module, PyObject *arguments);
PyObject *kernel_permute_all(PyObject *module, PyObject *arguments);
PyObject *kernel_permute_some(PyObject *module, PyObject *arguments);
PyObject *kernel_deal_runs(PyObject *module, PyObject *arguments);
PyObject *kernel_list_runs(PyObject *module, PyObject *arguments);
PyObject *kernel_gather(PyObject *module, PyObject *arguments);
PyObject *kernel_quantize(PyObject *module, PyObject *arguments);
PyObject *kernel_sum_rows(PyObject *module, PyObject *arguments);
PyObject *kernel_new_queue(PyObject *module, PyObject *nothing);
PyObject *kernel_read_chunks(PyObject *module, PyObject *arguments);
PyObject *kernel_send(PyObject *module, PyObject *arguments);

#endif
