/* The type Linear: the weights of a linear layer, which were checked when it was made. */
#ifndef PD_PYTHON_LINEAR_H
#define PD_PYTHON_LINEAR_H

#include "python/binding.h"

#include "model/product.h"

typedef struct {
    PyObject ob_base;
    pd_linear linear;
    PyObject *weight, *bias; /* the arrays that it points into; `bias` may be None */
} py_linear;

extern PyType_Spec py_linear_spec;
extern PyTypeObject *py_linear_type;

/* product(x, linear, out, threads) */
PyObject *py_product(PyObject *module, PyObject *args);

#endif
