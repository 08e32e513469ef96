/* Settings(config, values, order): a config in the form that the core reads. Immutable. */
#include "python/binding.h"

#include "decode/stages.h"

PyTypeObject *py_settings_type;

static bool read_number(PyObject *value, double *out)
{
    *out = PyFloat_AsDouble(value);
    return !PyErr_Occurred();
}

static bool read_size(PyObject *value, size_t *out)
{
    *out = PyLong_AsSize_t(value);
    return !PyErr_Occurred();
}

static bool read_integer(PyObject *value, int64_t *out)
{
    *out = PyLong_AsLongLong(value);
    return !PyErr_Occurred();
}

static bool read_floats(PyObject *value, pd_floats *out)
{
    PyArrayObject *array = py_vector(value, NPY_FLOAT32, -1);
    if (!array) {
        return false;
    }
    out->count = (size_t)PyArray_DIM(array, 0);
    out->values = malloc((out->count + 1) * sizeof *out->values);
    if (out->values) {
        memcpy(out->values, PyArray_DATA(array), out->count * sizeof *out->values);
    }
    Py_DECREF(array);
    return py_check(out->values ? PD_OK : PD_NO_MEMORY);
}

/* function(ids, values, prompt, generated, step, memory) returns a result and the next memory. */
static PyObject *call_with_row(PyObject *function, PyObject *ids, PyObject *values,
                               const pd_survivors *survivors)
{
    const py_place *place = survivors->caller;
    PyObject *prompt = py_token_array(survivors->prompt.ids, survivors->prompt.count);
    PyObject *generated =
        prompt ? py_token_array(survivors->generated.ids, survivors->generated.count) : NULL;
    PyObject *memory = generated ? PyList_GetItem(place->memories, place->row) : NULL;
    PyObject *pair = memory ? PyObject_CallFunction(function, "OOOOKO", ids, values, prompt,
                                                    generated, survivors->step + 0ULL, memory)
                            : NULL;
    PyObject *result = NULL;
    const bool ok = pair && PyArg_ParseTuple(pair, "OO", &result, &memory) &&
                    PyList_SetItem(place->memories, place->row, Py_NewRef(memory)) == 0;
    result = ok ? Py_NewRef(result) : NULL;
    Py_XDECREF(prompt);
    Py_XDECREF(generated);
    Py_XDECREF(pair);
    return result;
}

/* A stage that knows its row comes in a tuple of one. */
static PyObject *result_of(PyObject *stage, PyObject *ids, PyObject *values,
                           const pd_survivors *survivors)
{
    return PyTuple_Check(stage) ? call_with_row(PyTuple_GetItem(stage, 0), ids, values, survivors)
                                : PyObject_CallFunctionObjArgs(stage, ids, values, NULL);
}

/* Has the pending exception name the row whose stage raised it: see blame_rows in errors.py. */
static void blame_row(const py_place *place)
{
    PyObject *type;
    PyObject *error;
    PyObject *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    PyObject *blame = Py_BuildValue("([n]O)", place->row, Py_None);
    if (!blame || PyObject_SetAttrString(error, "_pydecode_blame", blame) < 0) {
        PyErr_Clear(); /* it then names no row */
    }
    Py_XDECREF(blame);
    PyErr_Restore(type, error, traceback);
}

/* function(ids, values) returns booleans that keep, or new values, one for each and with no NaN. */
static bool call_stage(void *function, pd_survivors *survivors)
{
    npy_intp count = (npy_intp)survivors->count;
    PyObject *ids = PyErr_Occurred() ? NULL : py_token_array(survivors->ids, survivors->count);
    PyObject *values = ids ? PyArray_SimpleNew(1, &count, NPY_FLOAT64) : NULL;
    if (values) {
        memcpy(PyArray_DATA((PyArrayObject *)values), survivors->values,
               survivors->count * sizeof(double));
    }
    PyObject *result = values ? result_of(function, ids, values, survivors) : NULL;
    if (values && !result) {
        blame_row(survivors->caller);
    }
    PyArrayObject *array = result ? py_vector(result, NPY_FLOAT64, count) : NULL;
    if (array) {
        survivors->replaced = !PyArray_Check(result) || !PyArray_ISBOOL((PyArrayObject *)result);
        const double *given = PyArray_DATA(array);
        for (size_t i = 0; i < survivors->count; i++) {
            survivors->values[i] = survivors->replaced || given[i] != 0 ? given[i] : -INFINITY;
        }
    }
    Py_XDECREF(ids);
    Py_XDECREF(values);
    Py_XDECREF(result);
    Py_XDECREF((PyObject *)array);
    return array != NULL;
}

static bool read_order(PyObject *order, pd_settings *settings)
{
    if (PyTuple_Size(order) > PD_MAX_STAGES) {
        PyErr_Format(PyExc_ValueError, "order can switch on at most %d stages", PD_MAX_STAGES);
        return false;
    }
    for (Py_ssize_t i = 0; i < PyTuple_Size(order); i++) {
        PyObject *item = PyTuple_GetItem(order, i);
        const char *name = PyUnicode_Check(item) ? PyUnicode_AsUTF8AndSize(item, NULL) : "user";
        const int stage = name ? pd_stage_index(name) : -1;
        if (stage < 0) {
            return py_fail(PyExc_ValueError, "order names a stage that the core lacks");
        }
        if (stage == pd_stage_index("user")) {
            settings->functions[i] = item;
            settings->call = call_stage;
        }
        settings->order[settings->stage_count++] = (uint8_t)stage;
    }
    return true;
}

static PyObject *field(PyObject *values, const char *name)
{
    PyObject *value = PyDict_GetItemString(values, name);
    return value ? value : PyErr_Format(PyExc_KeyError, "%s", name);
}

static bool read_fields(PyObject *values, pd_settings *settings)
{
    PyObject *value = NULL;
    bool ok = true;
#define READ(reader, name)                                                                         \
    value = ok ? field(values, #name) : NULL;                                                      \
    ok = value && reader(value, &settings->name);
#define READ_NUMBER(name) READ(read_number, name)
#define READ_SIZE(name) READ(read_size, name)
#define READ_TOKENS(name) READ(py_read_tokens, name)
#define READ_SEQUENCES(name) READ(py_read_phrases, name)
#define READ_FLOATS(name) READ(read_floats, name)
    PD_SETTINGS(READ_NUMBER, READ_SIZE, READ_TOKENS, READ_SEQUENCES, READ_FLOATS)
    READ(read_integer, pad_token_id)
    return ok && (settings->bias_values.count == settings->logit_bias.count ||
                  py_fail(PyExc_ValueError, "logit_bias needs one value for each key"));
}

static PyObject *settings_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    PyObject *config;
    PyObject *values;
    PyObject *order;
    if (!PyArg_ParseTuple(args, "OO!O!", &config, &PyDict_Type, &values, &PyTuple_Type, &order)) {
        return NULL;
    }
    py_settings *self = (py_settings *)PyType_GenericAlloc(type, 0);
    if (!self || !read_fields(values, &self->settings) || !read_order(order, &self->settings)) {
        Py_XDECREF((PyObject *)self);
        return NULL;
    }
    pd_settings_finish(&self->settings);
    self->config = Py_NewRef(config);
    self->order = Py_NewRef(order);
    return (PyObject *)self;
}

static void settings_dealloc(PyObject *object)
{
    py_settings *self = (py_settings *)object;
    pd_settings_free(&self->settings);
    Py_XDECREF(self->config);
    Py_XDECREF(self->order);
    py_free_object(object);
}

static PyType_Slot slots[] = {
    {Py_tp_new, (void *)settings_new},
    {Py_tp_dealloc, (void *)settings_dealloc},
    {0, NULL},
};

PyType_Spec py_settings_spec = {"pydecode._core.Settings", sizeof(py_settings), 0,
                                Py_TPFLAGS_DEFAULT, slots};
