/* A model's step: each function writes into `out` or in place, on `threads` threads. */
#include "python/binding.h"

#include "batch/threads.h"
#include "model/attention.h"
#include "model/checksum.h"
#include "model/experts.h"
#include "model/pointwise.h"

typedef enum {
    CONTIGUOUS = 1,
    WRITEABLE = 2
} array_needs;

static size_t length_of(PyArrayObject *array, int axis)
{
    return (size_t)PyArray_DIM(array, axis < 0 ? PyArray_NDIM(array) + axis : axis);
}

static size_t size_of(PyArrayObject *array)
{
    return (size_t)PyArray_SIZE(array);
}

/* Whether an array has the type of `model`, holds something, and has adjacent last items. */
static bool is_like(PyArrayObject *array, PyArrayObject *model, unsigned needs)
{
    const int last = PyArray_NDIM(array) - 1;
    return last >= 0 && PyArray_SIZE(array) > 0 && PyArray_TYPE(array) == PyArray_TYPE(model) &&
           PyArray_ISNOTSWAPPED(array) &&
           (PyArray_DIM(array, last) == 1 ||
            PyArray_STRIDE(array, last) == PyArray_ITEMSIZE(array)) &&
           (!(needs & CONTIGUOUS) || PyArray_IS_C_CONTIGUOUS(array)) &&
           (!(needs & WRITEABLE) || PyArray_ISWRITEABLE(array));
}

static bool check(bool fits, PyArrayObject *array, int threads, pd_dtype *dtype)
{
    return py_read_dtype(array, dtype) &&
           ((fits && *dtype != PD_FLOAT64 && threads >= 1 && threads <= PD_MAX_THREADS) ||
            py_fail(PyExc_ValueError, "the arrays do not fit each other, or the kernels"));
}

static PyObject *run(pd_work *work, int threads)
{
    return py_run_work(work, threads) ? Py_NewRef(Py_None) : NULL;
}

bool py_read_activation(PyObject *object, pd_activation_function *function)
{
    int kind;
    if (!PyTuple_Check(object)) {
        return py_fail(PyExc_TypeError, "expected a tuple");
    }
    if (!PyArg_ParseTuple(object, "iff", &kind, &function->linear, &function->cubic)) {
        return false;
    }
    function->kind = (pd_activation_kind)kind;
    return (kind >= 0 && kind < PD_ACTIVATION_KINDS) ||
           py_fail(PyExc_ValueError, "the kernels have no such activation");
}

static PyObject *activate(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyArrayObject *x;
    PyArrayObject *out;
    PyObject *function;
    int threads;
    pd_activation job = {.factors = NULL};
    if (!PyArg_ParseTuple(args, "O!OO!i", &PyArray_Type, &x, &function, &PyArray_Type, &out,
                          &threads) ||
        !py_read_activation(function, &job.function) ||
        !check(is_like(x, x, CONTIGUOUS) && is_like(out, x, CONTIGUOUS | WRITEABLE) &&
                   PyArray_SIZE(x) == PyArray_SIZE(out),
               x, threads, &job.dtype)) {
        return NULL;
    }
    job.x = PyArray_BYTES(x);
    job.out = PyArray_BYTES(out);
    job.count = size_of(x);
    pd_plan_activation(&job);
    return run(&job.work, threads);
}

/* Reads a contiguous array of `count` values in any dtype of the kernels, or None as NULL. */
static bool read_factors(PyObject *object, size_t count, const char **values, pd_dtype *dtype)
{
    PyArrayObject *array = (PyArrayObject *)object;
    if (object == Py_None) {
        return true;
    }
    if (!PyArray_Check(object)) {
        return py_fail(PyExc_TypeError, "expected an array or None");
    }
    *values = PyArray_BYTES(array);
    return check(is_like(array, array, CONTIGUOUS) && size_of(array) == count, array, 1, dtype);
}

/* normalize(x, gate, (kind, weight, epsilon, groups, function), out, threads). The last axis of x
 * holds the groups, one after the other. */
static PyObject *normalize(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyArrayObject *x;
    PyArrayObject *out;
    PyObject *gate;
    PyObject *norm;
    PyObject *weight;
    PyObject *function;
    int kind;
    int groups;
    int threads;
    pd_norm job = {.weight = NULL, .gate = NULL};
    if (!PyArg_ParseTuple(args, "O!OO!O!i", &PyArray_Type, &x, &gate, &PyTuple_Type, &norm,
                          &PyArray_Type, &out, &threads) ||
        !PyArg_ParseTuple(norm, "iOfiO", &kind, &weight, &job.epsilon, &groups, &function) ||
        !py_read_activation(function, &job.function) ||
        !check(is_like(x, x, CONTIGUOUS) && is_like(out, x, CONTIGUOUS | WRITEABLE) &&
                   size_of(x) == size_of(out) && kind >= 0 && kind < PD_NORM_KINDS && groups > 0 &&
                   length_of(x, -1) % (size_t)groups == 0,
               x, threads, &job.dtype) ||
        !read_factors(weight, length_of(x, -1), &job.weight, &job.weight_dtype) ||
        !read_factors(gate, size_of(x), &job.gate, &job.gate_dtype)) {
        return NULL;
    }
    job.kind = (pd_norm_kind)kind;
    job.x = PyArray_BYTES(x);
    job.out = PyArray_BYTES(out);
    job.groups = (size_t)groups;
    job.width = length_of(x, -1) / job.groups;
    job.rows = size_of(x) / job.width;
    pd_plan_norm(&job);
    return run(&job.work, threads);
}

typedef struct {
    PyArrayObject *x, *choices, *shares, *gate_up, *down, *out;
} expert_arrays;

static bool has_axes(PyArrayObject *array, int axes, PyArrayObject *model)
{
    return PyArray_NDIM(array) == axes && is_like(array, model, CONTIGUOUS);
}

/* Reads the sizes and the places, if the arrays fit each other. */
static bool read_experts(expert_arrays arrays, pd_experts *job)
{
    if (!has_axes(arrays.x, 2, arrays.x) || !has_axes(arrays.gate_up, 3, arrays.x) ||
        !has_axes(arrays.down, 3, arrays.x) ||
        !is_like(arrays.out, arrays.x, CONTIGUOUS | WRITEABLE) ||
        !has_axes(arrays.choices, 2, arrays.choices) ||
        !has_axes(arrays.shares, 2, arrays.shares)) {
        return false;
    }
    job->tokens = length_of(arrays.x, 0);
    job->width = length_of(arrays.x, 1);
    job->top_k = length_of(arrays.choices, 1);
    job->count = length_of(arrays.down, 0);
    job->inner_width = length_of(arrays.down, 2);
    job->x = PyArray_BYTES(arrays.x);
    job->gate_up = PyArray_BYTES(arrays.gate_up);
    job->down = PyArray_BYTES(arrays.down);
    job->choices = PyArray_DATA(arrays.choices);
    job->shares = PyArray_BYTES(arrays.shares);
    job->out = PyArray_BYTES(arrays.out);
    return PyArray_EquivTypenums(PyArray_TYPE(arrays.choices), NPY_INT64) &&
           PyArray_ISALIGNED(arrays.choices) && length_of(arrays.choices, 0) == job->tokens &&
           PyArray_SAMESHAPE(arrays.shares, arrays.choices) &&
           PyArray_SAMESHAPE(arrays.out, arrays.x) && length_of(arrays.down, 1) == job->width &&
           length_of(arrays.gate_up, 0) == job->count &&
           length_of(arrays.gate_up, 1) == 2 * job->inner_width &&
           length_of(arrays.gate_up, 2) == job->width;
}

static PyObject *run_experts(pd_experts *job, int threads)
{
    if (!pd_experts_fit(job)) {
        return PyErr_Format(PyExc_ValueError, "a token has chosen an expert that is not there");
    }
    void *room = malloc(pd_experts_room(job));
    if (!room) {
        return PyErr_NoMemory();
    }
    pd_group_by_expert(job, room, pd_get_kernels());
    pd_plan_expert_inputs(job, (size_t)pd_working_threads(threads));
    bool done = py_run_work(&job->work, threads);
    if (done) {
        pd_plan_expert_outputs(job, (size_t)pd_working_threads(threads));
        done = py_run_work(&job->work, threads);
    }
    free(room);
    return done ? Py_NewRef(Py_None) : NULL;
}

/* mix_experts(x, choices, shares, (gate_up, down, function), out, threads) */
static PyObject *mix_experts(PyObject *Py_UNUSED(module), PyObject *args)
{
    expert_arrays arrays;
    PyObject *experts;
    PyObject *function;
    int threads;
    pd_experts job = {.x = NULL};
    if (!PyArg_ParseTuple(args, "O!O!O!O!O!i", &PyArray_Type, &arrays.x, &PyArray_Type,
                          &arrays.choices, &PyArray_Type, &arrays.shares, &PyTuple_Type, &experts,
                          &PyArray_Type, &arrays.out, &threads) ||
        !PyArg_ParseTuple(experts, "O!O!O", &PyArray_Type, &arrays.gate_up, &PyArray_Type,
                          &arrays.down, &function) ||
        !py_read_activation(function, &job.function)) {
        return NULL;
    }
    const bool fits = read_experts(arrays, &job);
    if (!check(fits, arrays.x, threads, &job.dtype) ||
        !check(fits, arrays.shares, threads, &job.share_dtype)) {
        return NULL;
    }
    return run_experts(&job, threads);
}

enum {
    QUERIES,
    KEY_POOL,
    VALUE_POOL,
    OUT,
    KEYS,
    VALUES,
    ARRAYS
};

/* Each array is [heads, tokens or slots, size]. The new keys and values may be NULL. */
static bool read_heads(PyArrayObject *const *arrays, pd_attention *job)
{
    const int count = arrays[KEYS] ? ARRAYS : KEYS;
    for (int i = 0; i < count; i++) {
        if (PyArray_NDIM(arrays[i]) != 3 ||
            !is_like(arrays[i], arrays[0], i > QUERIES && i < KEYS ? WRITEABLE : 0)) {
            return false;
        }
    }
    job->heads = length_of(arrays[QUERIES], 0);
    job->tokens = length_of(arrays[QUERIES], 1);
    job->key_size = length_of(arrays[QUERIES], 2);
    job->pool_heads = length_of(arrays[VALUE_POOL], 0);
    job->capacity = length_of(arrays[VALUE_POOL], 1);
    job->value_size = length_of(arrays[VALUE_POOL], 2);
    pd_heads *const heads[] = {&job->queries, &job->key_pool, &job->value_pool,
                               &job->out,     &job->keys,     &job->values};
    bool fits = true;
    for (int i = 0; i < count; i++) {
        PyArrayObject *array = arrays[i];
        const bool of_keys = i == QUERIES || i == KEYS || i == KEY_POOL;
        const bool is_pool = i == KEY_POOL || i == VALUE_POOL;
        fits &= length_of(array, 0) == (i == QUERIES || i == OUT ? job->heads : job->pool_heads) &&
                length_of(array, 1) == (is_pool ? job->capacity : job->tokens) &&
                length_of(array, 2) == (of_keys ? job->key_size : job->value_size);
        *heads[i] =
            (pd_heads){PyArray_BYTES(array), PyArray_STRIDE(array, 0), PyArray_STRIDE(array, 1)};
    }
    return fits;
}

/* Reads a tuple of new keys and values, or None if the pools have them. */
static bool read_new_pair(PyObject *pair, PyArrayObject **arrays)
{
    if (pair == Py_None) {
        return true;
    }
    return PyTuple_Check(pair) ? PyArg_ParseTuple(pair, "O!O!", &PyArray_Type, &arrays[KEYS],
                                                  &PyArray_Type, &arrays[VALUES])
                               : py_fail(PyExc_TypeError, "expected a tuple or None");
}

static PyObject *run_attention(pd_attention *job, int threads)
{
    if (!pd_attention_fits(job)) {
        return PyErr_Format(PyExc_ValueError, "a token refers to a slot or head that is not there");
    }
    job->cuts = calloc(job->tokens * (job->heads / job->pool_heads) + 1, sizeof *job->cuts);
    if (!job->cuts) {
        return PyErr_NoMemory();
    }
    pd_plan_attention(job, (size_t)threads);
    PyObject *result = run(&job->work, threads);
    free(job->cuts);
    return result;
}

static PyObject *attend(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyArrayObject *arrays[ARRAYS] = {NULL};
    PyObject *new_pair;
    PyObject *given[4];
    Py_ssize_t window;
    int threads;
    pd_attention job = {.sinks = NULL};
    if (!PyArg_ParseTuple(args, "O!OO!O!OOOnffOO!i", &PyArray_Type, &arrays[QUERIES], &new_pair,
                          &PyArray_Type, &arrays[KEY_POOL], &PyArray_Type, &arrays[VALUE_POOL],
                          &given[0], &given[1], &given[2], &window, &job.scale, &job.cap, &given[3],
                          &PyArray_Type, &arrays[OUT], &threads) ||
        !read_new_pair(new_pair, arrays) ||
        !check(read_heads(arrays, &job) && window > 0, arrays[0], threads, &job.dtype)) {
        return NULL;
    }
    PyArrayObject *slots = py_vector(given[0], NPY_INT32, -1);
    PyArrayObject *starts = slots ? py_vector(given[1], NPY_INT32, (Py_ssize_t)job.tokens) : NULL;
    PyArrayObject *positions =
        starts ? py_vector(given[2], NPY_INT32, (Py_ssize_t)job.tokens) : NULL;
    PyArrayObject *sinks = positions && given[3] != Py_None
                               ? py_vector(given[3], NPY_FLOAT32, (Py_ssize_t)job.heads)
                               : NULL;
    PyObject *result = NULL;
    if (positions && !PyErr_Occurred()) {
        job.window = (size_t)window;
        job.slots = PyArray_DATA(slots);
        job.slot_count = length_of(slots, 0);
        job.starts = PyArray_DATA(starts);
        job.positions = PyArray_DATA(positions);
        job.sinks = sinks ? PyArray_DATA(sinks) : NULL;
        result = run_attention(&job, threads);
    }
    Py_XDECREF((PyObject *)slots);
    Py_XDECREF((PyObject *)starts);
    Py_XDECREF((PyObject *)positions);
    Py_XDECREF((PyObject *)sinks);
    return result;
}

/* holds(tables, values) says whether a tuple of dicts has these very values, in turn. A model has
 * thousands, which each step checks, and here none of them is read from memory. */
static PyObject *holds(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *tables;
    PyObject *values;
    if (!PyArg_ParseTuple(args, "O!O!", &PyTuple_Type, &tables, &PyTuple_Type, &values)) {
        return NULL;
    }
    const Py_ssize_t count = PyTuple_Size(values);
    Py_ssize_t seen = 0;
    for (Py_ssize_t i = 0; i < PyTuple_Size(tables); i++) {
        PyObject *value;
        for (Py_ssize_t at = 0; PyDict_Next(PyTuple_GetItem(tables, i), &at, NULL, &value);) {
            if (seen == count || value != PyTuple_GetItem(values, seen)) {
                Py_RETURN_FALSE;
            }
            seen++;
        }
    }
    return PyBool_FromLong(seen == count);
}

/* checksum(arrays, threads), of a tuple of contiguous arrays that is not empty. */
static PyObject *checksum(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *arrays;
    int threads;
    if (!PyArg_ParseTuple(args, "O!i", &PyTuple_Type, &arrays, &threads)) {
        return NULL;
    }
    pd_checksum job = {.count = (size_t)PyTuple_Size(arrays)};
    if (!job.count || threads < 1 || threads > PD_MAX_THREADS) {
        return PyErr_Format(PyExc_ValueError, "expected arrays, and a number of threads");
    }
    job.ranges = PyMem_Calloc(job.count, sizeof *job.ranges);
    if (!job.ranges) {
        return PyErr_NoMemory();
    }
    bool ok = true;
    for (size_t i = 0; ok && i < job.count; i++) {
        PyObject *item = PyTuple_GetItem(arrays, (Py_ssize_t)i);
        PyArrayObject *array = (PyArrayObject *)item;
        ok = (PyArray_Check(item) && PyArray_IS_C_CONTIGUOUS(array)) ||
             py_fail(PyExc_TypeError, "expected contiguous arrays");
        if (ok) {
            job.ranges[i].bytes = PyArray_BYTES(array);
            job.ranges[i].size = size_of(array) * (size_t)PyArray_ITEMSIZE(array);
        }
    }
    if (ok) {
        pd_plan_checksum(&job);
        ok = py_run_work(&job.work, threads);
    }
    PyMem_Free(job.ranges);
    return ok ? PyLong_FromUnsignedLongLong(job.sum) : NULL;
}

static PyObject *share_threads(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing))
{
    return PyBool_FromLong(pd_share_threads());
}

PyMethodDef py_model_functions[] = {
    {"activate", activate, METH_VARARGS, NULL},
    {"normalize", normalize, METH_VARARGS, NULL},
    {"mix_experts", mix_experts, METH_VARARGS, NULL},
    {"attend", attend, METH_VARARGS, NULL},
    {"holds", holds, METH_VARARGS, NULL},
    {"checksum", checksum, METH_VARARGS, NULL},
    {"share_threads", share_threads, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};
