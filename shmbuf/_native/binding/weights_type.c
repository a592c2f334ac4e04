/* Weights: one process's access to a set of weights. WeightsPin: a pin that Python holds, to save.
 */
#include "exports.h"

#include "array_turns.h"
#include "checklist.h"
#include "endpoint.h"
#include "numbers.h"

PyTypeObject *weights_type;

struct field {
    size_t offset, elements, width;
    enum number number;
};

typedef struct {
    PyObject ob_base;
    struct endpoint endpoint;
    struct weights weights;
    PyObject *checks;
    struct field *fields;
    size_t field_count;
} Weights;

/* Python lets no other dtype from outside NumPy come this far. */
static enum number number_in(PyArrayObject *array) {
    if (PyTypeNum_ISUSERDEF(PyArray_TYPE(array)) && PyArray_ITEMSIZE(array) == 2) {
        return NUMBER_BFLOAT16;
    }
    return PyArray_ISNOTSWAPPED(array) ? number_of(PyArray_TYPE(array)) : NUMBER_OTHER;
}

/* `fields` has each field's offset, and an array of its dtype and shape. */
static bool parse_fields(Weights *self, PyObject *fields) {
    self->field_count = (size_t)PyTuple_Size(fields);
    if (!(self->fields = new_items(self->field_count, sizeof *self->fields))) {
        return false;
    }
    for (size_t index = 0; index < self->field_count; index++) {
        size_t offset, room = self->weights.copy_bytes;
        PyArrayObject *like;
        if (!PyArg_Parse(PyTuple_GetItem(fields, (Py_ssize_t)index), "(nO!)", &offset,
                         &PyArray_Type, &like)) {
            return false;
        }
        struct field *field = &self->fields[index];
        *field = (struct field){offset, (size_t)PyArray_SIZE(like), (size_t)PyArray_ITEMSIZE(like),
                                number_in(like)};
        if (field->number == NUMBER_OTHER || offset > room ||
            field->elements > (room - offset) / field->width) {
            PyErr_SetString(PyExc_ValueError, "a field does not fit the weights");
            return false;
        }
    }
    return true;
}

static bool weights_parse(Weights *self, PyObject *args, PyObject *keywords) {
    static char *names[] = {"", "", "copy_bytes", "fields", "checks", "ticket", NULL};
    struct weights *weights = &self->weights;
    Mapping *mapping;
    Checklist *checks;
    PyObject *regions, *fields;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "O!O!nO!O!K", names, mapping_type, &mapping,
                                     &PyDict_Type, &regions, &weights->copy_bytes, &PyTuple_Type,
                                     &fields, checklist_type, &checks, &weights->ticket) ||
        !parse_fields(self, fields)) {
        return false;
    }
    if (checks->extent > weights->copy_bytes) {
        PyErr_SetString(PyExc_ValueError, "the checks do not fit the weights");
        return false;
    }
    self->checks = Py_NewRef((PyObject *)checks);
    weights->checks = &checks->list;
    weights->probe_descriptor = mapping->descriptor;
    return endpoint_open(&self->endpoint, mapping, regions) &&
           (weights->control =
                mapping_region(mapping, regions, "control", CONTROL_WORD_COUNT, sizeof(word))) &&
           (weights->findings =
                mapping_region(mapping, regions, "findings", 1, sizeof(struct findings))) &&
           (weights->states = mapping_region(mapping, regions, "states", WEIGHTS_COPIES,
                                             sizeof(struct copy_state))) &&
           (weights->copies =
                mapping_region(mapping, regions, "slots", WEIGHTS_COPIES, weights->copy_bytes));
}

static PyObject *weights_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Weights *self = (Weights *)PyType_GenericAlloc(type, 0);
    if (self && !weights_parse(self, args, keywords)) {
        Py_CLEAR(self);
    }
    return (PyObject *)self;
}

static void weights_dealloc(Weights *self) {
    free(self->fields);
    Py_XDECREF((PyObject *)self->endpoint.mapping);
    Py_XDECREF(self->checks);
    free_instance((PyObject *)self);
}

static PyObject *weights_close(Weights *self, PyObject *forked) {
    endpoint_close(&self->endpoint, forked == Py_True);
    Py_CLEAR(self->endpoint.mapping);
    return Py_NewRef(Py_None);
}

/* The shape and strides are copied, since another thread could reshape the array meanwhile. */
static bool describe(struct array_copy *copy, const struct field *field, PyObject *value,
                     bool reading) {
    PyArrayObject *array = (PyArrayObject *)value;
    if (!PyArray_Check(value) || PyArray_NDIM(array) > MOST_DIMENSIONS ||
        (reading && !PyArray_ISWRITEABLE(array))) {
        return false;
    }
    array_begin(copy, PyArray_DATA(array), (size_t)PyArray_ITEMSIZE(array));
    for (int axis = 0; axis < PyArray_NDIM(array); axis++) {
        array_add_axis(copy, (size_t)PyArray_DIM(array, axis), PyArray_STRIDE(array, axis));
    }
    enum number own = number_in(array), stored = field->number;
    copy->offset = field->offset;
    copy->field_width = field->width;
    copy->field_number = stored;
    copy->cast =
        own == stored ? NULL : cast_between(reading ? stored : own, reading ? own : stored);
    return copy->elements == field->elements && (own == stored || copy->cast);
}

/* `arrays` is a tuple with an array for each field. A reader may give None to leave one out. The
 * caller frees `transfer->arrays`. Returns the bytes of the fields given, or -1 with an error. */
static Py_ssize_t prepare(Weights *self, struct transfer *transfer, PyObject *arrays,
                          bool reading) {
    struct array_copy *copies = malloc((self->field_count + 1) * sizeof *copies);
    size_t bytes = 0;
    *transfer = (struct transfer){.arrays = copies};
    if (!copies) {
        PyErr_NoMemory();
        return -1;
    }
    for (size_t index = 0; index < self->field_count; index++) {
        const struct field *field = &self->fields[index];
        PyObject *array = PyTuple_GetItem(arrays, (Py_ssize_t)index);
        if (!array) {
            return -1;
        }
        if (reading && array == Py_None) {
            continue;
        }
        if (!describe(&copies[transfer->count++], field, array, reading)) {
            PyErr_SetString(PyExc_ValueError, "an array does not suit its field");
            return -1;
        }
        bytes += field->elements * field->width;
    }
    return (Py_ssize_t)bytes;
}

/* (outcome, version, the number of the array that did not fit or the finding's three numbers). */
static PyObject *result_of(enum outcome outcome, const struct transfer *transfer) {
    const struct finding *found = &transfer->finding;
    return outcome == ALL_BAD ? Py_BuildValue("iK(KKK)", outcome, transfer->version, found->field,
                                              found->element, found->bits)
                              : Py_BuildValue("iKn", outcome, transfer->version, transfer->misfit);
}

static enum outcome read_unforked(const struct weights *weights, struct transfer *transfer) {
    enum outcome outcome = weights_read(weights, transfer);
    forks_allow();
    return outcome;
}

/* (arrays) -> result. No Python code runs in this thread meanwhile, so no signal handler can. */
static PyObject *weights_read_into(Weights *self, PyObject *arrays) {
    struct transfer transfer;
    struct array_turn turn;
    enum outcome outcome = DONE;
    Py_ssize_t bytes = prepare(self, &transfer, arrays, true);
    if (bytes >= 0) {
        array_turn_take(&turn, &transfer);
        bool is_open = endpoint_is_usable(&self->endpoint);
        if (is_open) {
            forks_hold();
            RUN_ENDPOINT(&self->endpoint, (size_t)bytes >= GIL_FREE_BYTES,
                         outcome = read_unforked(&self->weights, &transfer));
        }
        array_turn_end(&turn);
        if (!is_open) {
            endpoint_is_open(&self->endpoint); /* which raises */
        }
    }
    free((void *)transfer.arrays);
    return PyErr_Occurred() ? NULL : result_of(outcome, &transfer);
}

/* (arrays, spare_readers) -> result. */
static PyObject *py_weights_publish(Weights *self, PyObject *const *args, Py_ssize_t count) {
    struct transfer transfer;
    enum outcome outcome = DONE;
    if (!has_arguments(count, 2)) {
        return NULL;
    }
    Py_ssize_t bytes = prepare(self, &transfer, args[0], false);
    if (bytes >= 0 && endpoint_is_open(&self->endpoint)) {
        RUN_ENDPOINT(&self->endpoint, (size_t)bytes >= GIL_FREE_BYTES,
                     outcome = weights_publish(&self->weights, &transfer, args[1] == Py_True));
    }
    free((void *)transfer.arrays);
    return PyErr_Occurred() ? NULL : result_of(outcome, &transfer);
}

/* (version) -> None. For a restore, which has written that version to the first copy. */
static PyObject *weights_commit_first(Weights *self, PyObject *args) {
    unsigned long long version;
    if (!PyArg_ParseTuple(args, "K", &version) || !endpoint_is_open(&self->endpoint)) {
        return NULL;
    }
    weights_commit(&self->weights, 0, version, false);
    return Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {
    METHOD("close", weights_close, METH_O),
    METHOD("read_into", weights_read_into, METH_O),
    METHOD("publish", py_weights_publish, METH_FASTCALL),
    METHOD("commit_first_copy", weights_commit_first, METH_VARARGS),
    {0},
};

TYPE_SPEC(weights_spec, "Weights", Weights, 0, {Py_tp_new, weights_new},
          {Py_tp_dealloc, weights_dealloc}, {Py_tp_methods, methods});

typedef struct {
    PyObject ob_base;
    Weights *owner;
    struct pin pin;
} WeightsPin;

static PyObject *weights_pin_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *owner;
    WeightsPin *self;
    if (!PyArg_ParseTuple(args, "O!", weights_type, &owner) ||
        !(self = (WeightsPin *)PyType_GenericAlloc(type, 0))) {
        return NULL;
    }
    self->owner = (Weights *)Py_NewRef(owner);
    return (PyObject *)self;
}

static void weights_pin_dealloc(WeightsPin *self) {
    if (endpoint_is_usable(&self->owner->endpoint)) {
        pin_release(&self->owner->weights, &self->pin);
    }
    Py_DECREF((PyObject *)self->owner);
    free_instance((PyObject *)self);
}

/* () -> (version, copy). The version is 0 if there is none to pin. */
static PyObject *weights_pin_newest(WeightsPin *self, PyObject *unused) {
    if (!endpoint_is_open(&self->owner->endpoint)) {
        return NULL;
    }
    pin_newest(&self->owner->weights, &self->pin);
    return Py_BuildValue("Kn", version_of_stamp(self->pin.stamp), self->pin.copy);
}

static PyObject *weights_pin_renew(WeightsPin *self, PyObject *unused) {
    return endpoint_is_open(&self->owner->endpoint)
               ? PyBool_FromLong(pin_renew(&self->owner->weights, &self->pin))
               : NULL;
}

static PyMethodDef pin_methods[] = {
    METHOD("move_to_newest", weights_pin_newest, METH_NOARGS),
    METHOD("renew", weights_pin_renew, METH_NOARGS),
    {0},
};

TYPE_SPEC(weights_pin_spec, "WeightsPin", WeightsPin, 0, {Py_tp_new, weights_pin_new},
          {Py_tp_dealloc, weights_pin_dealloc}, {Py_tp_methods, pin_methods});
