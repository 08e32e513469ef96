/* Making a sketch of an output layer, and drawing through it. */
#include "python/rows.h"

#include "batch/sketched.h"
#include "batch/threads.h"
#include "decode/bounded.h"

/* The kernels need no alignment, which the weights of a mapped file may lack. */
static bool is_array(PyObject *object, int type, int axes, size_t size)
{
    PyArrayObject *array = (PyArrayObject *)object;
    return PyArray_Check(object) && PyArray_TYPE(array) == type && PyArray_NDIM(array) == axes &&
           PyArray_IS_C_CONTIGUOUS(array) && PyArray_ISNOTSWAPPED(array) &&
           (size_t)PyArray_SIZE(array) == size;
}

static bool is_floats(PyObject *object, size_t size)
{
    return is_array(object, NPY_FLOAT32, 1, size) && PyArray_ISALIGNED((PyArrayObject *)object);
}

/* No input of a user's can cause this, so it must not pass for a ValueError of the draw. */
static bool unfit(void)
{
    return py_fail(PyExc_RuntimeError, "the arrays do not fit each other, or the sketch");
}

/* `parts` is (weight, bias, mean, scales), and keeps them alive. */
static bool read_layer(PyObject *parts, int threads, pd_sketch *sketch)
{
    PyArrayObject *weight;
    PyObject *given[3];
    pd_product *layer = &sketch->layer;
    if (!PyArg_ParseTuple(parts, "O!OOO", &PyArray_Type, &weight, &given[0], &given[1],
                          &given[2]) ||
        !py_read_dtype(weight, &layer->linear.dtype)) {
        return false;
    }
    if (!is_array((PyObject *)weight, PyArray_TYPE(weight), 2, (size_t)PyArray_SIZE(weight)) ||
        PyArray_SIZE(weight) == 0 || layer->linear.dtype == PD_FLOAT64 || threads < 1 ||
        threads > PD_MAX_THREADS) {
        return unfit();
    }
    layer->linear.outputs = (size_t)PyArray_DIM(weight, 0);
    layer->linear.depth = (size_t)PyArray_DIM(weight, 1);
    if (layer->linear.depth > PD_MAX_SKETCH_DEPTH || layer->linear.outputs > PD_MAX_VOCAB ||
        (given[0] != Py_None &&
         !is_array(given[0], PyArray_TYPE(weight), 1, layer->linear.outputs)) ||
        !is_floats(given[1], pd_round_up(layer->linear.depth)) ||
        !is_floats(given[2], pd_round_up(layer->linear.depth))) {
        return unfit();
    }
    layer->linear.weight = PyArray_BYTES(weight);
    layer->linear.bias = given[0] == Py_None ? NULL : py_data_of(given[0]);
    sketch->mean = py_data_of(given[1]);
    sketch->scales = py_data_of(given[2]);
    return true;
}

static size_t words_of(const pd_product *layer)
{
    return pd_sketch_size(layer->linear.outputs, layer->linear.depth) / sizeof(uint32_t);
}

/* sketch(layer, threads) gives the sheets, which hold only at their own address. */
PyObject *py_sketch(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *parts;
    int threads;
    pd_sketch sketch = {.sheets = NULL};
    if (!PyArg_ParseTuple(args, "O!i", &PyTuple_Type, &parts, &threads) ||
        !read_layer(parts, threads, &sketch)) {
        return NULL;
    }
    npy_intp size = (npy_intp)(words_of(&sketch.layer) + PD_LINE);
    PyObject *sheets = PyArray_SimpleNew(1, &size, NPY_UINT32);
    if (!sheets) {
        return NULL;
    }
    sketch.sheets = py_first_line(sheets);
    pd_sketching job = {.sketch = &sketch};
    pd_plan_sketching(&job);
    if (!py_run_work(&job.work, threads)) {
        Py_CLEAR(sheets);
    }
    return sheets;
}

static bool read_request(PyObject *head, const pd_batch *batch, pd_sketched *request)
{
    PyObject *parts;
    PyObject *given[3];
    PyArrayObject *hidden;
    pd_product *layer = &request->sketch.layer;
    if (!PyArg_ParseTuple(head, "O!OOOO!i", &PyTuple_Type, &parts, &given[0], &given[1], &given[2],
                          &PyArray_Type, &hidden, &request->threads) ||
        !read_layer(parts, request->threads, &request->sketch) ||
        !py_read_dtype(hidden, &layer->dtype)) {
        return false;
    }
    if (layer->dtype == PD_FLOAT64 || layer->linear.outputs != batch->logits.vocab ||
        !is_array(given[0], NPY_UINT32, 1, words_of(layer) + PD_LINE) ||
        !is_floats(given[1], layer->linear.depth) ||
        !is_floats(given[2], pd_round_up(layer->linear.outputs)) ||
        !is_array((PyObject *)hidden, PyArray_TYPE(hidden), 2, batch->rows * layer->linear.depth)) {
        return unfit();
    }
    request->sketch.sheets = py_first_line(given[0]);
    request->typical = py_data_of(given[1]);
    request->centre = py_data_of(given[2]);
    layer->x = PyArray_BYTES(hidden);
    return true;
}

static bool draw_all(py_rows *self, pd_sketched *request, bool advancing)
{
    size_t rows[PD_SKETCHED_ROWS];
    size_t count = 0;
    bool drawn = true;
    for (size_t row = 0; drawn && row < self->count; row++) {
        if (advancing && self->rows[row].finished) {
            request->tokens[row] = self->rows[row].settings->pad_token_id;
        } else {
            drawn = !advancing || pd_row_reserve(&self->rows[row], 1) == PD_OK;
            rows[count++] = row;
        }
        if (drawn && count && (count == PD_SKETCHED_ROWS || row + 1 == self->count)) {
            PyThreadState *released = PyEval_SaveThread();
            drawn = pd_draw_sketched(request, rows, count);
            PyEval_RestoreThread(released);
            drawn &= PyErr_CheckSignals() == 0;
            count = 0;
        }
    }
    return drawn;
}

/* draw_sketched(shape, mask, advance, (layer, sheets, typical, centre, hidden, threads)), where
 * `shape` is any array like the logits. It gives what `draw` would, the number of logits that were
 * computed, and its cost in whole products. If all logits are needed, it gives None for the tokens,
 * and changes nothing. */
PyObject *py_rows_draw_sketched(PyObject *object, PyObject *args)
{
    py_rows *self = (py_rows *)object;
    PyObject *given[3];
    int advancing;
    pd_batch batch;
    if (!PyArg_ParseTuple(args, "OOpO!", &given[0], &given[1], &advancing, &PyTuple_Type,
                          &given[2]) ||
        !py_begin_step(self, &batch, given[0], given[1])) {
        return NULL;
    }
    pd_sketched request = {.batch = &batch, .rows = self->rows};
    PyObject *tokens = read_request(given[2], &batch, &request)
                           ? py_new_result(&batch, -1, NPY_INT64, (void *)&request.tokens)
                           : NULL;
    const bool drawn = tokens && draw_all(self, &request, advancing);
    const size_t count = request.computed;
    const double cost = pd_bounds_cost(pd_get_kernels(), batch.rows) +
                        (double)count / (double)pd_whole_cost(batch.logits.vocab, batch.rows);
    PyObject *result = PyErr_Occurred() ? NULL
                                        : Py_BuildValue("(Ond)", drawn ? tokens : Py_None,
                                                        (Py_ssize_t)count, cost);
    if (result && drawn && advancing) {
        py_commit_step(self, request.tokens);
    }
    py_end_step(self, &batch);
    Py_XDECREF(tokens);
    return result;
}

/* bounds_may_do(vocab) says whether every row's settings allow a draw through a sketch. */
PyObject *py_rows_bounds_may_do(PyObject *object, PyObject *argument)
{
    const py_rows *self = (py_rows *)object;
    const size_t vocab = PyLong_AsSize_t(argument);
    bool may = true;
    for (size_t row = 0; row < self->count; row++) {
        may &= pd_bounds_may_do(self->rows[row].settings, vocab);
    }
    return PyErr_Occurred() ? NULL : PyBool_FromLong(may);
}
