/* Counting and finding the set bits of a bitmap. Its counts and marks are never trusted: wrong ones
 * give wrong answers, but no read outside the arrays. */

#include "vectors.h"

#define HIGH_BITS 0x8080808080808080u

enum { MARK_BITS = 10, AHEAD = 16 };

/* `word` without its lowest `nth` set bits. */
static inline uint64_t skip_bits(uint64_t word, uint64_t nth) {
    uint64_t running = running_counts(word);
    uint64_t passed = ((nth * EACH_BYTE | HIGH_BITS) - running) & HIGH_BITS;
    unsigned shift = ((passed >> 7) * EACH_BYTE >> 56 << 3) & 63;
    word = word >> shift << shift;
    nth -= running << 8 >> shift & 0xFF;
    for (uint64_t i = 0; i < 7; i++) word &= word - (i < nth);
    return word;
}

typedef struct {
    Vector words, before, marks;
} Bitmap;

static bool bitmap_open(Bitmap *map, PyObject *words, PyObject *before, PyObject *marks) {
    return vector_open(&map->words, words, 8, false) &&
           vector_open(&map->before, before, 8, false) &&
           vector_open(&map->marks, marks, 8, false) &&
           same_length(map->words.count + 1, map->before.count) &&
           (map->words.count || refuse("a bitmap needs a word"));
}

static void bitmap_close(Bitmap *map) {
    vector_close(&map->words);
    vector_close(&map->before);
    vector_close(&map->marks);
}

static void rank(const Bitmap *map, const int64_t *rows, size_t count, U64 *out) {
    const U64 *words = map->words.data, *before = map->before.data;
    size_t end = map->words.count;
    for (size_t i = 0; i < count; i++) {
        size_t word = (size_t)rows[i] >> 6;
        out[i] = word < end ? before[word] + count_bits(bits_below(words[word], (size_t)rows[i]))
                            : before[end];
    }
}

static void find(const Bitmap *map, const int64_t *ranks, size_t count, U64 *out) {
    const U64 *words = map->words.data, *before = map->before.data, *marks = map->marks.data;
    size_t last = map->words.count - 1, word = 0;
    uint64_t left = 0; /* The word's bits after the one found last. */
    for (size_t i = 0; i < count; i++) {
        uint64_t wanted = (uint64_t)ranks[i];
        if (!left || ranks[i] != ranks[i - 1] + 1) {
            size_t soon = marks[ranks[Py_MIN(i + AHEAD, count - 1)] >> MARK_BITS];
            for (size_t line = 0; line < 24; line += 8) {
                __builtin_prefetch(before + Py_MIN(soon + line, last));
                __builtin_prefetch(words + Py_MIN(soon + line, last));
            }
            size_t low = marks[wanted >> MARK_BITS], high = marks[(wanted >> MARK_BITS) + 1];
            high = Py_MIN(high, last);
            word = Py_MIN(low, high);
            for (size_t span = high - word + 1; span > 1; span -= span / 2)
                word += before[word + span / 2] <= wanted ? span / 2 : 0;
            left = skip_bits(words[word], wanted - before[word]);
        }
        out[i] = 64 * word + (uint64_t)__builtin_ctzll(left | (uint64_t)1 << 63);
        left &= left - 1;
    }
}

static PyObject *answer(PyObject *arguments, bool finding) {
    PyObject *words, *before, *marks, *in_array, *out_array;
    if (!PyArg_ParseTuple(arguments, "(OOO)OO", &words, &before, &marks, &in_array, &out_array))
        return NULL;
    Bitmap map = {0};
    Vector out = {0};
    int64_t *in = NULL;
    size_t count;
    if (!bitmap_open(&map, words, before, marks)) goto end;
    uint64_t total = ((U64 *)map.before.data)[map.words.count];
    if (same_length((total >> MARK_BITS) + 2, map.marks.count) &&
        (in = indices_copy(in_array, finding ? total : (uint64_t)1 << 63, &count)) &&
        vector_open(&out, out_array, 8, true) && same_length(count, out.count)) {
        Py_BEGIN_ALLOW_THREADS
        if (finding) {
            find(&map, in, count, out.data);
        } else {
            rank(&map, in, count, out.data);
        }
        Py_END_ALLOW_THREADS
    }
end:
    PyMem_Free(in);
    bitmap_close(&map);
    vector_close(&out);
    return none_unless_raised();
}

PyObject *kernel_rank_bits(PyObject *Py_UNUSED(module), PyObject *arguments) {
    return answer(arguments, false);
}

PyObject *kernel_select_bits(PyObject *Py_UNUSED(module), PyObject *arguments) {
    return answer(arguments, true);
}
