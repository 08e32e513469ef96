/* The methods of Rows that read logits. */
#include "python/rows.h"

static bool begin(py_rows *self, pd_batch *batch, PyObject *logits, PyObject *mask)
{
    if (!py_read_batch(batch, logits, mask) || !py_is_idle(self->busy)) {
        return false;
    }
    if (batch->rows != self->count) {
        PyErr_Format(
            PyExc_ValueError,
            "logits has %zu rows, but the sampler has %zu. Pass one row of logits for each "
            "(for a model's output, logits[:, -1]); select() and add() change the rows.",
            batch->rows, self->count);
        return false;
    }
    batch->calls_back = py_any_calls_back(self->rows, self->count);
    self->busy = true;
    return true;
}

static bool read_logprob_request(PyObject *const *args, const pd_batch *batch,
                                 pd_draw_request *request, PyObject *arrays[3])
{
    const Py_ssize_t top = PyLong_AsSsize_t(args[0]);
    request->kind = args[1] == Py_True ? PD_PROCESSED : PD_RAW;
    return !PyErr_Occurred() && (request->kind == PD_PROCESSED || py_need_blas()) &&
           py_new_logprobs(batch, top, &request->logprobs, arrays);
}

/* draw(logits, mask, advance) gives tokens; draw(logits, mask, advance, top, processed) gives
 * (tokens, logprobs, top_tokens, top_logprobs). */
PyObject *py_rows_draw(PyObject *object, PyObject *const *args, Py_ssize_t count)
{
    py_rows *self = (py_rows *)object;
    if (count != 3 && count != 5) {
        return PyErr_Format(PyExc_TypeError, "draw takes 3 or 5 arguments");
    }
    pd_batch batch;
    if (!begin(self, &batch, args[0], args[1])) {
        return NULL;
    }
    pd_draw_request request = {.rows = self->rows, .advancing = args[2] == Py_True};
    PyObject *arrays[3] = {NULL, NULL, NULL};
    PyObject *tokens = py_new_result(&batch, -1, NPY_INT64, (void *)&request.tokens);
    PyObject *result = NULL;
    if (tokens && (count == 3 || read_logprob_request(args + 3, &batch, &request, arrays)) &&
        py_run(&batch, pd_draw_job, &request)) {
        result = count == 3 ? PyArray_Return((PyArrayObject *)Py_NewRef(tokens))
                            : PyTuple_Pack(4, tokens, arrays[0], arrays[1], arrays[2]);
    }
    for (size_t i = 0; result && request.advancing && i < self->count; i++) {
        if (!self->rows[i].finished) {
            pd_row_commit(&self->rows[i], (int32_t)request.tokens[i]);
        }
    }
    self->busy = false;
    Py_XDECREF(tokens);
    for (size_t i = 0; i < 3; i++) {
        Py_XDECREF(arrays[i]);
    }
    return result;
}

/* write(logits, mask, as_probs) */
PyObject *py_rows_write(PyObject *object, PyObject *args)
{
    py_rows *self = (py_rows *)object;
    PyObject *logits;
    PyObject *mask;
    int as_probs;
    pd_batch batch;
    if (!PyArg_ParseTuple(args, "OOp", &logits, &mask, &as_probs) ||
        !begin(self, &batch, logits, mask)) {
        return NULL;
    }
    pd_write_request request = {.rows = self->rows, .as_probs = as_probs};
    PyObject *result =
        py_new_result(&batch, (Py_ssize_t)batch.logits.vocab, NPY_FLOAT32, (void *)&request.out);
    if (result && !py_run(&batch, pd_write_job, &request)) {
        Py_CLEAR(result);
    }
    self->busy = false;
    return result;
}
