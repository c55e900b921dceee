/* The two keyed permutations. Saved feed states rest on every bit of them. */

#include "vectors.h"

#define GOLDEN 0x9E3779B97F4A7C15u
#define FIRST_FACTOR 0xBF58476D1CE4E5B9u
#define SECOND_FACTOR 0x94D049BB133111EBu

enum { TABLE_BITS = 20, LOW = (1 << TABLE_BITS) - 1, ROUNDS = 6, PIECE = 512 };

static inline uint64_t draw(uint64_t key, uint64_t number) {
    uint64_t word = (number + 1) * GOLDEN + key;
    word = (word ^ word >> 30) * FIRST_FACTOR;
    word = (word ^ word >> 27) * SECOND_FACTOR;
    return word ^ word >> 31;
}

static inline size_t bucket_count(size_t n) { return n / 2 + 1; }

/* The draws are uniform, so dealing them into buckets of about two leaves them nearly sorted. */
static void sort_draws(uint64_t key, size_t n, uint32_t *starts, uint64_t *words, U32 *out) {
    size_t buckets = bucket_count(n);
    for (size_t i = 0; i < n; i++) starts[(draw(key, i) >> 32) * buckets >> 32]++;
    for (uint32_t i = 0, total = 0; i < buckets; i++) starts[i] = total += starts[i];
    for (size_t i = 0; i < n; i++) {
        uint64_t word = draw(key, i);
        words[--starts[(word >> 32) * buckets >> 32]] = (word & ~(uint64_t)LOW) | i;
    }
    /* Two passes without branches make most of the swaps, which no processor could predict. */
    for (int pass = 0; pass < 2; pass++) {
        uint64_t held = words[0];
        for (size_t i = 1; i < n; i++) {
            uint64_t next = words[i];
            words[i - 1] = next < held ? next : held;
            held = next < held ? held : next;
        }
        words[n - 1] = held;
    }
    for (size_t i = 1; i < n; i++) {
        uint64_t word = words[i];
        if (words[i - 1] < word) continue;
        size_t at = i;
        for (; at && words[at - 1] > word; at--) words[at] = words[at - 1];
        words[at] = word;
    }
    for (size_t i = 0; i < n; i++) out[i] = words[i] & LOW;
}

PyObject *kernel_permute_all(PyObject *Py_UNUSED(module), PyObject *arguments) {
    unsigned long long key;
    PyObject *out_array;
    if (!PyArg_ParseTuple(arguments, "KO", &key, &out_array)) return NULL;
    Vector out = {0};
    uint32_t *starts = NULL;
    uint64_t *words = NULL;
    if (!vector_open(&out, out_array, 4, true) || !out.count) goto end;
    if (out.count > 1 << TABLE_BITS) {
        refuse("a table holds at most 2**20 values");
    } else if (!(starts = PyMem_Calloc(bucket_count(out.count), 4)) ||
               !(words = PyMem_Malloc(8 * out.count))) {
        PyErr_NoMemory();
    } else {
        Py_BEGIN_ALLOW_THREADS
        sort_draws(key, out.count, starts, words, out.data);
        Py_END_ALLOW_THREADS
    }
end:
    PyMem_Free(starts);
    PyMem_Free(words);
    vector_close(&out);
    return none_unless_raised();
}

/* Round by round over a piece, so that the processor has many values under way at once. */
static void walk(uint64_t n, uint64_t key, bool inverse, const int64_t *in, size_t count,
                 U64 *out) {
    int bits = 64 - __builtin_clzll(n - 1), widths[2] = {bits / 2, bits - bits / 2};
    uint64_t halves[2][PIECE], mask = ((uint64_t)1 << widths[0]) - 1;
    size_t places[PIECE], next = 0, held = 0;
    while (held || next < count) {
        for (; held < PIECE && next < count; held++, next++) {
            halves[0][held] = (uint64_t)in[next] & mask;
            halves[1][held] = (uint64_t)in[next] >> widths[0];
            places[held] = next;
        }
        for (int turn = 0; turn < ROUNDS; turn++) {
            int round = inverse ? ROUNDS - 1 - turn : turn, side = round % 2;
            uint64_t round_key = draw(key, (uint64_t)round);
            for (size_t i = 0; i < held; i++) {
                uint64_t noise = (halves[1 - side][i] + round_key) * FIRST_FACTOR;
                halves[side][i] ^= (noise ^ noise >> 32) * SECOND_FACTOR >> (64 - widths[side]);
            }
        }
        size_t outside = 0;
        for (size_t i = 0; i < held; i++) {
            uint64_t value = out[places[i]] = halves[0][i] | halves[1][i] << widths[0];
            halves[0][outside] = halves[0][i];
            halves[1][outside] = halves[1][i];
            places[outside] = places[i];
            outside += value >= n;
        }
        held = outside;
    }
}

PyObject *kernel_permute_some(PyObject *Py_UNUSED(module), PyObject *arguments) {
    long long n;
    unsigned long long key;
    int inverse;
    PyObject *in_array, *out_array;
    if (!PyArg_ParseTuple(arguments, "LKpOO", &n, &key, &inverse, &in_array, &out_array))
        return NULL;
    Vector out = {0};
    int64_t *in = NULL;
    size_t count;
    if ((n > 2 || refuse("the network needs 3 values or more")) &&
        (in = indices_copy(in_array, (uint64_t)n, &count)) &&
        vector_open(&out, out_array, 8, true) && same_length(count, out.count)) {
        Py_BEGIN_ALLOW_THREADS
        walk((uint64_t)n, key, inverse, in, count, out.data);
        Py_END_ALLOW_THREADS
    }
    PyMem_Free(in);
    vector_close(&out);
    return none_unless_raised();
}
