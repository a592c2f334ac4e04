#include "lease_type.h"

#include "ring_object.h"

#include <structmember.h>

PyTypeObject *lease_type;

enum ending { RELEASE, PUBLISH, PUT_BACK };

/* Ends the lease. Returns false if the slot was to be published and was not. */
static bool end_lease(Lease *self, enum ending ending) {
    Ring *ring = self->ring;
    bool done = true, publish = ending == PUBLISH;
    if (!ring) {
        return true;
    }
    self->ring = NULL;
    if (ring_is_inherited(ring)) {
        /* The lease is the parent's. */
    } else if (publish && !ring->endpoint.closed) {
        self->lease.label.serial = ring->serial++;
        done = self->labelled = ring_publish(&ring->ring, &self->lease);
    } else if (ending == PUT_BACK) {
        ring_put_back(&ring->ring, &self->lease);
    } else {
        ring_release(&ring->ring, &self->lease);
        done = !publish;
    }
    ring->leases--;
    ring_let_go_if_unused(ring);
    Py_DECREF(ring);
    Py_CLEAR(self->fields);
    Py_CLEAR(self->handle);
    return done;
}

static void lease_dealloc(Lease *self) {
    bool forgotten =
        self->ring && !self->labelled && !self->entered && !ring_is_inherited(self->ring);
    end_lease(self, RELEASE);
    Py_XDECREF(self->valid);
    if (forgotten && !PyErr_Occurred() &&
        PyErr_WarnEx(PyExc_RuntimeWarning,
                     "a slot was dropped without being published; write it inside `with "
                     "ring.write() as slot:`",
                     1) < 0) {
        PyErr_WriteUnraisable(NULL);
    }
    free_instance((PyObject *)self);
}

/* Returns false, and raises shmbuf.Closed, unless this process holds the slot. */
static bool lease_runs(Lease *self) {
    if (!self->ring || ring_is_inherited(self->ring)) {
        raise_shmbuf_error("Closed", "this slot's lease has ended, or is the parent process's; "
                                     "copy what you need inside its with block");
        return false;
    }
    return true;
}

static PyObject *lease_fields(Lease *self, void *unused) {
    return lease_runs(self) ? Py_NewRef(self->fields) : NULL;
}

static PyObject *lease_field(Lease *self, PyObject *key) {
    PyObject *fields = lease_fields(self, NULL);
    PyObject *value = fields ? PyObject_GetItem(fields, key) : NULL;
    Py_XDECREF(fields);
    return value;
}

static PyObject *lease_enter(Lease *self, PyObject *unused) {
    self->entered = true;
    return Py_NewRef((PyObject *)self);
}

static PyObject *lease_exit(Lease *self, PyObject *const *args, Py_ssize_t count) {
    if (!has_arguments(count, 3)) {
        return NULL;
    }
    bool written = args[0] == Py_None && phase_of(self->lease.state) == SLOT_WRITING;
    if (!end_lease(self, written ? PUBLISH : RELEASE)) {
        return raise_shmbuf_error("Closed", "the slot was not published, since the arena was "
                                            "closed while it was being written");
    }
    return Py_NewRef(Py_None);
}

static PyObject *lease_discard(Lease *self, PyObject *unused) {
    end_lease(self, RELEASE);
    return Py_NewRef(Py_None);
}

static PyObject *lease_put_back(Lease *self, PyObject *unused) {
    end_lease(self, phase_of(self->lease.state) == SLOT_READING ? PUT_BACK : RELEASE);
    return Py_NewRef(Py_None);
}

/* The ring of a reader's running lease. Otherwise it raises. */
static Ring *ring_being_read(Lease *self) {
    if (!self->ring || phase_of(self->lease.state) != SLOT_READING) {
        raise_shmbuf_error("Closed", "this slot is not being read");
        return NULL;
    }
    return endpoint_is_open(&self->ring->endpoint) ? self->ring : NULL;
}

/* A read-only array with true for each of the ring's envs. */
static PyArrayObject *all_valid(const Ring *ring) {
    npy_intp envs = (npy_intp)ring->env_layout.envs;
    PyArrayObject *valid = (PyArrayObject *)PyArray_SimpleNew(1, &envs, NPY_BOOL);
    if (valid) {
        memset(PyArray_DATA(valid), true, (size_t)envs);
        PyArray_CLEARFLAGS(valid, NPY_ARRAY_WRITEABLE);
    }
    return valid;
}

static PyObject *lease_valid(Lease *self, void *unused) {
    if (!lease_runs(self)) {
        return NULL;
    }
    if (!self->ring->env_layout.envs) {
        return Py_NewRef(Py_None);
    }
    return self->valid ? Py_NewRef(self->valid) : (PyObject *)all_valid(self->ring);
}

/* Zeroes the bad envs and sets `_valid`. Returns False if nothing of the rollout can be kept. */
static PyObject *lease_mask(Lease *self, PyObject *unused) {
    Ring *ring = ring_being_read(self);
    PyArrayObject *valid = ring ? all_valid(ring) : NULL;
    bool masked = false;
    if (!valid) {
        return NULL;
    }
    if (ring->env_layout.envs && !self->valid) {
        RUN_ENDPOINT(
            &ring->endpoint, ring->ring.slot_bytes >= GIL_FREE_BYTES,
            masked = ring_mask(&ring->ring, &ring->env_layout, &self->lease, PyArray_DATA(valid)));
    }
    if (masked) {
        self->valid = Py_NewRef((PyObject *)valid);
    }
    Py_DECREF(valid);
    return PyBool_FromLong(masked);
}

/* Logs the slot's bad values, although another peer has marked them as reported. */
static PyObject *lease_report_again(Lease *self, PyObject *unused) {
    Ring *ring = ring_being_read(self);
    if (!ring) {
        return NULL;
    }
    store_relaxed(&ring->ring.slots[self->lease.slot].reported, 0);
    RUN_ENDPOINT(&ring->endpoint, ring->ring.slot_bytes >= GIL_FREE_BYTES,
                 ring_scan(&ring->ring, &self->lease));
    return Py_NewRef(Py_None);
}

static PyObject *lease_sequence(Lease *self, void *unused) {
    return self->labelled ? PyLong_FromUnsignedLongLong(self->lease.label.sequence)
                          : Py_NewRef(Py_None);
}

static PyObject *lease_version(Lease *self, void *unused) {
    return PyLong_FromUnsignedLongLong(self->lease.label.version);
}

static int lease_set_version(Lease *self, PyObject *value, void *unused) {
    long long version = value ? PyLong_AsLongLong(value) : -1;
    if (version < 0 || !self->ring || self->labelled) {
        PyErr_Clear();
        raise_shmbuf_error("SchemaError", "a slot's version can be set only while it is being "
                                          "written, and to a whole number of 0 or more");
        return -1;
    }
    self->lease.label.version = (uint64_t)version;
    return 0;
}

static PyMethodDef methods[] = {
    METHOD("__enter__", lease_enter, METH_NOARGS),
    METHOD("__exit__", lease_exit, METH_FASTCALL),
    METHOD("discard", lease_discard, METH_NOARGS),
    METHOD("_put_back", lease_put_back, METH_NOARGS),
    METHOD("_mask", lease_mask, METH_NOARGS),
    METHOD("_report_again", lease_report_again, METH_NOARGS),
    {0},
};

static PyMemberDef members[] = {
    {"writer", T_ULONGLONG, offsetof(Lease, lease.label.writer), READONLY, NULL},
    {"_handle", T_OBJECT, offsetof(Lease, handle), READONLY, NULL},
    {"_bad", T_BOOL, offsetof(Lease, bad), READONLY, NULL},
    {0},
};

static PyGetSetDef properties[] = {
    {"version", (getter)lease_version, (setter)lease_set_version, NULL, NULL},
    {"sequence", (getter)lease_sequence, NULL, NULL, NULL},
    {"_valid", (getter)lease_valid, NULL, NULL, NULL},
    {"_fields", (getter)lease_fields, NULL, NULL, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_dealloc, lease_dealloc}, {Py_tp_methods, methods},       {Py_tp_members, members},
    {Py_tp_getset, properties},     {Py_mp_subscript, lease_field}, {0},
};

PyType_Spec lease_spec = {"shmbuf._native.Lease", sizeof(Lease), 0,
                          Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
