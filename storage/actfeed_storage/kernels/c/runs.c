/* Loops over runs of consecutive integers. */

#include "vectors.h"

#define ANY ((uint64_t)1 << 62) /* No sum of two such values overflows. */

typedef struct {
    int64_t *starts, *counts;
    size_t count;
} Runs;

/* Runs that each lie inside `range(limit)`. */
static bool runs_open(Runs *runs, PyObject *starts, PyObject *counts, uint64_t limit) {
    size_t count;
    if (!(runs->starts = indices_copy(starts, ANY, &runs->count)) ||
        !(runs->counts = indices_copy(counts, ANY, &count)) || !same_length(count, runs->count))
        return false;
    for (size_t run = 0; run < count; run++)
        if ((uint64_t)(runs->starts[run] + runs->counts[run]) > limit) {
            PyErr_Format(PyExc_IndexError, "an index is outside range(%llu)",
                         (unsigned long long)limit);
            return false;
        }
    return true;
}

static void runs_close(Runs *runs) {
    PyMem_Free(runs->starts);
    PyMem_Free(runs->counts);
}

PyObject *kernel_list_runs(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *starts, *counts, *out_array;
    if (!PyArg_ParseTuple(arguments, "OOO", &starts, &counts, &out_array)) return NULL;
    Runs runs = {0};
    Vector out = {0};
    if (!runs_open(&runs, starts, counts, ANY) || !vector_open(&out, out_array, 8, true)) goto end;
    size_t total = 0;
    for (size_t run = 0; run < runs.count && total <= out.count; run++)
        total += (size_t)runs.counts[run];
    if (!same_length(total, out.count)) goto end;
    Py_BEGIN_ALLOW_THREADS
    U64 *next = out.data;
    for (size_t run = 0; run < runs.count; run++) {
        uint64_t start = (uint64_t)runs.starts[run], count = (uint64_t)runs.counts[run];
        for (uint64_t i = 0; i < count; i++) *next++ = start + i;
    }
    Py_END_ALLOW_THREADS
end:
    runs_close(&runs);
    vector_close(&out);
    return none_unless_raised();
}

static bool stays_within(const Vector *table) {
    const U32 *entries = table->data;
    uint32_t most = 0;
    for (size_t i = 0; i < table->count; i++) most = Py_MAX(most, entries[i]);
    if (most < table->count || !table->count) return true;
    PyErr_Format(PyExc_IndexError, "an index is outside range(%zu)", table->count);
    return false;
}

PyObject *kernel_deal_runs(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *values_array, *table_array, *starts, *counts, *targets, *out_array;
    if (!PyArg_ParseTuple(arguments, "OOOOOO", &values_array, &table_array, &starts, &counts,
                          &targets, &out_array))
        return NULL;
    Vector values = {0}, table = {0}, out = {0};
    Runs from = {0}, to = {0};
    if (vector_open(&values, values_array, 8, false) &&
        vector_open(&table, table_array, 4, false) && vector_open(&out, out_array, 8, true) &&
        same_length(values.count, table.count) && stays_within(&table) &&
        runs_open(&from, starts, counts, table.count) &&
        runs_open(&to, targets, counts, out.count) && same_length(from.count, to.count)) {
        Py_BEGIN_ALLOW_THREADS
        const U64 *all = values.data;
        size_t last = values.count - 1;
        for (size_t run = 0; run < from.count; run++) {
            const U32 *picks = (U32 *)table.data + from.starts[run];
            U64 *next = (U64 *)out.data + to.starts[run];
            /* Another thread could have changed the table, or the counts between their copies. */
            for (int64_t i = 0, count = Py_MIN(from.counts[run], to.counts[run]); i < count; i++) {
                size_t pick = picks[i];
                next[i] = all[pick < last ? pick : last];
            }
        }
        Py_END_ALLOW_THREADS
    }
    runs_close(&from);
    runs_close(&to);
    vector_close(&values);
    vector_close(&table);
    vector_close(&out);
    return none_unless_raised();
}
