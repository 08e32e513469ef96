/* What the files of the extension module share.
 *
 * The Python layer converts arguments and words the errors. This layer checks whatever memory
 * safety rests on, and returns NULL or false with an exception set. */
#ifndef PD_BINDING_H
#define PD_BINDING_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#define PY_ARRAY_UNIQUE_SYMBOL pd_numpy_api
#ifndef PD_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include <stdlib.h>
#include <string.h>

#include "batch/jobs.h"
#include "model/pointwise.h"

#define PY_FAST_METHOD(function) (PyCFunction)(void (*)(void))(function), METH_FASTCALL

typedef struct {
    PyObject ob_base;
    pd_settings settings;
    PyObject *config;
    PyObject *order; /* keeps the users' stages alive */
} py_settings;

/* Where a stage that knows its row finds the row's memory, and leaves the next. */
typedef struct {
    PyObject *memories;
    Py_ssize_t row;
} py_place;

extern PyType_Spec py_settings_spec, py_rows_spec, py_search_spec, py_stack_spec;
extern PyTypeObject *py_settings_type, *py_rows_type;
/* Its arguments are a list of (row, status, token, cause), and the size of the vocabulary. */
extern PyObject *py_row_failure;

/* The object that holds these settings. A row keeps a reference to it. */
static inline PyObject *py_settings_owner(const pd_settings *settings)
{
    return (PyObject *)((char *)settings - offsetof(py_settings, settings));
}

/* The argument must be an array. */
static inline void *py_data_of(PyObject *array)
{
    return PyArray_DATA((PyArrayObject *)array);
}

/* An array's own memory may start anywhere in a cache line, so this one has a line to spare. */
static inline char *py_first_line(PyObject *array)
{
    char *start = py_data_of(array);
    return start + -(uintptr_t)start % 64;
}

/* Raises unless the status is PD_OK. Inline, so that static analysis sees what it returns. */
static inline bool py_check(pd_status status)
{
    if (status == PD_NO_MEMORY) {
        PyErr_NoMemory();
    } else if (status != PD_OK) {
        PyErr_Format(PyExc_ValueError, "a row can hold at most %zu tokens", PD_MAX_HISTORY);
    }
    return status == PD_OK;
}

/* convert.c */
bool py_fail(PyObject *type, const char *message);
/* A contiguous vector of this type, with `length` items unless that is -1. A new reference. */
PyArrayObject *py_vector(PyObject *object, int type, Py_ssize_t length);
/* The caller frees the ids, after a failure too. */
bool py_read_tokens(PyObject *object, pd_tokens *tokens);
bool py_read_sequences(PyObject *object, pd_sequences *sequences);
/* The same, and none may be empty. */
bool py_read_phrases(PyObject *object, pd_sequences *phrases);
PyObject *py_token_array(const int32_t *ids, size_t count);
/* Item `index` of a list of Settings, or its only item. Borrowed. */
const pd_settings *py_settings_at(PyObject *list, size_t index);
void py_free_object(PyObject *object);

/* run.c */
/* uint16 stands for bfloat16. */
bool py_read_dtype(PyArrayObject *array, pd_dtype *dtype);
/* The arrays must outlive the batch. */
bool py_read_batch(pd_batch *batch, PyObject *logits, PyObject *mask);
/* An array with the batch's leading shape, and one more axis unless `last` is -1. */
PyObject *py_new_result(const pd_batch *batch, Py_ssize_t last, int type, void *data);
/* Runs the job on every row, without the GIL, and raises RowError if any failed. */
bool py_run(pd_batch *batch, pd_job *job, const void *request);
/* Fills `arrays` with the three results that `out` then points to. The caller releases them. */
bool py_new_logprobs(const pd_batch *batch, Py_ssize_t top, pd_logprobs_out *out,
                     PyObject *arrays[3]);
bool py_need_blas(void);
/* Runs a job of a model without the GIL. */
bool py_run_work(pd_work *work, int threads);

/* head.c and sketch.c */
PyObject *py_sketch(PyObject *module, PyObject *args);
PyObject *py_head_logprobs(PyObject *module, PyObject *args);

/* model.c, recurrent.c and softmax.c */
extern PyMethodDef py_model_functions[], py_recurrent_functions[], py_softmax_functions[];
/* From a tuple of its fields. */
bool py_read_activation(PyObject *object, pd_activation_function *function);

#endif
