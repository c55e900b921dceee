/* The extension's table of functions. */

#include "kernels.h"

static PyMethodDef functions[] = {
    {"rank_bits", kernel_rank_bits, METH_VARARGS, NULL},
    {"select_bits", kernel_select_bits, METH_VARARGS, NULL},
    {"place_rows", kernel_place_rows, METH_VARARGS, NULL},
    {"permute_all", kernel_permute_all, METH_VARARGS, NULL},
    {"permute_some", kernel_permute_some, METH_VARARGS, NULL},
    {"deal_runs", kernel_deal_runs, METH_VARARGS, NULL},
    {"list_runs", kernel_list_runs, METH_VARARGS, NULL},
    {"gather", kernel_gather, METH_VARARGS, NULL},
    {"quantize", kernel_quantize, METH_VARARGS, NULL},
    {"sum_rows", kernel_sum_rows, METH_VARARGS, NULL},
    {"new_queue", kernel_new_queue, METH_NOARGS, NULL},
    {"read_chunks", kernel_read_chunks, METH_VARARGS, NULL},
    {"send", kernel_send, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef module = {
    .m_base = PyModuleDef_HEAD_INIT,
    .m_name = "_native",
    .m_methods = functions,
};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&module); }
