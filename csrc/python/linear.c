/* The type Linear, which holds a layer's weights once they are checked, and its product. */
#include "python/linear.h"

#include "batch/threads.h"
#include "model/coarse.h"

PyTypeObject *py_linear_type;

static bool unfit(void)
{
    return py_fail(PyExc_ValueError, "the arrays do not fit each other, or the kernels");
}

/* The kernels need no alignment, which the weights of a mapped file may lack. */
static bool read_array(PyObject *object, pd_dtype *dtype)
{
    PyArrayObject *array = (PyArrayObject *)object;
    if (!PyArray_Check(object) || PyArray_NDIM(array) == 0 || PyArray_SIZE(array) == 0 ||
        !PyArray_IS_C_CONTIGUOUS(array) || !PyArray_ISNOTSWAPPED(array)) {
        return unfit();
    }
    return py_read_dtype(array, dtype) && (*dtype != PD_FLOAT64 || unfit());
}

static size_t size_of(PyObject *array)
{
    return (size_t)PyArray_SIZE((PyArrayObject *)array);
}

static size_t width_of(PyObject *object)
{
    PyArrayObject *array = (PyArrayObject *)object;
    return (size_t)PyArray_DIM(array, PyArray_NDIM(array) - 1);
}

static bool check_threads(long threads)
{
    return (threads >= 1 && threads <= PD_MAX_THREADS) || unfit();
}

static PyObject *holding(pd_linear linear, PyObject *weight, PyObject *bias)
{
    py_linear *self = (py_linear *)PyType_GenericAlloc(py_linear_type, 0);
    if (self) {
        self->linear = linear;
        self->weight = Py_NewRef(weight);
        self->bias = Py_NewRef(bias);
    }
    return (PyObject *)self;
}

static bool read_bias(PyObject *bias, pd_linear *linear)
{
    pd_dtype dtype;
    if (bias == Py_None) {
        return true;
    }
    if (!read_array(bias, &dtype)) {
        return false;
    }
    linear->bias = py_data_of(bias);
    return (dtype == linear->dtype && size_of(bias) == linear->outputs) || unfit();
}

/* Linear(weight, bias, transposed) */
static PyObject *linear_new(PyTypeObject *Py_UNUSED(type), PyObject *args,
                            PyObject *Py_UNUSED(keywords))
{
    PyObject *weight;
    PyObject *bias;
    int transposed;
    pd_linear linear = {.bias = NULL};
    if (!PyArg_ParseTuple(args, "OOp", &weight, &bias, &transposed) ||
        !read_array(weight, &linear.dtype) ||
        !(PyArray_NDIM((PyArrayObject *)weight) == 2 || unfit())) {
        return NULL;
    }
    linear.weight = py_data_of(weight);
    linear.layout = transposed ? PD_BY_INPUT : PD_BY_OUTPUT;
    linear.depth = (size_t)PyArray_DIM((PyArrayObject *)weight, transposed ? 0 : 1);
    linear.outputs = (size_t)PyArray_DIM((PyArrayObject *)weight, transposed ? 1 : 0);
    return read_bias(bias, &linear) ? holding(linear, weight, bias) : NULL;
}

static void linear_dealloc(PyObject *object)
{
    py_linear *self = (py_linear *)object;
    Py_DECREF(self->weight);
    Py_DECREF(self->bias);
    py_free_object(object);
}

/* Fills `words`, which has a cache line to spare, and returns the layer that reads them. */
static PyObject *fill_copy(const pd_linear *linear, PyObject *words, PyObject *bias, int threads)
{
    char *start = py_first_line(words);
    pd_coarsening job = {.linear = linear, .copy = start};
    pd_plan_coarsening(&job);
    pd_linear copy = *linear;
    copy.layout = PD_COARSE;
    copy.weight = start;
    copy.bias = bias == Py_None ? NULL : py_data_of(bias);
    return py_run_work(&job.work, threads) ? holding(copy, words, bias) : NULL;
}

/* coarse(threads) gives a 4-bit copy, which shares no memory with this layer. */
static PyObject *coarse(PyObject *object, PyObject *argument)
{
    const py_linear *self = (py_linear *)object;
    const long threads = PyLong_AsLong(argument);
    if (!check_threads(threads)) {
        return NULL;
    }
    if (self->linear.layout == PD_COARSE) {
        return Py_NewRef(object);
    }
    npy_intp size = (npy_intp)(pd_coarse_size(&self->linear) + 64);
    PyObject *words = PyArray_SimpleNew(1, &size, NPY_UINT8);
    if (!words) {
        return NULL;
    }
    PyObject *bias = self->bias == Py_None
                         ? Py_NewRef(Py_None)
                         : PyArray_NewCopy((PyArrayObject *)self->bias, NPY_CORDER);
    PyObject *copy = bias ? fill_copy(&self->linear, words, bias, (int)threads) : NULL;
    Py_DECREF(words);
    Py_XDECREF(bias);
    return copy;
}

static PyObject *get_nbytes(PyObject *object, void *Py_UNUSED(closure))
{
    return PyLong_FromSsize_t(PyArray_NBYTES((PyArrayObject *)((py_linear *)object)->weight));
}

PyObject *py_product(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *x;
    py_linear *layer;
    PyObject *out;
    int threads;
    pd_dtype out_dtype;
    pd_product job = {.x = NULL};
    if (!PyArg_ParseTuple(args, "OO!Oi", &x, py_linear_type, &layer, &out, &threads) ||
        !read_array(x, &job.dtype) || !read_array(out, &out_dtype) || !check_threads(threads)) {
        return NULL;
    }
    job.linear = layer->linear;
    job.rows = size_of(x) / job.linear.depth;
    if (width_of(x) != job.linear.depth || width_of(out) != job.linear.outputs ||
        size_of(out) / job.linear.outputs != job.rows || out_dtype != job.dtype ||
        !PyArray_ISWRITEABLE((PyArrayObject *)out)) {
        unfit();
        return NULL;
    }
    job.x = py_data_of(x);
    job.out = py_data_of(out);
    pd_plan_product(&job, (size_t)pd_working_threads(threads));
    return py_run_work(&job.work, threads) ? Py_NewRef(Py_None) : NULL;
}

static PyMethodDef methods[] = {
    {"coarse", coarse, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static PyGetSetDef attributes[] = {
    {"nbytes", get_nbytes, NULL, NULL, NULL},
    {NULL, NULL, NULL, NULL, NULL},
};

static PyType_Slot slots[] = {
    {Py_tp_new, (void *)linear_new},
    {Py_tp_dealloc, (void *)linear_dealloc},
    {Py_tp_methods, methods},
    {Py_tp_getset, attributes},
    {0, NULL},
};

PyType_Spec py_linear_spec = {"pydecode._core.Linear", sizeof(py_linear), 0, Py_TPFLAGS_DEFAULT,
                              slots};
