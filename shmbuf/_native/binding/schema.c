#include "schema.h"

void keep_last_two(PyObject *last_two[2], PyObject *array) {
    PyObject *retired = last_two[1];
    last_two[1] = last_two[0];
    last_two[0] = Py_NewRef(array);
    Py_XDECREF(retired);
}

/* A view's base is the block, so a block with no other reference is out of the caller's reach. */
static PyObject *unused_block(struct form *form, size_t size, size_t most, bool keep_other_sizes) {
    for (int i = 0; i < 2; i++) {
        PyObject *block = form->blocks[i];
        size_t has =
            block && Py_REFCNT(block) == 1 ? (size_t)PyArray_SIZE((PyArrayObject *)block) : 0;
        if (has >= size && has <= most) {
            return Py_NewRef(block);
        }
    }
    for (int i = 0; !keep_other_sizes && i < 2; i++) {
        Py_CLEAR(form->blocks[i]);
    }
    npy_intp length = (npy_intp)size;
    PyObject *block = PyArray_SimpleNew(1, &length, NPY_UINT8);
    if (block) {
        keep_last_two(form->blocks, block);
    }
    return block;
}

PyObject *form_new_array(struct form *form, int dimensions, const npy_intp *shape, size_t size,
                         size_t most, bool keep_other_sizes) {
    PyObject *block = NULL;
    if (size >= BLOCK_REUSE_BYTES && !(block = unused_block(form, size, most, keep_other_sizes))) {
        return NULL;
    }
    Py_INCREF((PyObject *)form->dtype);
    PyObject *array = PyArray_NewFromDescr(&PyArray_Type, form->dtype, dimensions, shape, NULL,
                                           block ? PyArray_DATA((PyArrayObject *)block) : NULL,
                                           block ? NPY_ARRAY_CARRAY : 0, NULL);
    if (!array) {
        Py_XDECREF(block);
    } else if (block && PyArray_SetBaseObject((PyArrayObject *)array, block) < 0) {
        Py_CLEAR(array);
    }
    return array;
}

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
