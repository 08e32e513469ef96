/* Python values to the core's types, and back. */
#include "python/binding.h"

bool py_fail(PyObject *type, const char *message)
{
    PyErr_SetString(type, message);
    return false;
}

PyArrayObject *py_vector(PyObject *object, int type, Py_ssize_t length)
{
    PyArrayObject *array = (PyArrayObject *)PyArray_FROMANY(object, type, 1, 1, NPY_ARRAY_IN_ARRAY);
    if (array && length >= 0 && PyArray_DIM(array, 0) != length) {
        PyErr_Format(PyExc_ValueError, "expected %zd values, got %zd", length,
                     PyArray_DIM(array, 0));
        Py_CLEAR(array);
    }
    return array;
}

bool py_read_tokens(PyObject *object, pd_tokens *tokens)
{
    *tokens = (pd_tokens){0};
    PyArrayObject *array = py_vector(object, NPY_INT64, -1);
    if (!array) {
        return false;
    }
    const int64_t *ids = PyArray_DATA(array);
    const size_t count = (size_t)PyArray_DIM(array, 0);
    tokens->ids = count ? malloc(count * sizeof *tokens->ids) : NULL;
    bool ok = py_check(count && !tokens->ids ? PD_NO_MEMORY : PD_OK);
    for (size_t i = 0; ok && tokens->ids && i < count; i++) {
        ok = (uint64_t)ids[i] < PD_MAX_VOCAB ||
             py_fail(PyExc_ValueError, "token ids must be between 0 and 2**24 - 1");
        tokens->ids[tokens->count++] = (int32_t)ids[i];
    }
    Py_DECREF(array);
    return ok;
}

bool py_read_sequences(PyObject *object, pd_sequences *sequences)
{
    *sequences = (pd_sequences){0};
    const Py_ssize_t count = PySequence_Size(object);
    if (count <= 0) {
        return count == 0;
    }
    sequences->items = calloc((size_t)count, sizeof *sequences->items);
    if (!sequences->items) {
        return py_check(PD_NO_MEMORY);
    }
    sequences->count = (size_t)count;
    bool ok = true;
    for (Py_ssize_t i = 0; ok && i < count; i++) {
        PyObject *item = PySequence_GetItem(object, i);
        ok = item && py_read_tokens(item, &sequences->items[i]);
        Py_XDECREF(item);
    }
    return ok;
}

bool py_read_phrases(PyObject *object, pd_sequences *phrases)
{
    bool ok = py_read_sequences(object, phrases);
    for (size_t i = 0; ok && i < phrases->count; i++) {
        ok = phrases->items[i].count > 0 || py_fail(PyExc_ValueError, "a token sequence is empty");
    }
    return ok;
}

PyObject *py_token_array(const int32_t *ids, size_t count)
{
    npy_intp length = (npy_intp)count;
    PyObject *array = PyArray_SimpleNew(1, &length, NPY_INT64);
    for (size_t i = 0; array && i < count; i++) {
        ((int64_t *)PyArray_DATA((PyArrayObject *)array))[i] = ids[i];
    }
    return array;
}

const pd_settings *py_settings_at(PyObject *list, size_t index)
{
    PyObject *item = PyList_GetItem(list, PyList_Size(list) == 1 ? 0 : (Py_ssize_t)index);
    if (item && Py_TYPE(item) != py_settings_type) {
        py_fail(PyExc_TypeError, "expected a list of Settings");
        return NULL;
    }
    return item ? &((py_settings *)item)->settings : NULL;
}

void py_free_object(PyObject *object)
{
    PyTypeObject *type = Py_TYPE(object);
    PyObject_Free(object);
    Py_DECREF(type);
}
