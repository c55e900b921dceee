/* Gathers rows into a socket.
 *
 * They go through a scratch that stays in the processor's cache. Handing the rows to `sendmsg`
 * would save that copy, but the system's own copy does not prefetch, and is slower for narrow rows.
 */

#include "kernels.h"

#include <errno.h>
#include <poll.h>
#include <sys/socket.h>

#ifndef MSG_NOSIGNAL /* Where there is none, Python's own ignoring of SIGPIPE has to do. */
#define MSG_NOSIGNAL 0
#endif

enum { MOST_SECONDS = 3600 };

typedef struct {
    int descriptor, error;
    char *scratch;
    size_t room, filled, skip, sent;
    double deadline, gathering;
} Outlet;

/* Send the scratch, less any bytes still to be skipped. False if time ran out, or on an error. */
static bool flush(Outlet *out) {
    size_t at = out->skip < out->filled ? out->skip : out->filled;
    out->skip -= at;
    while (at < out->filled) {
        ssize_t count =
            send(out->descriptor, out->scratch + at, out->filled - at, MSG_DONTWAIT | MSG_NOSIGNAL);
        if (count < 0 && errno != EAGAIN && errno != EWOULDBLOCK && errno != EINTR) {
            out->error = errno;
            return false;
        }
        if (count > 0) at += (size_t)count, out->sent += (size_t)count;
        double left = out->deadline - now();
        if (left <= 0) return false;
        struct pollfd wanted = {.fd = out->descriptor, .events = POLLOUT};
        if (at < out->filled && !poll(&wanted, 1, (int)(left * 1000) + 1)) return false;
    }
    out->filled = 0;
    return true;
}

static void send_parts(Outlet *out, const Stack *parts, size_t count) {
    for (const Stack *part = parts; part < parts + count; part++) {
        for (size_t row = 0; part->width && row < part->rows;) {
            if (out->room - out->filled < part->width && !flush(out)) return;
            size_t rows = (out->room - out->filled) / part->width;
            if (rows > part->rows - row) rows = part->rows - row;
            double began = now();
            stack_copy(part, row, rows, out->scratch + out->filled);
            out->gathering += now() - began;
            out->filled += rows * part->width;
            row += rows;
        }
    }
    flush(out);
}

PyObject *kernel_send(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Outlet out = {0};
    PyObject *sequence, *result = NULL;
    Py_ssize_t skip;
    Py_buffer scratch;
    double seconds;
    if (!PyArg_ParseTuple(arguments, "iOnw*d", &out.descriptor, &sequence, &skip, &scratch,
                          &seconds))
        return NULL;
    size_t count = 0, size = 0;
    Stack *parts = NULL;
    PyObject *stacks = PySequence_Tuple(sequence);
    if (!stacks) goto end;
    if (!(parts = PyMem_Calloc((size_t)PyTuple_Size(stacks), sizeof(Stack)))) {
        PyErr_NoMemory();
        goto end;
    }
    while (count < (size_t)PyTuple_Size(stacks)) {
        Stack *part = &parts[count];
        if (!stack_open(part, PyTuple_GetItem(stacks, (Py_ssize_t)count++))) goto end;
        if (part->width > (size_t)scratch.len) {
            PyErr_SetString(PyExc_ValueError, "the scratch must hold any row");
            goto end;
        }
        size += part->rows * part->width;
    }
    if (skip < 0 || (size_t)skip > size || !(seconds >= 0 && seconds <= MOST_SECONDS)) {
        PyErr_SetString(PyExc_ValueError, "the bytes to skip, or the seconds, are out of range");
        goto end;
    }
    out.scratch = scratch.buf, out.room = (size_t)scratch.len, out.skip = (size_t)skip;
    Py_BEGIN_ALLOW_THREADS
    out.deadline = now() + seconds;
    send_parts(&out, parts, count);
    Py_END_ALLOW_THREADS
    if ((errno = out.error)) {
        PyErr_SetFromErrno(PyExc_OSError);
    } else {
        result = Py_BuildValue("nd", (Py_ssize_t)out.sent, out.gathering);
    }
end:
    while (count) stack_close(&parts[--count]);
    PyMem_Free(parts);
    Py_XDECREF(stacks);
    PyBuffer_Release(&scratch);
    return result;
}
