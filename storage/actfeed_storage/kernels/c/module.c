/* The extension's table of functions. */

#include "kernels.h"

static PyMethodDef functions[] = {
    {"gather", kernel_gather, METH_VARARGS, NULL},
    {"new_queue", kernel_new_queue, METH_NOARGS, NULL},
    {"read_chunks", kernel_read_chunks, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef module = {
    .m_base = PyModuleDef_HEAD_INIT,
    .m_name = "_native",
    .m_methods = functions,
};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&module); }
