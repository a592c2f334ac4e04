#include "exchange_type.h"

#include "checklist.h"

PyTypeObject *exchange_type;

/* Batches vary in size, so an array may take memory that is somewhat too large. */
#define MOST_SPARE 4

static PyObject *new_field(struct form *form, size_t rows, char **target) {
    npy_intp shape[MOST_DIMENSIONS + 1] = {(npy_intp)rows};
    memcpy(shape + 1, form->shape, (size_t)form->dimensions * sizeof *shape);
    size_t size = rows * form->row_bytes;
    PyObject *array =
        form_new_array(form, form->dimensions + 1, shape, size, MOST_SPARE * size, true);
    *target = array ? PyArray_DATA((PyArrayObject *)array) : NULL;
    return array;
}

/* A walk over a schema's nodes. */
struct walk {
    const struct node *node;
    struct form *form;
    char **target;
};

static PyObject *new_node(struct walk *walk, size_t rows) {
    Py_ssize_t members = walk->node++->members;
    if (!members) {
        return new_field(walk->form++, rows, walk->target++);
    }
    PyObject *group = PyDict_New();
    for (Py_ssize_t i = 0; group && i < members; i++) {
        PyObject *key = walk->node->key, *value = new_node(walk, rows);
        if (!value || PyDict_SetItem(group, key, value) < 0) {
            Py_CLEAR(group);
        }
        Py_XDECREF(value);
    }
    return group;
}

PyObject *new_rows(const struct schema *schema, size_t rows, char **targets) {
    return new_node(&(struct walk){schema->nodes, schema->forms, targets}, rows);
}

static bool try_rows(Exchange *self, struct intake *intake, const struct schema *schema,
                     PyObject *rows, size_t count) {
    if (intake_open(intake, *schema, NULL, &self->converters, rows, false) &&
        (size_t)intake->rows == count) {
        return true;
    }
    intake_close(intake);
    return false;
}

bool take_rows(Exchange *self, PyObject *handle, struct intake *intake, const struct schema *schema,
               PyObject *rows, size_t clients) {
    size_t count = clients * self->exchange.envs;
    if (try_rows(self, intake, schema, rows, count)) {
        return true;
    }
    const char *part = schema == &self->request ? "request" : "reply";
    PyObject *converted = PyErr_Occurred()
                              ? NULL
                              : PyObject_CallMethod(handle, "_converted", "sOn", part, rows, count);
    bool taken = converted && try_rows(self, intake, schema, converted, count);
    Py_XDECREF(converted);
    if (!taken && !PyErr_Occurred()) {
        PyErr_SetString(PyExc_SystemError, "the intake declined rows that Python had converted");
    }
    return taken;
}

/* `described` has the nesting, the checks, and an (offset, dtype, shape) for every field. */
static bool parse_message(const struct exchange *exchange, PyObject *described,
                          struct message *message, struct schema *schema) {
    PyObject *nesting, *fields, *dtype, *shape;
    Checklist *checks;
    if (!PyArg_ParseTuple(described, "O!O!O!", &PyTuple_Type, &nesting, checklist_type, &checks,
                          &PyTuple_Type, &fields)) {
        return false;
    }
    size_t count = (size_t)PyTuple_Size(fields);
    if (!(message->fields = new_items(count, sizeof *message->fields)) ||
        !(schema->forms = new_items(count, sizeof *schema->forms))) {
        return false;
    }
    message->field_count = schema->field_count = count;
    message->checks = &checks->list;
    bool fits = count && checks->extent <= exchange->slot_bytes;
    for (size_t i = 0; i < count; i++) {
        struct message_field *field = &message->fields[i];
        if (!PyArg_ParseTuple(PyTuple_GetItem(fields, (Py_ssize_t)i), "nO!O!", &field->offset,
                              &PyArrayDescr_Type, &dtype, &PyTuple_Type, &shape) ||
            !form_parse(&schema->forms[i], dtype, shape)) {
            return false;
        }
        field->row_bytes = schema->forms[i].row_bytes;
        message->row_bytes += field->row_bytes;
        fits = fits && exchange->envs && field->offset <= exchange->slot_bytes &&
               field->row_bytes <= (exchange->slot_bytes - field->offset) / exchange->envs;
    }
    if (!fits) {
        PyErr_SetString(PyExc_ValueError, "a field does not fit the slot");
    }
    return fits && nodes_parse(&schema->nodes, nesting, count);
}

static bool exchange_parse(Exchange *self, PyObject *args, PyObject *keywords) {
    static char *names[] = {
        "",        "",      "index",         "clients", "envs",     "slot_bytes", "reply_offset",
        "request", "reply", "requests_type", "to_dict", "to_array", NULL};
    struct exchange *exchange = &self->exchange;
    struct converters *converters = &self->converters;
    Mapping *mapping;
    PyObject *regions, *request, *reply;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "O!O!KnnnnO!O!O!OO", names, mapping_type,
                                     &mapping, &PyDict_Type, &regions, &exchange->buffer_index,
                                     &exchange->clients, &exchange->envs, &exchange->slot_bytes,
                                     &exchange->reply_offset, &PyTuple_Type, &request,
                                     &PyTuple_Type, &reply, &PyType_Type, &self->requests_type,
                                     &converters->to_dict, &converters->to_array)) {
        return false;
    }
    size_t clients = exchange->clients, head = exchange->reply_offset;
    if ((head | exchange->slot_bytes) % CACHE_LINE || head < sizeof(struct place) ||
        head >= exchange->slot_bytes) {
        PyErr_SetString(PyExc_ValueError, "the reply does not fit the slot");
        return false;
    }
    return (self->arguments = PyTuple_Pack(5, request, reply, self->requests_type,
                                           converters->to_dict, converters->to_array)) &&
           parse_message(exchange, request, &exchange->request, &self->request) &&
           parse_message(exchange, reply, &exchange->reply, &self->reply) &&
           (exchange->served = new_items(clients, sizeof *exchange->served)) &&
           (self->clients = new_items(clients, sizeof *self->clients)) &&
           endpoint_open(&self->endpoint, mapping, regions) &&
           (exchange->control =
                mapping_region(mapping, regions, "control", CONTROL_WORD_COUNT, sizeof(word))) &&
           (exchange->findings =
                mapping_region(mapping, regions, "findings", 1, sizeof(struct findings))) &&
           (exchange->slots =
                mapping_region(mapping, regions, "slots", clients, exchange->slot_bytes));
}

static PyObject *exchange_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Exchange *self = (Exchange *)PyType_GenericAlloc(type, 0);
    if (self && (pthread_mutex_init(&self->exchange.answering, NULL),
                 !exchange_parse(self, args, keywords))) {
        Py_CLEAR(self);
    }
    return (PyObject *)self;
}

static void drop_blocks(struct schema *schema) {
    for (size_t i = 0; i < schema->field_count; i++) {
        Py_CLEAR(schema->forms[i].blocks[0]);
        Py_CLEAR(schema->forms[i].blocks[1]);
    }
}

static void free_schema(struct schema *schema) {
    drop_blocks(schema);
    for (size_t i = 0; i < schema->field_count; i++) {
        Py_XDECREF((PyObject *)schema->forms[i].dtype);
    }
    free(schema->forms);
    free(schema->nodes);
}

static void exchange_dealloc(Exchange *self) {
    free_schema(&self->request);
    free_schema(&self->reply);
    free(self->exchange.request.fields);
    free(self->exchange.reply.fields);
    free(self->exchange.served);
    free(self->clients);
    Py_XDECREF(self->arguments);
    Py_XDECREF((PyObject *)self->endpoint.mapping);
    free_instance((PyObject *)self);
}

static PyObject *exchange_close(Exchange *self, PyObject *forked) {
    if (endpoint_is_usable(&self->endpoint) && self->endpoint.calls) {
        signal_notify(&self->exchange.control[DATA_SIGNAL]);
        signal_notify(&self->turn_signal);
        for (size_t client = 0; client < self->exchange.clients; client++) {
            if (self->clients[client].turns) {
                signal_notify(&reply_head_of(&self->exchange, client)->signal);
            }
        }
    }
    endpoint_close(&self->endpoint, forked == Py_True);
    Py_CLEAR(self->endpoint.mapping);
    drop_blocks(&self->request);
    drop_blocks(&self->reply);
    return Py_NewRef(Py_None);
}

static PyObject *exchange_waiting(Exchange *self, PyObject *unused) {
    return endpoint_is_open(&self->endpoint)
               ? PyLong_FromSize_t(exchange_count_waiting(&self->exchange))
               : NULL;
}

/* (client): makes its next request a fresh one. */
static PyObject *exchange_start_afresh(Exchange *self, PyObject *given) {
    size_t client = PyLong_AsSize_t(given);
    if (client >= self->exchange.clients) {
        return PyErr_Format(PyExc_IndexError, "no such client");
    }
    self->clients[client].follows = false;
    return Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {
    METHOD("waiting", exchange_waiting, METH_NOARGS),
    METHOD("start_afresh", exchange_start_afresh, METH_O),
    METHOD("close", exchange_close, METH_O),
    {0},
};

TYPE_SPEC(exchange_spec, "Exchange", Exchange, 0, {Py_tp_new, exchange_new},
          {Py_tp_dealloc, exchange_dealloc}, {Py_tp_methods, methods});
