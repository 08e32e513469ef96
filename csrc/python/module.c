/* The module pydecode._core, and its switches. pydecode/_core.pyi lists what it holds. */
#define PD_IMPORTS_NUMPY
#include "python/binding.h"

#include "batch/threads.h"
#include "beam/search.h"
#include "kernels/blas.h"
#include "model/sketch.h"
#include "python/linear.h"

PyObject *py_row_failure;

static PyObject *available_isas(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing))
{
    PyObject *names = PyList_New(0);
    for (size_t i = 0; names && pd_kernels_available(i); i++) {
        PyObject *name = PyUnicode_FromString(pd_kernels_available(i)->name);
        if (!name || PyList_Append(names, name) < 0) {
            Py_CLEAR(names);
        }
        Py_XDECREF(name);
    }
    return names;
}

static PyObject *use_isa(PyObject *Py_UNUSED(module), PyObject *argument)
{
    const char *name = PyUnicode_AsUTF8AndSize(argument, NULL);
    for (size_t i = 0; name && pd_kernels_available(i); i++) {
        if (strcmp(pd_kernels_available(i)->name, name) == 0) {
            pd_set_kernels(pd_kernels_available(i));
            Py_RETURN_NONE;
        }
    }
    return name ? PyErr_Format(PyExc_ValueError, "this CPU cannot run %R", argument) : NULL;
}

static PyObject *current_isa(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing))
{
    return PyUnicode_FromString(pd_get_kernels()->name);
}

static PyObject *set_threads(PyObject *Py_UNUSED(module), PyObject *argument)
{
    const long count = PyLong_AsLong(argument);
    if (count < 1 || count > PD_MAX_THREADS) {
        return PyErr_Format(PyExc_ValueError, "threads must be between 1 and %d", PD_MAX_THREADS);
    }
    pd_set_threads((int)count);
    Py_RETURN_NONE;
}

static PyObject *get_threads(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing))
{
    return PyLong_FromLong(pd_get_threads());
}

static PyObject *set_team(PyObject *Py_UNUSED(module), PyObject *argument)
{
    const long size = PyLong_AsLong(argument);
    if (size < 0 || size > PD_MAX_THREADS) {
        return PyErr_Format(PyExc_ValueError, "a team has at most %d threads", PD_MAX_THREADS);
    }
    return PyLong_FromLong(pd_set_team((int)size));
}

static PyObject *keep_whole_team(PyObject *Py_UNUSED(module), PyObject *argument)
{
    const int keep = PyObject_IsTrue(argument);
    return keep < 0 ? NULL : PyBool_FromLong(pd_keep_whole_team(keep));
}

static PyObject *end_team(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing))
{
    pd_end_team();
    Py_RETURN_NONE;
}

static PyObject *open_blas(PyObject *Py_UNUSED(module), PyObject *path)
{
    const char *bytes = PyBytes_AsString(path);
    if (!bytes) {
        return NULL;
    }
    const char *reason = pd_blas_is_open() ? NULL : pd_blas_open(bytes);
    return reason ? PyErr_Format(PyExc_OSError, "%s", reason)
                  : PyUnicode_FromString(pd_blas_build());
}

static PyObject *hash_items(PyObject *Py_UNUSED(module), PyObject *argument)
{
    PyArrayObject *items = py_vector(argument, NPY_UINT64, -1);
    if (!items) {
        return NULL;
    }
    uint64_t hash = 0;
    for (npy_intp i = 0; i < PyArray_DIM(items, 0); i++) {
        hash = pd_hash_add(hash, ((const uint64_t *)PyArray_DATA(items))[i]);
    }
    Py_DECREF(items);
    return PyLong_FromUnsignedLongLong(hash);
}

static PyMethodDef functions[] = {
    {"available_isas", available_isas, METH_NOARGS, NULL},
    {"use_isa", use_isa, METH_O, NULL},
    {"current_isa", current_isa, METH_NOARGS, NULL},
    {"set_threads", set_threads, METH_O, NULL},
    {"get_threads", get_threads, METH_NOARGS, NULL},
    {"set_team", set_team, METH_O, NULL},
    {"keep_whole_team", keep_whole_team, METH_O, NULL},
    {"end_team", end_team, METH_NOARGS, NULL},
    {"open_blas", open_blas, METH_O, NULL},
    {"head_logprobs", py_head_logprobs, METH_VARARGS, NULL},
    {"product", py_product, METH_VARARGS, NULL},
    {"sketch", py_sketch, METH_VARARGS, NULL},
    {"hash_items", hash_items, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

/* The module keeps the type alive. */
static PyTypeObject *add_type(PyObject *module, PyType_Spec *spec)
{
    PyObject *type = PyType_FromSpec(spec);
    const bool added = type && PyModule_AddType(module, (PyTypeObject *)type) == 0;
    Py_XDECREF(type);
    return added ? (PyTypeObject *)type : NULL;
}

static bool fill_module(PyObject *module)
{
    py_row_failure = PyErr_NewException("pydecode._core.RowError", NULL, NULL);
    py_settings_type = py_row_failure ? add_type(module, &py_settings_spec) : NULL;
    py_rows_type = py_settings_type ? add_type(module, &py_rows_spec) : NULL;
    py_linear_type = py_rows_type ? add_type(module, &py_linear_spec) : NULL;
    return py_linear_type && add_type(module, &py_search_spec) &&
           add_type(module, &py_stack_spec) &&
           PyModule_AddIntConstant(module, "SIGMOID_GATE", PD_SIGMOID_GATE) == 0 &&
           PyModule_AddIntConstant(module, "EXACT_GELU", PD_EXACT_GELU) == 0 &&
           PyModule_AddIntConstant(module, "RELU", PD_RELU) == 0 &&
           PyModule_AddIntConstant(module, "SIGMOID", PD_SIGMOID) == 0 &&
           PyModule_AddIntConstant(module, "SOFTPLUS", PD_SOFTPLUS) == 0 &&
           PyModule_AddIntConstant(module, "TANH", PD_TANH) == 0 &&
           PyModule_AddIntConstant(module, "NORM_ROUNDED", PD_NORM_ROUNDED) == 0 &&
           PyModule_AddIntConstant(module, "NORM_PLAIN", PD_NORM_PLAIN) == 0 &&
           PyModule_AddIntConstant(module, "NORM_ZERO_CENTRED", PD_NORM_ZERO_CENTRED) == 0 &&
           PyModule_AddIntConstant(module, "NORM_THEN_GATE", PD_NORM_THEN_GATE) == 0 &&
           PyModule_AddIntConstant(module, "GATE_THEN_NORM", PD_GATE_THEN_NORM) == 0 &&
           PyModule_AddFunctions(module, py_model_functions) == 0 &&
           PyModule_AddFunctions(module, py_recurrent_functions) == 0 &&
           PyModule_AddFunctions(module, py_softmax_functions) == 0 &&
           PyModule_AddObjectRef(module, "RowError", py_row_failure) == 0 &&
           PyModule_AddObjectRef(module, "OPENMP", pd_has_openmp() ? Py_True : Py_False) == 0 &&
           PyModule_AddIntConstant(module, "STREAM_VERSION", PD_STREAM_VERSION) == 0 &&
           PyModule_AddIntConstant(module, "MAX_THREADS", PD_MAX_THREADS) == 0 &&
           PyModule_AddIntConstant(module, "MAX_BEAMS", PD_MAX_BEAMS) == 0 &&
           PyModule_AddIntConstant(module, "MAX_SKETCH_WIDTH", (long)PD_MAX_SKETCH_DEPTH) == 0 &&
           PyModule_AddIntConstant(module, "MAX_VOCAB", (long)PD_MAX_VOCAB) == 0 &&
           PyModule_AddIntConstant(module, "MAX_HISTORY", (long)PD_MAX_HISTORY) == 0;
}

PyMODINIT_FUNC PyInit__core(void) /* NOLINT(bugprone-reserved-identifier): CPython's name */
{
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "pydecode._core",
                                     .m_size = -1, .m_methods = functions};
    import_array();
    pd_threads_init();
    PyObject *module = PyModule_Create(&definition);
    if (module && !fill_module(module)) {
        Py_CLEAR(module);
    }
    return module;
}
