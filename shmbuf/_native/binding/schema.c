#include "schema.h"

bool form_parse(struct form *form, PyObject *dtype, PyObject *shape) {
    form->dtype = (PyArray_Descr *)Py_NewRef(dtype);
    form->dimensions = (int)MIN(PyTuple_Size(shape), MOST_DIMENSIONS);
    form->row_bytes = (size_t)PyDataType_ELSIZE(form->dtype);
    for (int axis = 0; axis < form->dimensions; axis++) {
        form->shape[axis] = PyLong_AsSsize_t(PyTuple_GetItem(shape, axis));
        form->row_bytes *= (size_t)form->shape[axis];
    }
    return !PyErr_Occurred();
}

bool nodes_parse(struct node **nodes, PyObject *nesting, size_t field_count) {
    Py_ssize_t count = PyTuple_Size(nesting), expected = 1;
    size_t fields = 0;
    if (!(*nodes = new_items((size_t)count, sizeof(struct node)))) {
        return false;
    }
    for (Py_ssize_t i = 0; i < count && expected > 0; i++) {
        struct node *node = &(*nodes)[i];
        if (!PyArg_ParseTuple(PyTuple_GetItem(nesting, i), "Un", &node->key, &node->members)) {
            return false;
        }
        expected += node->members - 1;
        fields += !node->members;
    }
    if (expected || fields != field_count) {
        PyErr_SetString(PyExc_ValueError, "the nesting does not agree with the fields");
    }
    return !PyErr_Occurred();
}
