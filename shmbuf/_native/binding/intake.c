#include "intake.h"

#include "numbers.h"

/* Python will meet the same error, and explain it. One such as KeyboardInterrupt must stand. */
static PyObject *forgiving(PyObject *result) {
    if (!result && PyErr_ExceptionMatches(PyExc_Exception)) {
        PyErr_Clear();
    }
    return result;
}

static PyObject *convert(PyObject *converter, PyObject *value) {
    return converter ? forgiving(PyObject_CallFunctionObjArgs(converter, value, NULL)) : NULL;
}

/* Takes over the reference, which may be NULL. */
static inline void *hold(struct intake *intake, PyObject *object) {
    if (object) {
        intake->held[intake->held_count++] = object;
    }
    return object;
}

/* Memory that lasts until `intake_close`. */
static char *room_for(struct intake *intake, size_t size) {
    if (size > ROOM_ON_STACK - intake->room_used) {
        PyObject *bytes = hold(intake, PyBytes_FromStringAndSize(NULL, (Py_ssize_t)size));
        return bytes ? PyBytes_AsString(bytes) : NULL;
    }
    char *room = intake->room + intake->room_used;
    intake->room_used += (size + 7) / 8 * 8;
    return room;
}

/* How many levels of the list that this array was made from may hold a masked array. Its single
 * numbers need a look only if there is a NaN, which is what NumPy makes of a masked one. */
static int depth_of_masks(PyArrayObject *array) {
    const double *numbers = PyArray_DATA(array);
    npy_intp count = PyArray_TYPE(array) == NPY_FLOAT64 ? PyArray_SIZE(array) : 0;
    bool any_nan = false;
    for (npy_intp i = 0; i < count; i++) {
        any_nan |= isnan(numbers[i]) != 0;
    }
    return PyArray_NDIM(array) - 1 + any_nan;
}

/* Whether a list holds only plain arrays and lists. NumPy would drop a masked array's mask. */
static bool has_plain_parts(PyObject *value, int depth) {
    bool is_list = PyList_CheckExact(value);
    if (!is_list && !PyTuple_CheckExact(value)) {
        return !PyArray_Check(value) || PyArray_CheckExact(value);
    }
    for (Py_ssize_t i = 0; depth > 0 && i < Py_SIZE(value); i++) {
        PyObject *part = is_list ? PyList_GetItem(value, i) : PyTuple_GetItem(value, i);
        if (!has_plain_parts(part, depth - 1)) {
            return false;
        }
    }
    return true;
}

/* The value as an array, which is held. */
static PyArrayObject *array_of(struct intake *intake, PyObject *value) {
    PyObject *array;
    if (PyArray_CheckExact(value)) {
        array = Py_NewRef(value);
    } else if (PyList_CheckExact(value) || PyTuple_CheckExact(value) ||
               PyArray_IsScalar(value, Number) || PyArray_IsPythonNumber(value) ||
               PyArray_IsScalar(value, Bool)) {
        array = forgiving(PyArray_FromAny(value, NULL, 0, 0, 0, NULL));
        if (array && !has_plain_parts(value, depth_of_masks((PyArrayObject *)array))) {
            Py_CLEAR(array);
        }
    } else {
        array = convert(intake->converters->to_array, value);
    }
    return hold(intake, array) && PyArray_CheckExact(array) ? (PyArrayObject *)array : NULL;
}

static inline bool has_shape(struct intake *intake, PyArrayObject *array, const struct form *form) {
    int leading = !intake->single;
    const npy_intp *shape = PyArray_DIMS(array);
    if (PyArray_NDIM(array) != form->dimensions + leading) {
        return false;
    }
    for (int axis = 0; axis < form->dimensions; axis++) {
        if (shape[axis + leading] != form->shape[axis]) {
            return false;
        }
    }
    if (leading && intake->rows < 0) {
        intake->rows = shape[0];
    }
    return !leading || shape[0] == intake->rows;
}

/* False unless the elements of a row are all the same step apart, which holds if it is contiguous.
 */
static bool grid_of(const struct intake *intake, PyArrayObject *array, struct grid *grid) {
    *grid = (struct grid){PyArray_DATA(array), intake->single ? 0 : PyArray_STRIDE(array, 0),
                          PyArray_ITEMSIZE(array), (size_t)intake->rows, 1};
    if (!PyArray_SIZE(array)) {
        grid->elements = 0;
        return true;
    }
    for (int axis = PyArray_NDIM(array) - 1; axis >= !intake->single; axis--) {
        if (PyArray_DIM(array, axis) == 1) {
            continue;
        }
        if (grid->elements == 1) {
            grid->step = PyArray_STRIDE(array, axis);
        } else if (PyArray_STRIDE(array, axis) != grid->step * (ptrdiff_t)grid->elements) {
            return false;
        }
        grid->elements *= (size_t)PyArray_DIM(array, axis);
    }
    return true;
}

/* A field's only dtype that NumPy does not have is bfloat16. */
static enum number stored_number(const struct intake *intake, size_t index) {
    enum number number = number_of(intake->schema.forms[index].dtype->type_num);
    return number == NUMBER_OTHER ? NUMBER_BFLOAT16 : number;
}

/* Checks the range now. The cast itself waits for the rows to be packed, where that can be done and
 * spares a large copy. */
static bool take_cast(struct intake *intake, size_t index, const struct cast *cast,
                      const struct grid *grid) {
    const struct storage *storage = intake->storage;
    size_t size = intake->schema.forms[index].row_bytes, bytes = size * grid->rows;
    bool later = bytes > ROOM_ON_STACK - intake->room_used && grid->elements > 1 && storage &&
                 is_only_packed(storage, index);
    char *room = later ? NULL : room_for(intake, bytes);
    if (!later && !room) {
        return false;
    }
    bool fits;
    RUN_WITHOUT_GIL(bytes >= GIL_FREE_BYTES, {
        fits = !cast->fits || cast->fits(grid);
        if (fits && !later) {
            cast->copy(room, size, grid);
        }
    });
    if (!later) {
        intake->sources[index] = (struct source){room, (ptrdiff_t)size};
        return fits;
    }
    if (!intake->any_casting) {
        memset(intake->castings, 0, storage->column_count * sizeof *intake->castings);
        intake->any_casting = true;
    }
    intake->sources[index] = (struct source){grid->data, grid->stride};
    intake->castings[index] = (struct casting){cast, grid->step, grid->elements};
    return fits;
}

/* For a layout or a pair of types that has no kernel: the type to which NumPy may cast the array
 * on the way to the stored one. -1 if there is none. */
static int type_on_the_way(enum number from, enum number to, int stored_type) {
    bool from_float = from >= NUMBER_FLOAT16;
    if (from == NUMBER_OTHER) {
        return -1;
    }
    if (to == NUMBER_BFLOAT16 && (from == NUMBER_UINT16 || from == NUMBER_INT16)) {
        return -1; /* they could be its bits */
    }
    if (from != to && (to == NUMBER_FLOAT16 || to == NUMBER_BFLOAT16)) {
        return from == NUMBER_FLOAT64 ? NPY_FLOAT64 : NPY_FLOAT32;
    }
    if (from == to || from == NUMBER_BOOL || to >= NUMBER_FLOAT16) {
        return stored_type;
    }
    return from_float || from == NUMBER_UINT64 || to == NUMBER_BOOL ? -1 : NPY_INT64;
}

static PyObject *contiguous_as(PyArrayObject *array, int type) {
    return forgiving(PyArray_FromArray(array, PyArray_DescrFromType(type),
                                       NPY_ARRAY_C_CONTIGUOUS | NPY_ARRAY_FORCECAST));
}

/* Whether a contiguous array of float32 has no Inf or NaN. */
static bool is_finite(PyArrayObject *array) {
    struct check finite = {.count = (size_t)PyArray_SIZE(array),
                           .width = sizeof(float),
                           .mask = INT32_MAX,
                           .limit = 0x7f7fffff};
    return checklist_passes(&(struct checklist){.run_count = 1, .runs = &finite},
                            PyArray_DATA(array));
}

/* The array is the last that is held, and has the right shape. */
static bool take_array(struct intake *intake, size_t index, PyArrayObject *array) {
    int stored_type = intake->schema.forms[index].dtype->type_num;
    enum number to = stored_number(intake, index);
    enum number from = has_type(array, stored_type) ? to : number_of(PyArray_TYPE(array));
    struct grid grid;
    if (!PyArray_ISNOTSWAPPED(array) || !cast_between(from, to) || !grid_of(intake, array, &grid)) {
        int type = type_on_the_way(from, to, stored_type);
        PyObject *plain = type < 0 ? NULL : contiguous_as(array, type);
        if (plain && from == NUMBER_FLOAT64 && type == NPY_FLOAT32 &&
            !is_finite((PyArrayObject *)plain)) {
            /* It may have overflowed, which only the kernel's check can tell. */
            Py_DECREF(plain);
            plain = contiguous_as(array, type = NPY_FLOAT64);
        }
        if (!plain) {
            return false;
        }
        intake->held[intake->held_count - 1] = plain;
        Py_DECREF((PyObject *)array);
        array = (PyArrayObject *)plain;
        from = type == stored_type ? to : number_of(type);
        grid_of(intake, array, &grid);
    }
    if (from == to && grid.step == PyArray_ITEMSIZE(array)) {
        intake->sources[index] = (struct source){grid.data, grid.stride};
        return true;
    }
    return take_cast(intake, index, cast_between(from, to), &grid);
}

static __attribute__((noinline)) bool take_other(struct intake *intake, size_t index,
                                                 PyObject *value) {
    const struct form *form = &intake->schema.forms[index];
    if (intake->single && !form->dimensions) {
        union scalar scalar;
        enum number from = read_scalar(value, &scalar), to = stored_number(intake, index);
        const struct cast *cast = cast_between(from, to);
        if (cast) {
            struct grid grid = {(const char *)&scalar, 0, 0, 1, 1};
            return take_cast(intake, index, cast, &grid);
        }
    }
    Py_INCREF(value); /* Python code may take it out of its dict */
    PyArrayObject *array = array_of(intake, value);
    Py_DECREF(value);
    return array && has_shape(intake, array, form) && take_array(intake, index, array);
}

static inline bool take_value(struct intake *intake, PyObject *value) {
    size_t index = intake->taken++;
    const struct form *form = &intake->schema.forms[index];
    PyArrayObject *array = (PyArrayObject *)value;
    if (PyArray_CheckExact(value) && PyArray_DESCR(array) == form->dtype &&
        PyArray_IS_C_CONTIGUOUS(array)) {
        hold(intake, Py_NewRef(value));
        intake->sources[index] = (struct source){PyArray_DATA(array), (ptrdiff_t)form->row_bytes};
        return has_shape(intake, array, form);
    }
    if (Py_IS_TYPE(value, &PyFloatArrType_Type) && form->dtype->type_num == NPY_FLOAT32) {
        hold(intake, Py_NewRef(value));
        intake->sources[index] =
            (struct source){(const char *)&((PyFloatScalarObject *)value)->obval, 0};
        return intake->single && !form->dimensions;
    }
    return take_other(intake, index, value);
}

/* Such as an `info` with nothing in it, which `fields_like` leaves out. */
static Py_ssize_t count_empty_groups(PyObject *values) {
    Py_ssize_t place = 0, count = 0;
    for (PyObject *key, *value; PyDict_Next(values, &place, &key, &value);) {
        count += PyDict_CheckExact(value) && !PyDict_Size(value);
    }
    return count;
}

static const struct node *take_group(struct intake *intake, const struct node *group,
                                     PyObject *values);

/* These two return the node after the group's last, or NULL. */
static inline const struct node *take_dict(struct intake *intake, const struct node *group,
                                           PyObject *values) {
    Py_ssize_t size = PyDict_Size(values), place = 0;
    if (size != group->members && size - count_empty_groups(values) != group->members) {
        return NULL;
    }
    const struct node *node = group + 1;
    for (Py_ssize_t i = 0; node && i < group->members; i++) {
        /* Most dicts have the very same keys in the order declared, which needs no lookup. */
        PyObject *key, *value;
        if ((!PyDict_Next(values, &place, &key, &value) || key != node->key) &&
            !(value = PyDict_GetItemWithError(values, node->key))) {
            return NULL;
        }
        if (node->members) {
            Py_INCREF(value);
            node = take_group(intake, node, value);
            Py_DECREF(value);
        } else {
            node = take_value(intake, value) ? node + 1 : NULL;
        }
    }
    return node;
}

/* True of OrderedDict and defaultdict, for the keys that they have. */
static bool reads_as_dict(PyObject *values) {
    return PyDict_CheckExact(values) ||
           (PyDict_Check(values) && !(PyType_GetFlags(Py_TYPE(values)) & Py_TPFLAGS_HEAPTYPE) &&
            PyType_GetSlot(Py_TYPE(values), Py_mp_subscript) ==
                PyType_GetSlot(&PyDict_Type, Py_mp_subscript));
}

static const struct node *take_group(struct intake *intake, const struct node *group,
                                     PyObject *values) {
    PyObject *dict =
        reads_as_dict(values) ? Py_NewRef(values) : convert(intake->converters->to_dict, values);
    const struct node *next = dict && PyDict_Check(dict) ? take_dict(intake, group, dict) : NULL;
    Py_XDECREF(dict);
    return next;
}

bool intake_open(struct intake *intake, struct schema schema, const struct storage *storage,
                 const struct converters *converters, PyObject *rows, bool single) {
    size_t columns = schema.field_count;
    intake->schema = schema;
    intake->storage = storage;
    intake->converters = converters;
    intake->single = single;
    intake->rows = single ? 1 : -1;
    intake->taken = intake->held_count = intake->room_used = 0;
    intake->any_casting = false;
    intake->sources = intake->few_sources;
    intake->castings = intake->few_castings;
    intake->held = intake->few_held;
    if (columns > COLUMNS_ON_STACK) {
        if (!(intake->sources = malloc(columns * (sizeof(struct source) + sizeof(struct casting)) +
                                       MOST_HELD(columns) * sizeof(PyObject *)))) {
            PyErr_NoMemory();
            return false;
        }
        intake->castings = (struct casting *)(intake->sources + columns);
        intake->held = (PyObject **)(intake->castings + columns);
    }
    return take_group(intake, schema.nodes, rows);
}

void intake_close(struct intake *intake) {
    for (size_t i = 0; i < intake->held_count; i++) {
        Py_DECREF(intake->held[i]);
    }
    if (intake->sources != intake->few_sources) {
        free(intake->sources);
    }
}

const uint8_t *intake_valid(struct intake *intake, PyObject *value) {
    union scalar scalar;
    struct grid grid = {(const char *)&scalar, 0, 0, 1, (size_t)intake->rows};
    if (read_scalar(value, &scalar) != NUMBER_BOOL) {
        PyArrayObject *array = array_of(intake, value);
        if (!array || PyArray_TYPE(array) != NPY_BOOL ||
            (intake->single && PyArray_NDIM(array) > 1) ||
            !is_per_row(array, intake->rows, &grid.step)) {
            return NULL;
        }
        grid.data = PyArray_DATA(array);
        if (grid.step == 1) {
            return (const uint8_t *)grid.data;
        }
    }
    char *valid = room_for(intake, grid.elements);
    if (valid) {
        cast_between(NUMBER_BOOL, NUMBER_BOOL)->copy(valid, 0, &grid);
    }
    return (const uint8_t *)valid;
}

const float *intake_priorities(struct intake *intake, PyObject *value) {
    const float *ready = priority_data(value, intake->rows);
    if (ready) {
        return ready;
    }
    union scalar scalar;
    if (read_scalar(value, &scalar) == NUMBER_OTHER &&
        !(value = (PyObject *)array_of(intake, value))) {
        return NULL;
    }
    float *priorities = (float *)room_for(intake, (size_t)intake->rows * sizeof(float));
    return priorities && read_magnitudes(value, intake->rows, priorities) ? priorities : NULL;
}
