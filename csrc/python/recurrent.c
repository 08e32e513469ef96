/* A model's convolutions and recurrences. Each function writes `out` and the segments' targets. */
#include "python/binding.h"

#include "batch/threads.h"
#include "model/convolution.h"
#include "model/recurrence.h"

/* The vectors that a call has converted: three of segments, and up to four of a rule. */
typedef struct {
    PyArrayObject *arrays[7];
    size_t count;
} held_vectors;

/* Returns the vector's data, or NULL after an error, which may be an earlier one. */
static const void *hold(held_vectors *held, PyObject *object, int type, size_t length)
{
    PyArrayObject *array = PyErr_Occurred() ? NULL : py_vector(object, type, (Py_ssize_t)length);
    if (!array) {
        return NULL;
    }
    held->arrays[held->count++] = array;
    return PyArray_DATA(array);
}

static PyObject *release(held_vectors *held, bool is_done)
{
    while (held->count) {
        Py_DECREF(held->arrays[--held->count]);
    }
    return is_done ? Py_NewRef(Py_None) : NULL;
}

/* 0 if the array has no such axis. */
static size_t axis_length(PyArrayObject *array, int axis)
{
    return axis < PyArray_NDIM(array) ? (size_t)PyArray_DIM(array, axis) : 0;
}

/* Whether an array has this type, this shape, these flags, and adjacent last items. */
static bool is_array(PyArrayObject *array, int type, int ndim, const size_t *shape, int flags)
{
    bool fits = PyArray_TYPE(array) == type && PyArray_NDIM(array) == ndim &&
                PyArray_ISNOTSWAPPED(array) && PyArray_CHKFLAGS(array, flags);
    for (int axis = 0; fits && axis < ndim; axis++) {
        fits = axis_length(array, axis) == shape[axis];
    }
    return fits && (shape[ndim - 1] == 1 || PyArray_SIZE(array) == 0 ||
                    PyArray_STRIDE(array, ndim - 1) == PyArray_ITEMSIZE(array));
}

static bool check_fit(bool fits, pd_dtype dtype, int threads)
{
    return (fits && dtype != PD_FLOAT64 && threads >= 1 && threads <= PD_MAX_THREADS) ||
           py_fail(PyExc_ValueError, "the arrays do not fit each other, or the kernels");
}

/* From a tuple of the ends, the sources and the targets. */
static bool read_segments(PyObject *tuple, size_t tokens, size_t capacity, held_vectors *held,
                          pd_segments *segments)
{
    PyArrayObject *ends;
    PyObject *sources;
    PyObject *targets;
    if (!PyArg_ParseTuple(tuple, "O!OO", &PyArray_Type, &ends, &sources, &targets)) {
        return false;
    }
    segments->count = axis_length(ends, 0);
    segments->ends = hold(held, (PyObject *)ends, NPY_INT32, segments->count);
    segments->sources = hold(held, sources, NPY_INT32, segments->count);
    segments->targets = hold(held, targets, NPY_INT32, segments->count);
    if (!segments->ends || !segments->sources || !segments->targets) {
        return false;
    }
    return pd_segments_fit(*segments, tokens, capacity) ||
           py_fail(PyExc_ValueError, "a segment refers to a token or state that is not there");
}

static PyObject *convolve(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyArrayObject *x;
    PyArrayObject *weight;
    PyObject *bias;
    int applies_silu;
    PyArrayObject *states;
    PyObject *segments;
    PyArrayObject *out;
    int threads;
    pd_convolution job;
    if (!PyArg_ParseTuple(args, "O!O!OpO!O!O!i", &PyArray_Type, &x, &PyArray_Type, &weight, &bias,
                          &applies_silu, &PyArray_Type, &states, &PyTuple_Type, &segments,
                          &PyArray_Type, &out, &threads) ||
        !py_read_dtype(x, &job.dtype)) {
        return NULL;
    }
    job.tokens = axis_length(x, 0);
    job.channels = axis_length(x, 1);
    job.taps = axis_length(weight, 1);
    const size_t x_shape[] = {job.tokens, job.channels};
    const size_t weight_shape[] = {job.channels, job.taps};
    const size_t pool_shape[] = {axis_length(states, 0), job.taps - 1, job.channels};
    const int type = PyArray_TYPE(x);
    const bool has_bias =
        PyArray_Check(bias) && is_array((PyArrayObject *)bias, type, 1, &job.channels, 0);
    const bool fits = job.tokens && job.channels && job.taps && (has_bias || bias == Py_None) &&
                      is_array(x, type, 2, x_shape, 0) &&
                      is_array(weight, type, 2, weight_shape, NPY_ARRAY_C_CONTIGUOUS) &&
                      is_array(states, type, 3, pool_shape, NPY_ARRAY_CARRAY) &&
                      is_array(out, type, 2, x_shape, NPY_ARRAY_CARRAY);
    held_vectors held = {.count = 0};
    if (!check_fit(fits, job.dtype, threads) ||
        !read_segments(segments, job.tokens, pool_shape[0], &held, &job.segments)) {
        return release(&held, false);
    }
    job.x = PyArray_BYTES(x);
    job.x_stride = PyArray_STRIDE(x, 0);
    job.weight = PyArray_BYTES(weight);
    job.bias = has_bias ? py_data_of(bias) : NULL;
    job.applies_silu = applies_silu;
    job.states = PyArray_BYTES(states);
    job.out = PyArray_BYTES(out);
    pd_plan_convolution(&job, (size_t)pd_working_threads(threads));
    return release(&held, py_run_work(&job.work, threads));
}

/* Of an array of [tokens, heads, size]. */
static pd_heads heads_of(PyArrayObject *array)
{
    return (pd_heads){PyArray_BYTES(array), PyArray_STRIDE(array, 1), PyArray_STRIDE(array, 0)};
}

/* Reads (queries, keys, values, rule, states, segments, out, threads), and hands back the rule. */
static bool read_recurrence(PyObject *args, pd_recurrence *job, PyObject **rule, int *threads,
                            held_vectors *held)
{
    PyArrayObject *queries;
    PyArrayObject *keys;
    PyArrayObject *values;
    PyArrayObject *states;
    PyObject *segments;
    PyArrayObject *out;
    if (!PyArg_ParseTuple(args, "O!O!O!O!O!O!O!i", &PyArray_Type, &queries, &PyArray_Type, &keys,
                          &PyArray_Type, &values, &PyTuple_Type, rule, &PyArray_Type, &states,
                          &PyTuple_Type, &segments, &PyArray_Type, &out, threads) ||
        !py_read_dtype(values, &job->dtype) || !py_read_dtype(out, &job->out_dtype)) {
        return false;
    }
    job->tokens = axis_length(values, 0);
    job->heads = axis_length(values, 1);
    job->value_size = axis_length(values, 2);
    job->key_heads = axis_length(keys, 1);
    job->key_size = axis_length(keys, 2);
    const size_t capacity = axis_length(states, 0);
    const size_t key_shape[] = {job->tokens, job->key_heads, job->key_size};
    const size_t value_shape[] = {job->tokens, job->heads, job->value_size};
    const size_t pool_shape[] = {capacity, job->heads, job->key_size, job->value_size};
    const int type = PyArray_TYPE(values);
    const bool fits = PyArray_SIZE(values) && job->key_size && job->key_heads &&
                      job->heads % job->key_heads == 0 && job->out_dtype != PD_FLOAT64 &&
                      is_array(queries, type, 3, key_shape, 0) &&
                      is_array(keys, type, 3, key_shape, 0) &&
                      is_array(values, type, 3, value_shape, 0) &&
                      is_array(states, NPY_FLOAT32, 4, pool_shape, NPY_ARRAY_CARRAY) &&
                      is_array(out, PyArray_TYPE(out), 3, value_shape, NPY_ARRAY_CARRAY);
    if (!check_fit(fits, job->dtype, *threads)) {
        return false;
    }
    job->queries = heads_of(queries);
    job->keys = heads_of(keys);
    job->values = heads_of(values);
    job->out = heads_of(out);
    job->states = PyArray_DATA(states);
    return read_segments(segments, job->tokens, capacity, held, &job->segments);
}

static bool run_recurrence(pd_recurrence *job, int threads)
{
    pd_plan_recurrence(job, (size_t)pd_working_threads(threads));
    return py_run_work(&job->work, threads);
}

static PyObject *delta_rule(PyObject *Py_UNUSED(module), PyObject *args)
{
    pd_delta_rule delta;
    pd_recurrence job = {.delta = &delta};
    held_vectors held = {.count = 0};
    PyObject *rule;
    int threads;
    PyObject *log_decays;
    PyObject *betas;
    int normalizes;
    if (!read_recurrence(args, &job, &rule, &threads, &held) ||
        !PyArg_ParseTuple(rule, "OOp", &log_decays, &betas, &normalizes)) {
        return release(&held, false);
    }
    delta.log_decays = hold(&held, log_decays, NPY_FLOAT32, job.tokens * job.heads);
    delta.betas = hold(&held, betas, NPY_FLOAT32, job.tokens * job.heads);
    delta.normalizes = normalizes;
    return release(&held, !PyErr_Occurred() && run_recurrence(&job, threads));
}

static PyObject *selective_scan(PyObject *Py_UNUSED(module), PyObject *args)
{
    pd_selective_scan scan;
    pd_recurrence job = {.scan = &scan};
    held_vectors held = {.count = 0};
    PyObject *rule;
    int threads;
    PyObject *steps;
    PyObject *biases;
    PyObject *log_rates;
    PyObject *skips;
    if (!read_recurrence(args, &job, &rule, &threads, &held) ||
        !PyArg_ParseTuple(rule, "OOOOff", &steps, &biases, &log_rates, &skips, &scan.least_step,
                          &scan.most_step)) {
        return release(&held, false);
    }
    scan.steps = hold(&held, steps, NPY_FLOAT32, job.tokens * job.heads);
    scan.biases = hold(&held, biases, NPY_FLOAT32, job.heads);
    scan.log_rates = hold(&held, log_rates, NPY_FLOAT32, job.heads);
    scan.skips = hold(&held, skips, NPY_FLOAT32, job.heads);
    return release(&held, !PyErr_Occurred() && run_recurrence(&job, threads));
}

PyMethodDef py_recurrent_functions[] = {
    {"convolve", convolve, METH_VARARGS, NULL},
    {"delta_rule", delta_rule, METH_VARARGS, NULL},
    {"selective_scan", selective_scan, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
