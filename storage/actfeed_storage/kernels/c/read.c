/* Reads many chunks, and checks each as it arrives, while it may still be in a cache.
 *
 * Direct reads go through Linux's own asynchronous I/O, so one thread keeps a disk busy. io_uring
 * would do as well, but Docker's and Kubernetes' default profiles forbid it.
 */

#include "kernels.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#ifdef __linux__
#include <linux/aio_abi.h>
#include <sys/syscall.h>
#endif

enum {
    SECTOR = 512,
    DEPTH = 64,
    CHECKSUM_BYTES = 4,
    MOST_TAG_BYTES = 28,
    MOST_TAIL_BYTES = 4096,
    MOST_JOINED_CHUNKS = 256,      /* Two buffers a chunk, and one system call takes 1,024. */
    MOST_JOINED_BYTES = 512 << 10, /* More would leave the cache before it is checked. */
};

typedef struct {
    Py_buffer view;
    int64_t offset;
    int descriptor;
    bool direct;
    size_t tag_bytes;
    char tag[MOST_TAG_BYTES];
    size_t joined; /* In the first chunk of a read: how many that read has. */
} Chunk;

typedef struct {
    Chunk *chunks;
    size_t count, tail_bytes;
    struct iovec *vectors; /* For each chunk, its buffer and its tail. */
    char *good;
    double check_seconds;
} Reading;

static size_t stored_bytes(const Reading *reading, size_t index) {
    return (size_t)reading->chunks[index].view.len + reading->tail_bytes;
}

static bool is_intact(const Reading *reading, size_t index) {
    const Chunk *chunk = &reading->chunks[index];
    const unsigned char *tail = reading->vectors[2 * index + 1].iov_base;
    uint32_t checksum = 0;
    for (int at = 0; at < CHECKSUM_BYTES; at++) checksum |= (uint32_t)tail[at] << 8 * at;
    return !memcmp(tail + CHECKSUM_BYTES, chunk->tag, chunk->tag_bytes) &&
           crc32c(chunk->view.buf, (size_t)chunk->view.len) == checksum;
}

/* The read that starts with chunk `first` has ended, with so many bytes or a negative number. */
static void check(Reading *reading, size_t first, int64_t result) {
    double began = now();
    for (size_t index = first; index < first + reading->chunks[first].joined; index++) {
        if (result < 0 || (result -= (int64_t)stored_bytes(reading, index)) < 0) break;
        reading->good[index] = !reading->tail_bytes || is_intact(reading, index);
    }
    reading->check_seconds += now() - began;
}

/* Give the read that starts with chunk `first` those that follow it in the same file. */
static size_t join(Reading *reading, size_t first) {
    Chunk *chunks = &reading->chunks[first];
    size_t count = 1, bytes = stored_bytes(reading, first);
    while (first + count < reading->count && count < MOST_JOINED_CHUNKS &&
           bytes < MOST_JOINED_BYTES && chunks[count].descriptor == chunks->descriptor &&
           chunks[count].offset - chunks->offset == (int64_t)bytes)
        bytes += stored_bytes(reading, first + count++);
    return chunks->joined = count;
}

static void read_and_wait(Reading *reading, size_t first) {
    const Chunk *chunk = &reading->chunks[first];
    ssize_t result;
    do {
        result = preadv(chunk->descriptor, &reading->vectors[2 * first], 2 * (int)chunk->joined,
                        chunk->offset);
    } while (result < 0 && errno == EINTR);
    check(reading, first, result);
}

#ifdef __linux__
/* Returns 0, or the errno with which the queue failed. It has then been destroyed. */
static int read_through_queue(Reading *reading, aio_context_t queue) {
    struct iocb requests[DEPTH], *pointers[DEPTH];
    struct io_event events[DEPTH];
    long running = 0;
    for (size_t next = 0; next < reading->count || running;) {
        long asked = 0;
        for (; next < reading->count && running + asked < DEPTH;) {
            const Chunk *chunk = &reading->chunks[next];
            size_t first = next;
            next += join(reading, first);
            if (!chunk->direct) {
                read_and_wait(reading, first);
                continue;
            }
            pointers[asked] = &requests[asked];
            requests[asked++] = (struct iocb){
                .aio_data = first,
                .aio_lio_opcode = IOCB_CMD_PREADV,
                .aio_fildes = (uint32_t)chunk->descriptor,
                .aio_buf = (uintptr_t)&reading->vectors[2 * first],
                .aio_nbytes = 2 * chunk->joined,
                .aio_offset = chunk->offset,
            };
        }
        long accepted = asked ? syscall(SYS_io_submit, queue, asked, pointers) : 0;
        if (accepted < 0) accepted = 0;
        for (long at = accepted; at < asked; at++) read_and_wait(reading, requests[at].aio_data);
        if (!(running += accepted)) continue;
        /* Waking for each read would cost more than the read. The other half keep the disk busy. */
        long ended = syscall(SYS_io_getevents, queue, (running + 1) / 2, running, events, NULL);
        if (ended < 0 && errno != EINTR) {
            int failure = errno;
            /* This waits for the reads. Any that went on would overwrite other rows later. */
            if (syscall(SYS_io_destroy, queue))
                Py_FatalError("reads cannot be stopped; allow the system call io_destroy");
            return failure;
        }
        for (long at = 0; at < ended; at++, running--)
            check(reading, events[at].data, events[at].res);
    }
    return 0;
}
#endif

static int read_all(Reading *reading, unsigned long queue) {
    if (queue) {
#ifdef __linux__
        return read_through_queue(reading, queue);
#endif
    }
    for (size_t first = 0; first < reading->count; first += reading->chunks[first].joined) {
        join(reading, first);
        read_and_wait(reading, first);
    }
    return 0;
}

/* Append one file's chunks. */
static bool add_file(Reading *reading, PyObject *file) {
    int buffered, direct;
    PyObject *offsets_array, *buffers, *tags_array;
    if (!PyArg_Parse(file, "(ii(OOO))", &buffered, &direct, &offsets_array, &buffers, &tags_array))
        return false;
    size_t count, tail = reading->tail_bytes;
    Table tags = {0};
    int64_t *offsets = indices_copy(offsets_array, (uint64_t)1 << 62, &count);
    if (!offsets || !table_open(&tags, tags_array, false)) goto end;
    if (PySequence_Size(buffers) != (Py_ssize_t)count || tags.rows != count ||
        tags.width > MOST_TAG_BYTES ||
        ((tail || tags.width) && CHECKSUM_BYTES + tags.width > tail)) {
        PyErr_SetString(PyExc_ValueError,
                        "each chunk needs an offset, a buffer and a tag that fits");
        goto end;
    }
    Chunk *chunks = PyMem_Realloc(reading->chunks, (reading->count + count) * sizeof(Chunk));
    if (!chunks) {
        PyErr_NoMemory();
        goto end;
    }
    reading->chunks = chunks;
    for (size_t at = 0; at < count; at++) {
        Chunk *chunk = &chunks[reading->count];
        PyObject *buffer = PySequence_GetItem(buffers, (Py_ssize_t)at);
        int failed = !buffer || PyObject_GetBuffer(buffer, &chunk->view, PyBUF_WRITABLE);
        Py_XDECREF(buffer);
        if (failed) break;
        reading->count++;
        size_t edges = (uintptr_t)chunk->view.buf | (size_t)chunk->view.len | (size_t)offsets[at];
        chunk->direct = direct >= 0 && (edges | tail) % SECTOR == 0;
        chunk->descriptor = chunk->direct ? direct : buffered;
        chunk->offset = offsets[at];
        if ((chunk->tag_bytes = tags.width))
            memcpy(chunk->tag, tags.data + at * tags.stride, tags.width);
    }
end:
    table_close(&tags);
    PyMem_Free(offsets);
    return !PyErr_Occurred();
}

PyObject *kernel_read_chunks(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *files, *good = NULL, *result = NULL;
    Py_ssize_t tail_bytes;
    unsigned long queue;
    if (!PyArg_ParseTuple(arguments, "Onk", &files, &tail_bytes, &queue)) return NULL;
    if (tail_bytes < 0 || tail_bytes > MOST_TAIL_BYTES)
        return PyErr_Format(PyExc_ValueError, "a tail has at most %d bytes", MOST_TAIL_BYTES);
    if (!(files = PySequence_Tuple(files))) return NULL;
    Reading reading = {.tail_bytes = (size_t)tail_bytes};
    void *tails = NULL;
    for (Py_ssize_t at = 0; at < PyTuple_Size(files); at++)
        if (!add_file(&reading, PyTuple_GetItem(files, at))) goto end;
    if (!(good = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)reading.count))) goto end;
    reading.good = memset(PyBytes_AsString(good), 0, reading.count);
    if (!(reading.vectors = PyMem_Calloc(reading.count, 2 * sizeof(struct iovec))) ||
        posix_memalign(&tails, SECTOR, reading.count * reading.tail_bytes + 1)) {
        PyErr_NoMemory();
        goto end;
    }
    for (size_t at = 0; at < reading.count; at++) {
        const Py_buffer *view = &reading.chunks[at].view;
        reading.vectors[2 * at] = (struct iovec){view->buf, (size_t)view->len};
        reading.vectors[2 * at + 1] =
            (struct iovec){(char *)tails + at * reading.tail_bytes, reading.tail_bytes};
    }
    int failure;
    Py_BEGIN_ALLOW_THREADS
    failure = read_all(&reading, queue);
    Py_END_ALLOW_THREADS
    errno = failure;
    result = failure ? PyErr_SetFromErrno(PyExc_BrokenPipeError)
                     : Py_BuildValue("Od", good, reading.check_seconds);
end:
    for (size_t at = 0; at < reading.count; at++) PyBuffer_Release(&reading.chunks[at].view);
    free(tails);
    PyMem_Free(reading.vectors);
    PyMem_Free(reading.chunks);
    Py_XDECREF(good);
    Py_DECREF(files);
    return result;
}

PyObject *kernel_new_queue(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    unsigned long queue = 0;
#ifdef __linux__
    Py_BEGIN_ALLOW_THREADS
    if (syscall(SYS_io_setup, (long)DEPTH, &queue)) queue = 0;
    Py_END_ALLOW_THREADS
#endif
    return PyLong_FromUnsignedLong(queue);
}
