#include "taken_type.h"

#include <structmember.h>

/* It is made before its requests are taken, and puts them back when it is dropped, so that there is
 * no point at which an exception could strand one. */
typedef struct {
    PyObject ob_base;
    Exchange *exchange;
    PyObject *handle; /* keeps the arena open; NULL once they are answered or put back */
    struct request_id *ids;
    size_t count;
    PyObject *fields;
    size_t room;            /* for how many requests those arrays are */
    char **targets;         /* their data */
    PyObject *envs, *fresh; /* made at first use */
} Taken;

static bool make_room(Taken *self, size_t count) {
    if (self->room != count) {
        Exchange *core = self->exchange;
        Py_XDECREF(self->fields);
        self->fields = new_rows(&core->request, count * core->exchange.envs, self->targets);
        self->room = count;
    }
    return self->fields;
}

PyObject *new_taken(Exchange *core, PyObject *handle, bool ahead) {
    Taken *self = (Taken *)PyType_GenericAlloc(core->requests_type, 0);
    if (!self) {
        return NULL;
    }
    size_t clients = core->exchange.clients, likely = core->last_count;
    self->exchange = (Exchange *)Py_NewRef((PyObject *)core);
    self->handle = Py_NewRef(handle);
    self->ids = PyMem_Malloc(clients * sizeof *self->ids +
                             core->request.field_count * sizeof *self->targets);
    if (!self->ids) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    self->targets = (char **)(self->ids + clients);
    if (ahead && likely && !is_large(core, &core->exchange.request, likely) &&
        !make_room(self, likely)) {
        Py_CLEAR(self);
    }
    return (PyObject *)self;
}

bool take_requests(PyObject *taken) {
    Taken *self = (Taken *)taken;
    Exchange *core = self->exchange;
    if (!endpoint_is_open(&core->endpoint)) {
        return false;
    }
    core->last_count = self->count = exchange_take(&core->exchange, self->ids);
    /* A client that gives up during the copy may overwrite its request. The copy then starts again
     * without it, so each client can cost one more pass at most. */
    for (size_t copied = 0; self->count && self->count != copied;) {
        if (!make_room(self, copied = self->count) || !endpoint_is_open(&core->endpoint)) {
            return false;
        }
        RUN_ENDPOINT(&core->endpoint, is_large(core, &core->exchange.request, copied),
                     self->count =
                         exchange_copy_requests(&core->exchange, self->ids, copied, self->targets));
    }
    return self->count;
}

static void put_back(Taken *self) {
    if (self->handle && self->count && endpoint_is_usable(&self->exchange->endpoint)) {
        exchange_put_back(&self->exchange->exchange, self->ids, self->count);
    }
    Py_CLEAR(self->handle);
}

static void taken_dealloc(Taken *self) {
    put_back(self);
    PyMem_Free(self->ids);
    Py_XDECREF(self->fields);
    Py_XDECREF(self->envs);
    Py_XDECREF(self->fresh);
    Py_XDECREF((PyObject *)self->exchange);
    free_instance((PyObject *)self);
}

static bool is_unanswered(Taken *self) {
    if (!self->handle) {
        raise_shmbuf_error("SchemaError",
                           "these requests have been answered, or were put back when their with "
                           "block ended. Call reply once, inside the block");
    }
    return self->handle && endpoint_is_open(&self->exchange->endpoint);
}

static PyObject *taken_reply(Taken *self, PyObject *const *args, Py_ssize_t count, PyObject *keys) {
    bool by_name = keys && PyTuple_Size(keys);
    if (count + (by_name ? PyTuple_Size(keys) : 0) != 1 ||
        (by_name && PyUnicode_CompareWithASCIIString(PyTuple_GetItem(keys, 0), "rows"))) {
        return PyErr_Format(PyExc_TypeError, "reply() takes one argument, the dict of rows");
    }
    if (!is_unanswered(self)) {
        return NULL;
    }
    Exchange *core = self->exchange;
    PyObject *handle = Py_NewRef(self->handle), *result = NULL;
    struct intake intake;
    if (take_rows(core, handle, &intake, &core->reply, args[0], self->count)) {
        if (is_unanswered(self)) { /* Python code may have run */
            Py_CLEAR(self->handle);
            RUN_ENDPOINT(&core->endpoint, is_large(core, &core->exchange.reply, self->count),
                         exchange_answer(&core->exchange, self->ids, self->count, intake.sources));
            result = Py_NewRef(Py_None);
        }
        intake_close(&intake);
    }
    Py_DECREF(handle);
    return result;
}

static PyObject *taken_enter(Taken *self, PyObject *unused) {
    return Py_NewRef((PyObject *)self);
}

static PyObject *taken_exit(Taken *self, PyObject *const *args, Py_ssize_t count) {
    put_back(self);
    return Py_NewRef(Py_None);
}

static PyObject *taken_field(Taken *self, PyObject *name) {
    return PyObject_GetItem(self->fields, name);
}

/* A value for each row: its env, or whether it is fresh. */
static PyObject *per_row(Taken *self, PyObject **kept, int type) {
    size_t envs = self->exchange->exchange.envs;
    npy_intp rows = (npy_intp)(self->count * envs);
    if (*kept || !(*kept = PyArray_SimpleNew(1, &rows, type))) {
        return Py_XNewRef(*kept);
    }
    void *data = PyArray_DATA((PyArrayObject *)*kept);
    for (size_t i = 0; i < self->count; i++) {
        for (size_t env = 0; env < envs; env++) {
            if (type == NPY_BOOL) {
                ((npy_bool *)data)[i * envs + env] = self->ids[i].fresh;
            } else {
                ((int64_t *)data)[i * envs + env] = (int64_t)(self->ids[i].client * envs + env);
            }
        }
    }
    return Py_NewRef(*kept);
}

static PyObject *taken_envs(Taken *self, void *unused) {
    return per_row(self, &self->envs, NPY_INT64);
}

static PyObject *taken_fresh(Taken *self, void *unused) {
    return per_row(self, &self->fresh, NPY_BOOL);
}

static PyMethodDef methods[] = {
    METHOD("__enter__", taken_enter, METH_NOARGS),
    METHOD("__exit__", taken_exit, METH_FASTCALL),
    {"reply", (PyCFunction)(void (*)(void))taken_reply, METH_FASTCALL | METH_KEYWORDS,
     "reply($self, rows)\n--\n\n"
     "Answers all these requests at once. A client that has timed out meanwhile gets nothing.\n\n"
     "Args:\n"
     "    rows: An array or a tensor for each field of the reply, with a row for each row of the\n"
     "        requests. Values are cast as in `Replay.add`.\n\n"
     "Raises:\n"
     "    SchemaError: A name, shape or dtype is wrong. Nothing was sent, so you can call again.\n"
     "    Closed: The arena was closed."},
    {0},
};

static PyMemberDef members[] = {
    {"_fields", T_OBJECT, offsetof(Taken, fields), READONLY, NULL},
    {0},
};

static PyGetSetDef properties[] = {
    {"envs", (getter)taken_envs, NULL,
     "Each row's env, numbered over all the clients as ``client * envs_per_client + env``.", NULL},
    {"fresh", (getter)taken_fresh, NULL,
     "For each row, whether to reset its recurrent state.\n\n"
     "It is True at the first request that this server sees from a client, and whenever the\n"
     "client did not get its last reply. It says nothing about where episodes start.",
     NULL},
    {0},
};

TYPE_SPEC(taken_spec, "Taken", Taken, Py_TPFLAGS_BASETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION,
          {Py_tp_dealloc, taken_dealloc}, {Py_tp_methods, methods}, {Py_tp_members, members},
          {Py_tp_getset, properties}, {Py_mp_subscript, taken_field});
