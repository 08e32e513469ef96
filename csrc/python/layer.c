/* The type Stack: a model's layers once they are checked, and a pass through them.
 *
 * pydecode/hf/_model/stack.py names the fields of the tuples that are read here. Tuples cannot
 * change, so whoever holds the outermost one keeps all its arrays alive. */
#include "python/binding.h"

#include "batch/threads.h"
#include "model/layer.h"
#include "python/linear.h"

/* Ctrl-C is handled after this many multiplications, which take about a tenth of a second. */
#define COST_BETWEEN_SIGNALS ((size_t)1 << 33)
/* As the length of an axis. */
#define ANY_LENGTH SIZE_MAX

typedef struct {
    void *memory;
    size_t bytes;
} workspace;

typedef struct {
    PyObject ob_base;
    pd_stack stack;
    int array_type;      /* NumPy's number for the stack's dtype */
    PyObject *arguments; /* of the constructor */
    workspace spare;     /* kept for the next pass, since fresh pages are slow */
} py_stack;

static bool unfit(void)
{
    return py_fail(PyExc_ValueError, "the arrays do not fit each other, or the stack");
}

static bool is_tuple(PyObject *object)
{
    return PyTuple_Check(object) || py_fail(PyExc_TypeError, "expected a tuple");
}

static size_t length_of(PyObject *array, int axis)
{
    return (size_t)PyArray_DIM((PyArrayObject *)array, axis);
}

static bool is_array(PyObject *object, int type, int ndim)
{
    PyArrayObject *array = (PyArrayObject *)object;
    return PyArray_Check(object) && PyArray_TYPE(array) == type && PyArray_NDIM(array) == ndim &&
           PyArray_ISNOTSWAPPED(array);
}

/* Checks a contiguous array and its first axis. The kernels read a model's values at any address,
 * as the weights of a mapped file may have. */
static bool check_values(PyObject *object, int type, int ndim, size_t length)
{
    return (is_array(object, type, ndim) && PyArray_IS_C_CONTIGUOUS((PyArrayObject *)object) &&
            (length == ANY_LENGTH || length_of(object, 0) == length)) ||
           unfit();
}

static bool check_aligned(PyObject *object, int type, int ndim, size_t length)
{
    return check_values(object, type, ndim, length) &&
           (PyArray_ISALIGNED((PyArrayObject *)object) || unfit());
}

static bool read_norm(const py_stack *self, PyObject *object, size_t width, pd_norm_weights *norm)
{
    if (object == Py_None) {
        return true;
    }
    PyObject *weight;
    PyObject *bias;
    int centres;
    if (!is_tuple(object) ||
        !PyArg_ParseTuple(object, "OOfp", &weight, &bias, &norm->epsilon, &centres) ||
        !check_values(weight, self->array_type, 1, width) ||
        (bias != Py_None && !check_values(bias, self->array_type, 1, width))) {
        return false;
    }
    norm->weight = py_data_of(weight);
    norm->bias = bias == Py_None ? NULL : py_data_of(bias);
    norm->centres = centres;
    return true;
}

static bool read_linear(const py_stack *self, PyObject *object, pd_linear *linear)
{
    if (Py_TYPE(object) != py_linear_type) {
        return py_fail(PyExc_TypeError, "expected a Linear");
    }
    *linear = ((py_linear *)object)->linear;
    return linear->dtype == self->stack.dtype || unfit();
}

static bool read_attention(const py_stack *self, PyObject *object, pd_sublayer *sublayer)
{
    int is_cross;
    Py_ssize_t head_size;
    Py_ssize_t pool_heads;
    Py_ssize_t window;
    PyObject *query_norm;
    PyObject *key_norm;
    if (!is_tuple(object) ||
        !PyArg_ParseTuple(object, "nnfnpOO", &head_size, &pool_heads, &sublayer->scale, &window,
                          &is_cross, &query_norm, &key_norm)) {
        return false;
    }
    const bool has_head_norm = query_norm != Py_None || key_norm != Py_None;
    if (head_size < 1 || pool_heads < 1 || window < 1 || (is_cross && has_head_norm)) {
        return unfit();
    }
    sublayer->kind = is_cross ? PD_CROSS_ATTENTION : PD_SELF_ATTENTION;
    sublayer->head_size = (size_t)head_size;
    sublayer->pool_heads = (size_t)pool_heads;
    sublayer->window = (size_t)window;
    return read_norm(self, query_norm, sublayer->head_size, &sublayer->query_norm) &&
           read_norm(self, key_norm, sublayer->head_size, &sublayer->key_norm);
}

static bool read_sublayer(const py_stack *self, PyObject *object, pd_sublayer *sublayer)
{
    PyObject *norm;
    PyObject *inputs;
    PyObject *output;
    PyObject *attention;
    PyObject *activation;
    if (!is_tuple(object) ||
        !PyArg_ParseTuple(object, "OO!OOO", &norm, &PyTuple_Type, &inputs, &output, &attention,
                          &activation) ||
        !read_norm(self, norm, self->stack.width, &sublayer->norm) ||
        !read_linear(self, output, &sublayer->output)) {
        return false;
    }
    sublayer->input_count = (size_t)PyTuple_Size(inputs);
    if (sublayer->input_count > PD_MOST_INPUT_PROJECTIONS ||
        (attention == Py_None) == (activation == Py_None)) {
        return unfit();
    }
    for (size_t i = 0; i < sublayer->input_count; i++) {
        if (!read_linear(self, PyTuple_GetItem(inputs, (Py_ssize_t)i), &sublayer->inputs[i])) {
            return false;
        }
    }
    if (attention != Py_None) {
        return read_attention(self, attention, sublayer);
    }
    sublayer->kind = PD_FEED_FORWARD;
    return py_read_activation(activation, &sublayer->activation);
}

/* The first sublayer's output projection tells the stack's dtype and width. */
static bool read_format(py_stack *self, PyObject *first)
{
    PyObject *output = is_tuple(first) ? PyTuple_GetItem(first, 2) : NULL;
    if (!output) {
        return false;
    }
    if (Py_TYPE(output) != py_linear_type) {
        return py_fail(PyExc_TypeError, "expected a Linear");
    }
    const pd_linear *linear = &((py_linear *)output)->linear;
    static const int array_types[] = {
        [PD_FLOAT32] = NPY_FLOAT32, [PD_FLOAT16] = NPY_FLOAT16, [PD_BFLOAT16] = NPY_UINT16};
    self->stack.dtype = linear->dtype;
    self->stack.width = linear->outputs;
    self->array_type = array_types[linear->dtype];
    return true;
}

static bool read_stack(py_stack *self, PyObject *args)
{
    PyObject *given;
    PyObject *final_norm;
    int is_post_norm;
    if (!PyArg_ParseTuple(args, "O!Op", &PyTuple_Type, &given, &final_norm, &is_post_norm)) {
        return false;
    }
    const size_t count = (size_t)PyTuple_Size(given);
    if (count == 0) {
        return unfit();
    }
    pd_sublayer *sublayers = calloc(count, sizeof *sublayers);
    self->stack = (pd_stack){.sublayers = sublayers, .count = count, .is_post_norm = is_post_norm};
    if (!sublayers) {
        return py_check(PD_NO_MEMORY);
    }
    if (!read_format(self, PyTuple_GetItem(given, 0))) {
        return false;
    }
    for (size_t i = 0; i < count; i++) {
        if (!read_sublayer(self, PyTuple_GetItem(given, (Py_ssize_t)i), &sublayers[i])) {
            return false;
        }
    }
    return read_norm(self, final_norm, self->stack.width, &self->stack.final_norm) &&
           (pd_stack_fits(&self->stack) || unfit());
}

/* Stack(sublayers, final_norm, is_post_norm) */
static PyObject *stack_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    py_stack *self = (py_stack *)PyType_GenericAlloc(type, 0);
    if (self) {
        self->arguments = Py_NewRef(args);
        if (!read_stack(self, args)) {
            Py_CLEAR(self);
        }
    }
    return (PyObject *)self;
}

static void stack_dealloc(PyObject *object)
{
    py_stack *self = (py_stack *)object;
    free((void *)self->stack.sublayers);
    free(self->spare.memory);
    Py_DECREF(self->arguments);
    py_free_object(object);
}

static bool read_context(PyObject *object, size_t tokens, pd_context *context)
{
    PyObject *slots;
    PyObject *starts;
    PyObject *last_seen;
    if (!is_tuple(object) || !PyArg_ParseTuple(object, "OOO", &slots, &starts, &last_seen) ||
        !check_aligned(slots, NPY_INT32, 1, ANY_LENGTH) ||
        !check_aligned(starts, NPY_INT32, 1, tokens) ||
        !check_aligned(last_seen, NPY_INT32, 1, tokens)) {
        return false;
    }
    *context = (pd_context){py_data_of(slots), py_data_of(starts), py_data_of(last_seen),
                            .slot_count = length_of(slots, 0)};
    return true;
}

/* A pool is [heads, slots, head size]. */
static bool read_pool(const py_stack *self, PyObject *object, const pd_sublayer *sublayer,
                      pd_heads *heads)
{
    PyArrayObject *array = (PyArrayObject *)object;
    if (!check_values(object, self->array_type, 3, sublayer->pool_heads)) {
        return false;
    }
    *heads = (pd_heads){py_data_of(object), PyArray_STRIDE(array, 0), PyArray_STRIDE(array, 1)};
    return (length_of(object, 2) == sublayer->head_size && PyArray_ISWRITEABLE(array)) || unfit();
}

/* `given` has keys and values for each sublayer that attends, and then any slots of its own. */
static bool read_pools(const py_stack *self, PyObject *given, size_t slot_count, pd_pools *pools)
{
    Py_ssize_t taken = 0;
    for (size_t i = 0; i < self->stack.count; i++) {
        const pd_sublayer *sublayer = &self->stack.sublayers[i];
        if (sublayer->kind == PD_FEED_FORWARD) {
            continue;
        }
        if (taken == PyTuple_Size(given)) {
            return unfit();
        }
        PyObject *arrays = PyTuple_GetItem(given, taken++);
        PyObject *keys;
        PyObject *values;
        PyObject *slots = NULL;
        if (!is_tuple(arrays) || !PyArg_ParseTuple(arrays, "OO|O", &keys, &values, &slots) ||
            (slots && !check_aligned(slots, NPY_INT32, 1, slot_count)) ||
            !read_pool(self, keys, sublayer, &pools[i].keys) ||
            !read_pool(self, values, sublayer, &pools[i].values)) {
            return false;
        }
        pools[i].capacity = pd_min_size(length_of(keys, 1), length_of(values, 1));
        pools[i].slots = slots ? py_data_of(slots) : NULL;
    }
    return taken == PyTuple_Size(given) || unfit();
}

static bool read_rope(PyObject *object, pd_pass *pass)
{
    PyObject *cos;
    PyObject *sin;
    if (!is_tuple(object) || !PyArg_ParseTuple(object, "OO", &cos, &sin) ||
        !check_aligned(cos, NPY_FLOAT32, 2, pass->tokens) ||
        !check_aligned(sin, NPY_FLOAT32, 2, pass->tokens)) {
        return false;
    }
    pass->cos = py_data_of(cos);
    pass->sin = py_data_of(sin);
    pass->rope_size = length_of(cos, 1);
    return length_of(sin, 1) == pass->rope_size || unfit();
}

static bool read_position_bias(PyObject *object, pd_pass *pass)
{
    if (!check_aligned(object, NPY_FLOAT32, 2, ANY_LENGTH)) {
        return false;
    }
    pass->bias = py_data_of(object);
    pass->bias_heads = length_of(object, 0);
    pass->bias_reach = length_of(object, 1) / 2;
    return length_of(object, 1) % 2 == 1 || unfit();
}

/* Fills in all of a pass but its result and its workspace. */
static bool read_pass(const py_stack *self, PyObject *args, PyObject *keywords, pd_pools *pools,
                      pd_pass *pass, int *threads)
{
    static char *names[] = {"x",       "positions",     "context", "pools",         "wanted",
                            "threads", "cross_context", "rope",    "position_bias", NULL};
    PyObject *x;
    PyObject *positions;
    PyObject *context;
    PyObject *given_pools;
    PyObject *wanted;
    PyObject *cross_context = Py_None;
    PyObject *rope = Py_None;
    PyObject *bias = Py_None;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "OOOO!Oi|$OOO", names, &x, &positions,
                                     &context, &PyTuple_Type, &given_pools, &wanted, threads,
                                     &cross_context, &rope, &bias) ||
        !check_values(x, self->array_type, 2, ANY_LENGTH) ||
        !check_aligned(positions, NPY_INT32, 1, length_of(x, 0)) ||
        !check_aligned(wanted, NPY_INT32, 1, ANY_LENGTH)) {
        return false;
    }
    *pass = (pd_pass){.x = py_data_of(x),
                      .tokens = length_of(x, 0),
                      .positions = py_data_of(positions),
                      .pools = pools,
                      .wanted = py_data_of(wanted),
                      .wanted_count = length_of(wanted, 0)};
    if (pass->tokens == 0 || length_of(x, 1) != self->stack.width || *threads < 1 ||
        *threads > PD_MAX_THREADS) {
        return unfit();
    }
    return read_context(context, pass->tokens, &pass->context) &&
           read_pools(self, given_pools, pass->context.slot_count, pools) &&
           (cross_context == Py_None ||
            read_context(cross_context, pass->tokens, &pass->cross_context)) &&
           (rope == Py_None || read_rope(rope, pass)) &&
           (bias == Py_None || read_position_bias(bias, pass)) &&
           (pd_pass_fits(&self->stack, pass) ||
            py_fail(PyExc_ValueError, "a token refers to a slot or head that is not there"));
}

/* The core's threads, for a caller that has released the GIL. */
typedef struct {
    pd_team team;
    int threads;
    PyThreadState *released;
    size_t cost; /* since signals were last handled */
} python_team;

static size_t size_of_team(pd_team *team)
{
    return (size_t)pd_working_threads(((python_team *)team)->threads);
}

static bool run_job(pd_team *given, pd_work *work)
{
    python_team *team = (python_team *)given;
    const bool done = pd_run_work(work, team->threads);
    team->cost += work->cost;
    if (done && team->cost < COST_BETWEEN_SIGNALS) {
        return true;
    }
    team->cost = 0;
    PyEval_RestoreThread(team->released);
    const bool goes_on = py_check(done ? PD_OK : PD_NO_MEMORY) && PyErr_CheckSignals() == 0;
    team->released = PyEval_SaveThread();
    return goes_on;
}

/* The stack has no spare workspace meanwhile, so a pass on another thread makes its own. */
static bool run_pass(py_stack *self, pd_pass *pass, int threads)
{
    workspace room = self->spare;
    self->spare = (workspace){NULL, 0};
    const size_t bytes = pd_workspace_bytes(&self->stack, pass->tokens);
    if (room.bytes < bytes) {
        free(room.memory);
        room = (workspace){aligned_alloc(64, bytes), bytes};
    }
    if (!room.memory) {
        return py_check(PD_NO_MEMORY);
    }
    pass->workspace = room.memory;
    python_team team = {{size_of_team, run_job}, threads, PyEval_SaveThread(), .cost = 0};
    const bool done = pd_run_stack(&self->stack, pass, &team.team);
    PyEval_RestoreThread(team.released);
    free(self->spare.memory);
    self->spare = room;
    return done;
}

static PyObject *stack_run(PyObject *object, PyObject *args, PyObject *keywords)
{
    py_stack *self = (py_stack *)object;
    pd_pools *pools = calloc(self->stack.count, sizeof *pools);
    if (!pools) {
        return PyErr_NoMemory();
    }
    pd_pass pass;
    int threads;
    PyObject *out = NULL;
    if (read_pass(self, args, keywords, pools, &pass, &threads)) {
        npy_intp shape[] = {(npy_intp)pass.wanted_count, (npy_intp)self->stack.width};
        out = PyArray_SimpleNew(2, shape, self->array_type);
    }
    if (out) {
        pass.out = py_data_of(out);
        if (!run_pass(self, &pass, threads)) {
            Py_CLEAR(out);
        }
    }
    free(pools);
    return out;
}

static PyMethodDef methods[] = {
    {"run", (PyCFunction)(void (*)(void))stack_run, METH_VARARGS | METH_KEYWORDS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot type_slots[] = {
    {Py_tp_new, (void *)stack_new},
    {Py_tp_dealloc, (void *)stack_dealloc},
    {Py_tp_methods, methods},
    {0, NULL},
};

PyType_Spec py_stack_spec = {"pydecode._core.Stack", sizeof(py_stack), 0, Py_TPFLAGS_DEFAULT,
                             type_slots};
