#include "ring_type.h"

#include "checklist.h"
#include "exports.h"
#include "withholding.h"

#include <structmember.h>

PyTypeObject *ring_type;

/* `fields` has an (offset, bytes for each env) for every field with the env axis. */
static bool parse_env_fields(struct env_layout *layout, PyObject *fields, size_t slot_bytes) {
    Py_ssize_t count = PySequence_Size(fields);
    if (count < 0) {
        return false;
    }
    if (!(layout->fields = new_items((size_t)count, sizeof *layout->fields))) {
        return false;
    }
    for (; layout->field_count < (size_t)count; layout->field_count++) {
        struct env_field *field = &layout->fields[layout->field_count];
        PyObject *pair = PySequence_GetItem(fields, (Py_ssize_t)layout->field_count);
        bool parsed = pair && PyArg_ParseTuple(pair, "nn", &field->offset, &field->env_bytes);
        Py_XDECREF(pair);
        if (!parsed) {
            return false;
        }
        if (!layout->envs || field->offset > slot_bytes ||
            field->env_bytes > (slot_bytes - field->offset) / layout->envs) {
            PyErr_SetString(PyExc_ValueError, "a field's envs do not fit the slot");
            return false;
        }
    }
    return true;
}

static bool parse_field(struct ring_field *field, PyObject *triple, size_t slot_bytes) {
    if (!PyArg_ParseTuple(triple, "nO&O&", &field->offset, PyArray_DescrConverter, &field->dtype,
                          PyArray_IntpConverter, &field->shape)) {
        return false;
    }
    npy_intp count = PyArray_OverflowMultiplyList(field->shape.ptr, field->shape.len);
    if (count < 0 || __builtin_mul_overflow(count, PyDataType_ELSIZE(field->dtype), &field->size) ||
        field->offset > slot_bytes || field->size > slot_bytes - field->offset) {
        PyErr_SetString(PyExc_ValueError, "a field does not fit the slot");
        return false;
    }
    return true;
}

/* `fields` has an (offset, dtype, shape) for every field, and then one for the whole slot. */
static bool parse_fields(Ring *self, PyObject *fields) {
    size_t count = (size_t)PyList_Size(fields);
    if (!count || !(self->fields = calloc(count, sizeof *self->fields)) ||
        !(self->views = calloc(self->ring.slot_count, sizeof *self->views))) {
        PyErr_NoMemory();
        return false;
    }
    self->field_count = count - 1;
    for (size_t i = 0; i < count; i++) {
        if (!parse_field(&self->fields[i], PyList_GetItem(fields, (Py_ssize_t)i),
                         self->ring.slot_bytes)) {
            return false;
        }
    }
    return true;
}

static bool ring_parse(Ring *self, PyObject *args, PyObject *keywords) {
    static char *names[] = {"",
                            "",
                            "index",
                            "slots",
                            "slot_bytes",
                            "most_withheld",
                            "drop_oldest",
                            "checks",
                            "ticket",
                            "liveness_lock",
                            "slot_type",
                            "spec",
                            "numbers",
                            "fields",
                            "envs",
                            "env_fields",
                            NULL};
    struct ring *ring = &self->ring;
    Mapping *mapping;
    Checklist *checks;
    PyObject *regions, *liveness_lock, *spec, *numbers, *fields, *env_fields;
    PyTypeObject *slot_type;
    int drop_oldest;
    if (!PyArg_ParseTupleAndKeywords(
            args, keywords, "O!O!KnnnpO!KOO!OO!O!nO", names, mapping_type, &mapping, &PyDict_Type,
            &regions, &ring->buffer_index, &ring->slot_count, &ring->slot_bytes,
            &ring->most_withheld, &drop_oldest, checklist_type, &checks, &ring->ticket,
            &liveness_lock, &PyType_Type, &slot_type, &spec, &PyDict_Type, &numbers, &PyList_Type,
            &fields, &self->env_layout.envs, &env_fields) ||
        !parse_fields(self, fields) ||
        !parse_env_fields(&self->env_layout, env_fields, ring->slot_bytes)) {
        return false;
    }
    if (checks->extent > ring->slot_bytes || ring->ticket >= TICKET_LIMIT ||
        !PyType_IsSubtype(slot_type, lease_type)) {
        PyErr_SetString(PyExc_ValueError, "the ring's arguments do not agree");
        return false;
    }
    ring->drop_oldest = drop_oldest;
    ring->checks = &checks->list;
    ring->probe_descriptor = mapping->descriptor;
    self->spec = Py_NewRef(spec);
    self->numbers = Py_NewRef(numbers);
    self->checks = Py_NewRef((PyObject *)checks);
    self->liveness_lock = Py_NewRef(liveness_lock);
    self->slot_type = (PyTypeObject *)Py_NewRef((PyObject *)slot_type);
    return endpoint_open(&self->endpoint, mapping, regions) &&
           (ring->control =
                mapping_region(mapping, regions, "control", CONTROL_WORD_COUNT, sizeof(word))) &&
           (ring->findings =
                mapping_region(mapping, regions, "findings", 1, sizeof(struct findings))) &&
           (ring->slots = mapping_region(mapping, regions, "states", ring->slot_count,
                                         sizeof(struct slot))) &&
           (ring->data =
                mapping_region(mapping, regions, "slots", ring->slot_count, ring->slot_bytes));
}

static PyObject *ring_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Ring *self = (Ring *)PyType_GenericAlloc(type, 0);
    if (self && !ring_parse(self, args, keywords)) {
        Py_CLEAR(self);
    }
    return (PyObject *)self;
}

static void ring_dealloc(Ring *self) {
    for (size_t i = 0; self->fields && i <= self->field_count; i++) {
        Py_XDECREF((PyObject *)self->fields[i].dtype);
        PyDimMem_FREE(self->fields[i].shape.ptr);
    }
    free(self->fields);
    free(self->views);
    free(self->env_layout.fields);
    Py_XDECREF(self->empty_poll.type);
    Py_XDECREF(self->empty_poll.message);
    Py_XDECREF(self->spec);
    Py_XDECREF(self->numbers);
    Py_XDECREF((PyObject *)self->endpoint.mapping);
    Py_XDECREF(self->liveness_lock);
    Py_XDECREF(self->checks);
    Py_XDECREF((PyObject *)self->slot_type);
    free_instance((PyObject *)self);
}

static PyObject *ring_close(Ring *self, PyObject *forked) {
    if (!self->endpoint.closed && !ring_is_inherited(self)) {
        signal_notify(&self->ring.control[DATA_SIGNAL]);
        signal_notify(&self->ring.control[ROOM_SIGNAL]);
    }
    endpoint_close(&self->endpoint, ring_is_inherited(self));
    ring_let_go_if_unused(self);
    return Py_NewRef(Py_None);
}

static bool try_lease(Ring *self, bool writing, uint64_t version, struct lease *lease) {
    return writing ? ring_lease_free(&self->ring, lease)
                   : !findings_halted(self->ring.findings) &&
                         ring_lease_filled(&self->ring, version, lease);
}

static bool lease_or_wait(Ring *self, bool writing, uint64_t version, double seconds,
                          struct lease *lease) {
    word *control = self->ring.control, *signal = &control[writing ? ROOM_SIGNAL : DATA_SIGNAL];
    uint64_t seen = signal_read(signal), waited;
    if (try_lease(self, writing, version, lease)) {
        return true;
    }
    /* Nobody waits for a slot that only they themselves could free. */
    if (self->withheld && (writing || ring_is_all_with_readers(&self->ring)) &&
        free_withheld_slot(self, writing ? THIS_THREAD : ANY_THREAD) && writing &&
        try_lease(self, writing, version, lease)) {
        return true;
    }
    if (!(seconds > 0)) {
        return false;
    }
    RUN_ENDPOINT(&self->endpoint, true,
                 waited = signal_wait(signal, seen, (uint64_t)(MIN(seconds, 1) * 1e9)));
    count_up(&control[writing ? WRITERS_WAITED_NS : READERS_WAITED_NS], waited);
    return !self->endpoint.closed && try_lease(self, writing, version, lease);
}

static Lease *take_lease(Ring *self, const struct request *request, bool writing) {
    Lease *lease = (Lease *)PyType_GenericAlloc(self->slot_type, 0);
    if (!lease) {
        return NULL;
    }
    if (!endpoint_is_usable(&self->endpoint) ||
        !lease_or_wait(self, writing, request->version, request->seconds, &lease->lease)) {
        Py_DECREF(lease);
        return NULL;
    }
    if (!(lease->views = views_take(self, lease->lease.slot, writing))) {
        (writing ? ring_release : ring_put_back)(&self->ring, &lease->lease);
        Py_DECREF(lease);
        return NULL;
    }
    self->leases++;
    lease->ring = (Ring *)Py_NewRef((PyObject *)self);
    lease->handle = Py_NewRef(request->handle);
    lease->lease.data = lease->views->data;
    lease->clear = request->clear;
    return lease;
}

Lease *ring_begin_write(Ring *self, const struct request *request, uint64_t writer_number,
                        bool checked_peers) {
    if (self->lost_write && endpoint_is_usable(&self->endpoint)) {
        self->lost_write = false;
        raise_shmbuf_error("SchemaError",
                           "an earlier slot was filled outside a with block, so its rollout was "
                           "never published. Write it inside `with ring.write() as slot:`, or "
                           "call slot.discard() to give it up");
        return NULL;
    }
    Lease *lease = endpoint_admits(&self->endpoint, &self->writing_due_ns, checked_peers)
                       ? take_lease(self, request, true)
                       : NULL;
    if (lease) {
        lease->lease.label.version = request->version;
        lease->lease.label.writer = writer_number;
    }
    return lease;
}

static enum verdict scan_slot(Ring *self, const struct lease *seen) {
    enum verdict verdict;
    RUN_ENDPOINT(&self->endpoint, self->ring.slot_bytes >= GIL_FREE_BYTES,
                 verdict = ring_scan(&self->ring, seen));
    return verdict;
}

Lease *ring_begin_read(Ring *self, const struct request *request) {
    Lease *lease = take_lease(self, request, false);
    if (lease) {
        lease->labelled = true;
        if (guard_is_on(self->ring.findings)) {
            enum verdict verdict = ring_verdict(&self->ring, &lease->lease);
            lease->bad = (verdict ? verdict : scan_slot(self, &lease->lease)) != VERDICT_CLEAN;
        }
    }
    return lease;
}

void ring_raise_if_still_empty(Ring *self, uint64_t min_version) {
    struct empty_poll *poll = &self->empty_poll;
    struct ring *ring = &self->ring;
    if (!endpoint_admits(&self->endpoint, &poll->due_ns, false) ||
        findings_halted(ring->findings) || min_version != poll->min_version ||
        load_relaxed(&ring->control[STALE]) != poll->stale) {
        return;
    }
    bool same_writers = poll->writer ? poll->writer == ring->ticket ||
                                           byte_is_locked(ring->probe_descriptor, poll->writer)
                                     : ring_is_unused(ring);
    if (same_writers) {
        PyErr_SetObject(poll->type, poll->message);
    }
}

/* (type, message, min_version, writer). See struct empty_poll. */
static PyObject *ring_note_empty_poll(Ring *self, PyObject *args) {
    struct empty_poll poll = {0}, old = self->empty_poll;
    if (!PyArg_ParseTuple(args, "OUKK", &poll.type, &poll.message, &poll.min_version,
                          &poll.writer)) {
        return NULL;
    }
    if (endpoint_admits(&self->endpoint, &poll.due_ns, true)) {
        poll.stale = load_relaxed(&self->ring.control[STALE]);
        Py_INCREF(poll.type);
        Py_INCREF(poll.message);
        self->empty_poll = poll;
        Py_XDECREF(old.type);
        Py_XDECREF(old.message);
    }
    return Py_NewRef(Py_None);
}

static PyObject *lease_or_none(Lease *lease) {
    return lease || PyErr_Occurred() ? (PyObject *)lease : Py_NewRef(Py_None);
}

/* (handle, version, seconds, clear, writer_number, checked_peers) -> a lease, or None. */
static PyObject *ring_write(Ring *self, PyObject *args) {
    struct request request;
    unsigned long long writer_number;
    int clear, checked_peers;
    if (!PyArg_ParseTuple(args, "OKdpKp", &request.handle, &request.version, &request.seconds,
                          &clear, &writer_number, &checked_peers)) {
        return NULL;
    }
    request.clear = clear;
    return lease_or_none(ring_begin_write(self, &request, writer_number, checked_peers));
}

/* (handle, min_version, seconds) -> a lease, or None. */
static PyObject *ring_read(Ring *self, PyObject *args) {
    struct request request = {0};
    if (!PyArg_ParseTuple(args, "OKd", &request.handle, &request.version, &request.seconds)) {
        return NULL;
    }
    return lease_or_none(ring_begin_read(self, &request));
}

static bool has_slot(Ring *self, size_t index) {
    if (index >= self->ring.slot_count) {
        PyErr_SetString(PyExc_IndexError, "no such slot");
        return false;
    }
    return endpoint_is_open(&self->endpoint);
}

static PyObject *ring_look(Ring *self, PyObject *args) {
    size_t index;
    struct lease seen;
    if (!PyArg_ParseTuple(args, "n", &index) || !has_slot(self, index)) {
        return NULL;
    }
    fence_acquire(); /* [reuse], for copies that Python has made */
    bool published = ring_peek(&self->ring, index, &seen);
    return Py_BuildValue("nKKNNKKKKK", index, phase_of(seen.state), generation_of(seen.state),
                         PyBool_FromLong(published),
                         PyBool_FromLong(ring_verdict(&self->ring, &seen)), seen.label.sequence,
                         seen.label.version, seen.label.writer, seen.label.ticket,
                         seen.label.serial);
}

/* (slot, on_bad) -> whether there was anything to scan. `on_bad` runs before the verdict is
 * out, since a reader that sees it frees the slot, and with it the evidence. */
static PyObject *ring_scan_slot(Ring *self, PyObject *args) {
    size_t index;
    PyObject *on_bad;
    struct lease seen;
    if (!PyArg_ParseTuple(args, "nO", &index, &on_bad) || !has_slot(self, index)) {
        return NULL;
    }
    if (!ring_peek(&self->ring, index, &seen) || ring_verdict(&self->ring, &seen)) {
        return Py_NewRef(Py_False);
    }
    enum verdict verdict = scan_slot(self, &seen);
    if (verdict == VERDICT_BAD) {
        PyObject *result = PyObject_CallNoArgs(on_bad);
        if (!result) {
            return NULL;
        }
        Py_DECREF(result);
    }
    if (verdict && !self->endpoint.closed) {
        ring_store_verdict(&self->ring, &seen, verdict);
    }
    return Py_NewRef(Py_True);
}

static PyObject *ring_lost(Ring *self, PyObject *unused) {
    return endpoint_is_open(&self->endpoint) ? PyLong_FromSize_t(ring_count_lost(&self->ring))
                                             : NULL;
}

static PyObject *ring_filled(Ring *self, PyObject *unused) {
    return endpoint_is_open(&self->endpoint) ? PyLong_FromSize_t(ring_count_filled(&self->ring))
                                             : NULL;
}

static PyObject *ring_allow_withholding(Ring *self, PyObject *unused) {
    self->may_withhold = true;
    return Py_NewRef(Py_None);
}

static PyObject *ring_free_withheld_slot(Ring *self, PyObject *unused) {
    return PyBool_FromLong(endpoint_is_usable(&self->endpoint) &&
                           free_withheld_slot(self, ANY_THREAD));
}

static PyObject *ring_free_overdue_slots(Ring *self, PyObject *unused) {
    if (endpoint_is_usable(&self->endpoint)) {
        free_overdue_slots(self);
    }
    return Py_NewRef(Py_None);
}

static PyObject *ring_expect_fork(PyObject *no_self, PyObject *unused) {
    views_expect_fork();
    return Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {
    METHOD("write", ring_write, METH_VARARGS),
    METHOD("read", ring_read, METH_VARARGS),
    METHOD("note_empty_poll", ring_note_empty_poll, METH_VARARGS),
    METHOD("filled", ring_filled, METH_NOARGS),
    METHOD("look", ring_look, METH_VARARGS),
    METHOD("scan_slot", ring_scan_slot, METH_VARARGS),
    METHOD("lost", ring_lost, METH_NOARGS),
    METHOD("allow_withholding", ring_allow_withholding, METH_NOARGS),
    METHOD("free_withheld_slot", ring_free_withheld_slot, METH_NOARGS),
    METHOD("free_overdue_slots", ring_free_overdue_slots, METH_NOARGS),
    METHOD("expect_fork", ring_expect_fork, METH_NOARGS | METH_STATIC),
    METHOD("close", ring_close, METH_O),
    {0},
};

static PyMemberDef members[] = {
    {"has_delivered", T_BOOL, offsetof(Ring, has_delivered), READONLY, NULL},
    {0},
};

TYPE_SPEC(ring_spec, "Ring", Ring, 0, {Py_tp_new, ring_new}, {Py_tp_dealloc, ring_dealloc},
          {Py_tp_methods, methods}, {Py_tp_members, members});
