#include "sample_arrays.h"

struct shape {
    int dimensions;
    npy_intp sizes[MOST_DIMENSIONS + 3];
};

static void shape_of(Storage *self, size_t index, const struct request *request, bool along,
                     struct shape *shape) {
    const struct form *form = &self->forms[index];
    shape->dimensions = 0;
    shape->sizes[shape->dimensions++] = (npy_intp)request->count;
    if (request->length) {
        shape->sizes[shape->dimensions++] = (npy_intp)steps_per_row(request);
    } else if (along) {
        shape->sizes[shape->dimensions++] = (npy_intp)request->n_step;
    }
    if (form->stacked) {
        shape->sizes[shape->dimensions++] = (npy_intp)self->storage.columns[index].frames;
    }
    for (int axis = 0; axis < form->dimensions; axis++) {
        shape->sizes[shape->dimensions++] = form->shape[axis];
    }
}

static PyObject *new_column(struct form *form, const struct shape *shape, size_t size,
                            bool is_sample) {
    /* Samples of two sizes may take turns. An export's last chunk must not come on top of the
     * others. */
    return form_new_array(form, shape->dimensions, shape->sizes, size, size, is_sample);
}

static PyObject *given_column(const struct form *form, const struct shape *shape, PyObject *given) {
    PyArrayObject *array = (PyArrayObject *)given;
    bool fits = PyArray_Check(given) && PyArray_ISCARRAY(array) &&
                has_type(array, form->dtype->type_num) && PyArray_NDIM(array) == shape->dimensions;
    for (int axis = 0; fits && axis < shape->dimensions; axis++) {
        fits = PyArray_DIM(array, axis) == shape->sizes[axis];
    }
    return fits ? Py_NewRef(given) : NULL;
}

/* With no other reference, not even a weak one or a view, an array is out of the caller's reach. */
static PyObject *small_column(struct form *form, const struct shape *shape, size_t size) {
    for (int i = 0; i < 2; i++) {
        PyArrayObject_fields *kept = (PyArrayObject_fields *)form->arrays[i];
        PyObject *array;
        if (kept && Py_REFCNT(form->arrays[i]) == 1 && !kept->weakreflist &&
            kept->descr == form->dtype && kept->flags & NPY_ARRAY_OWNDATA &&
            (array = given_column(form, shape, form->arrays[i]))) {
            return array;
        }
    }
    PyObject *array = new_column(form, shape, size, true);
    if (array) {
        keep_last_two(form->arrays, array);
    }
    return array;
}

/* A walk over the nodes. */
struct building {
    const struct request *request;
    struct selection selection;
    struct target *targets;
    const struct node *node;
    size_t column;
};

static PyObject *build_column(Storage *self, struct building *building, PyObject *given) {
    const struct request *request = building->request;
    size_t index = building->column++;
    const struct column *column = &self->storage.columns[index];
    bool along = is_along(building->selection, index);
    size_t item = column->size * column->frames * (along ? request->n_step : 1);
    struct shape shape;
    shape_of(self, index, request, along, &shape);
    struct form *form = &self->forms[index];
    size_t size = item * request->count * steps_per_row(request);
    bool is_sample = !request->ids;
    PyObject *array = given ? given_column(form, &shape, given)
                      : is_sample && size < BLOCK_REUSE_BYTES
                          ? small_column(form, &shape, size)
                          : new_column(form, &shape, size, is_sample);
    if (array) {
        building->targets[index] =
            (struct target){PyArray_DATA((PyArrayObject *)array), (ptrdiff_t)item, along};
    }
    return array;
}

/* Moves past the next node if none of its fields is picked. */
static bool skip_unpicked(struct building *building) {
    const struct node *node = building->node;
    size_t column = building->column;
    for (Py_ssize_t left = 1; left; left += node++->members - 1) {
        if (!node->members) {
            building->targets[column].data = NULL;
            if (building->selection.picked[column++]) {
                return false;
            }
        }
    }
    building->node = node;
    building->column = column;
    return true;
}

static PyObject *build_node(Storage *self, struct building *building, PyObject *given) {
    Py_ssize_t members = building->node++->members;
    if (!members) {
        return build_column(self, building, given);
    }
    PyObject *built = !given || PyDict_CheckExact(given) ? PyDict_New() : NULL;
    for (Py_ssize_t i = 0; built && i < members; i++) {
        if (building->selection.picked && skip_unpicked(building)) {
            continue;
        }
        PyObject *key = building->node->key;
        PyObject *member = given ? Py_XNewRef(PyDict_GetItemWithError(given, key)) : NULL;
        PyObject *value = given && !member ? NULL : build_node(self, building, member);
        if (!value || PyDict_SetItem(built, key, value) < 0) {
            Py_CLEAR(built);
        }
        Py_XDECREF(value);
        Py_XDECREF(member);
    }
    if (built && given && PyDict_Size(given) != PyDict_Size(built)) {
        Py_CLEAR(built);
    }
    return built;
}

PyObject *sample_fields(Storage *self, const struct request *request, struct selection selection,
                        PyObject *out, struct target *targets) {
    return build_node(self, &(struct building){request, selection, targets, self->nodes, 0},
                      out == Py_None ? NULL : out);
}
