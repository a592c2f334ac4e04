/* Lease, the native base of Slot: a hold on one slot of a ring. */
#include "exports.h"

#include "withholding.h"

#include <structmember.h>

PyTypeObject *lease_type;

/* How a lease ends. FINISH publishes a writer's rollout, and counts a reader's as read. */
enum ending { FINISH, DISCARD, PUT_BACK };

static bool is_writing(const Lease *self) {
    return phase_of(self->lease.state) == SLOT_WRITING;
}

/* Zeroes a writer's field unless it has been handed out, or the whole slot has. */
static void clear_field(Lease *self, const Ring *ring, size_t index) {
    const struct field_views *viewed = self->views->fields;
    if (self->clear && !viewed[index].array && !viewed[ring->field_count].array) {
        memset(self->lease.data + ring->fields[index].offset, 0, ring->fields[index].size);
    }
}

static void clear_untouched_fields(Lease *self, const Ring *ring) {
    for (size_t index = 0; index < ring->field_count; index++) {
        clear_field(self, ring, index);
    }
}

enum ended { ENDED, ARENA_CLOSED, NOT_DETACHED };

static enum ended end_writing(Lease *self, Ring *ring, bool publish) {
    struct slot_views *views = self->views;
    if (publish) {
        clear_untouched_fields(self, ring);
    }
    /* A derived array has its own flags, so only other memory can stop it from writing. */
    if (views_end_lease(views) && !views_detach(views)) {
        views_put_back(views, self->lease.slot);
        withhold(views, &self->lease);
        return publish ? NOT_DETACHED : ENDED;
    }
    views_put_back(views, self->lease.slot);
    if (publish && !ring->endpoint.closed) {
        self->lease.label.serial = ring->serial++;
        self->labelled = ring_publish(&ring->ring, &self->lease);
    } else {
        ring_release(&ring->ring, &self->lease);
    }
    return publish && !self->labelled ? ARENA_CLOSED : ENDED;
}

static void end_reading(Lease *self, Ring *ring, enum ending ending) {
    struct slot_views *views = self->views;
    views_end_lease(views);
    bool viewed = views->lease_capsules;
    views_put_back(views, self->lease.slot);
    if (ending == PUT_BACK) { /* before the user has seen it */
        ring_put_back(&ring->ring, &self->lease);
        return;
    }
    if (!self->settled) {
        ring_settle(&ring->ring, &self->lease, ending == FINISH ? DELIVERED : DROPPED);
        ring->has_delivered = true;
    }
    if (viewed) {
        withhold(views, &self->lease);
    } else {
        ring_release(&ring->ring, &self->lease);
    }
}

static enum ended end_lease(Lease *self, enum ending ending) {
    Ring *ring = self->ring;
    enum ended ended = ENDED;
    if (!ring) {
        return ENDED;
    }
    self->ring = NULL;
    if (ring_is_inherited(ring)) { /* the lease is the parent's */
        views_end_lease(self->views);
        views_put_back(self->views, self->lease.slot);
    } else if (is_writing(self)) {
        ended = end_writing(self, ring, ending == FINISH);
    } else {
        end_reading(self, ring, ending);
    }
    ring->leases--;
    ring_let_go_if_unused(ring);
    Py_DECREF(ring);
    Py_CLEAR(self->handle);
    return ended;
}

static bool has_handed_out_arrays(const Lease *self) {
    for (size_t index = 0; index <= self->ring->field_count; index++) {
        if (self->views->fields[index].array) {
            return true;
        }
    }
    return false;
}

static void lease_dealloc(Lease *self) {
    bool forgotten =
        self->ring && !self->labelled && !self->entered && !ring_is_inherited(self->ring);
    if (forgotten && !PyErr_Occurred() && has_handed_out_arrays(self)) {
        self->ring->lost_write = true;
    }
    /* A rollout can also be read without a block, as in `ring.read()["obs"]`. */
    bool read = !is_writing(self) && !self->entered && !PyErr_Occurred();
    end_lease(self, read ? FINISH : DISCARD);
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

static PyObject *lease_numbers(Lease *self, void *unused) {
    return lease_runs(self) ? Py_NewRef(self->ring->numbers) : NULL;
}

static PyObject *lease_ring_spec(Lease *self, void *unused) {
    return lease_runs(self) ? Py_NewRef(self->ring->spec) : NULL;
}

static PyObject *lease_guarded(Lease *self, void *unused) {
    return lease_runs(self) ? PyBool_FromLong(guard_is_on(self->ring->ring.findings)) : NULL;
}

static PyObject *lease_slot(Lease *self, void *unused) {
    return lease_runs(self) ? PyLong_FromSize_t(self->lease.slot) : NULL;
}

/* The index of the running lease's field with that number, or -1 with an error. */
static Py_ssize_t field_index(Lease *self, PyObject *number) {
    Py_ssize_t index = lease_runs(self) ? PyLong_AsSsize_t(number) : -1;
    if (!PyErr_Occurred() && (size_t)index >= self->ring->field_count) {
        PyErr_SetString(PyExc_IndexError, "no such field");
        return -1;
    }
    return index;
}

static PyObject *lease_view(Lease *self, PyObject *number) {
    Py_ssize_t index = field_index(self, number);
    if (index < 0) {
        return NULL;
    }
    clear_field(self, self->ring, (size_t)index);
    return Py_XNewRef(views_array(self->views, (size_t)index, is_writing(self)));
}

static PyObject *lease_view_bytes(Lease *self, PyObject *unused) {
    if (!lease_runs(self)) {
        return NULL;
    }
    clear_untouched_fields(self, self->ring);
    return Py_XNewRef(views_array(self->views, self->ring->field_count, is_writing(self)));
}

/* (number, array): copies a whole field, which then needs no zeroing. */
static PyObject *lease_fill(Lease *self, PyObject *const *args, Py_ssize_t count) {
    Py_ssize_t index = has_arguments(count, 2) ? field_index(self, args[0]) : -1;
    if (index < 0) {
        return NULL;
    }
    PyObject *view = Py_XNewRef(views_array(self->views, (size_t)index, is_writing(self)));
    bool copied = view && PyArray_CopyObject((PyArrayObject *)view, args[1]) == 0;
    Py_XDECREF(view);
    return copied ? Py_NewRef(Py_None) : NULL;
}

/* A group of fields, or a name that the slot lacks, is left to the subclass. */
static PyObject *lease_field(Lease *self, PyObject *key) {
    PyObject *number = lease_runs(self) ? PyDict_GetItemWithError(self->ring->numbers, key) : NULL;
    if (number && PyLong_CheckExact(number)) {
        return lease_view(self, number);
    }
    return PyErr_Occurred() ? NULL : PyObject_CallMethod((PyObject *)self, "_group", "(O)", key);
}

static PyObject *lease_enter(Lease *self, PyObject *unused) {
    self->entered = true;
    return Py_NewRef((PyObject *)self);
}

static PyObject *lease_exit(Lease *self, PyObject *const *args, Py_ssize_t count) {
    if (!has_arguments(count, 3)) {
        return NULL;
    }
    /* A generator that yields from inside a reader's block has delivered its rollout. */
    bool clean = args[0] == Py_None || (args[0] == PyExc_GeneratorExit && !is_writing(self));
    switch (end_lease(self, clean ? FINISH : DISCARD)) {
    case ARENA_CLOSED:
        return raise_shmbuf_error("Closed", "the slot was not published, since the arena was "
                                            "closed while it was being written");
    case NOT_DETACHED:
        PyErr_SetString(PyExc_MemoryError,
                        "the slot was not published, since slices or tensors of it outlive its "
                        "block and there is no memory to move them to; delete them in the block");
        return NULL;
    default:
        return Py_NewRef(Py_None);
    }
}

static PyObject *lease_discard(Lease *self, PyObject *unused) {
    end_lease(self, DISCARD);
    return Py_NewRef(Py_None);
}

static PyObject *lease_put_back(Lease *self, PyObject *unused) {
    end_lease(self, PUT_BACK);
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

/* Counts the rollout as quarantined. The lease runs on, for the dump to take over. */
static PyObject *lease_quarantine(Lease *self, PyObject *unused) {
    if (!lease_runs(self)) {
        return NULL;
    }
    ring_settle(&self->ring->ring, &self->lease, QUARANTINED);
    self->settled = true;
    return Py_NewRef(Py_None);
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
    {"discard", (PyCFunction)lease_discard, METH_NOARGS,
     "discard($self)\n--\n\n"
     "Gives the slot back before the end of its ``with`` block.\n\n"
     "A writer then publishes nothing, and a reader's rollout counts as dropped."},
    METHOD("_view", lease_view, METH_O),
    METHOD("_view_bytes", lease_view_bytes, METH_NOARGS),
    METHOD("_fill", lease_fill, METH_FASTCALL),
    METHOD("_quarantine", lease_quarantine, METH_NOARGS),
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
    {"_numbers", (getter)lease_numbers, NULL, NULL, NULL},
    {"_spec", (getter)lease_ring_spec, NULL, NULL, NULL},
    {"_guarded", (getter)lease_guarded, NULL, NULL, NULL},
    {"_slot", (getter)lease_slot, NULL, NULL, NULL},
    {0},
};

TYPE_SPEC(lease_spec, "Lease", Lease, Py_TPFLAGS_BASETYPE, {Py_tp_dealloc, lease_dealloc},
          {Py_tp_methods, methods}, {Py_tp_members, members}, {Py_tp_getset, properties},
          {Py_mp_subscript, lease_field});
