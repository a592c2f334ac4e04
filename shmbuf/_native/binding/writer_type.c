#include "writer_type.h"

#include "intake.h"
#include "limit_types.h"
#include "store_object.h"

#include <stdio.h>

PyTypeObject *writer_type;

typedef struct {
    PyObject ob_base;
    Store *owner;
    PyObject *limits;
    struct appender appender;
    struct converters converters;
    /* As in buffers/replay/pacing.py. The first is 0 without pacing. */
    double samples_per_insert, tolerance, min_size;
    uint64_t due_ns;
    bool released; /* its lane may be another process's */
    /* The GIL keeps threads apart, until one goes without it. Then all take the mutex. */
    int threads_without_gil;
    pthread_mutex_t mutex;
} Writer;

static inline enum outcome append(Writer *self, const struct addition *addition,
                                  struct id_range *ids) {
    struct store *store = &self->owner->store;
    size_t added;
    enum outcome outcome = append_rows(store, &self->appender, addition, &added);
    if (outcome == DONE || outcome == NO_ROOM) {
        int64_t step = (int64_t)store->lane_count, count = (int64_t)added;
        *ids = (struct id_range){id_of(store, self->appender.next) - count * step, step, count};
    }
    return outcome;
}

/* Without an addition, it marks a break in time. */
static enum outcome append_without_gil(Writer *self, const struct addition *addition,
                                       const uint8_t *with_next, bool release,
                                       struct id_range *ids) {
    enum outcome outcome = DONE;
    self->threads_without_gil++;
    RUN_ENDPOINT(&self->owner->endpoint, true, {
        pthread_mutex_lock(&self->mutex);
        if (self->released) {
            outcome = NEEDS_UPKEEP;
        } else {
            outcome = addition ? append(self, addition, ids)
                               : append_break(&self->owner->store, &self->appender, with_next);
            self->released = release;
        }
        pthread_mutex_unlock(&self->mutex);
    });
    self->threads_without_gil--;
    return outcome;
}

static PyObject *raise_no_room(int64_t added) {
    char message[400];
    snprintf(message, sizeof message,
             "this replay buffer needs more memory to hold its capacity, for compressed values or "
             "final observations, and the job's limits leave none. It keeps all its rows, and the "
             "first %lld of this call. Give the job more memory, lower capacity, or pass "
             "min_capacity= to let it drop old rows",
             (long long)added);
    return raise_shmbuf_error("BudgetExceeded", message);
}

/* Whether one more step is within the tolerance. If not, Python finds out how long to wait. */
static bool pacing_admits(const Writer *self) {
    const struct store *store = &self->owner->store;
    uint64_t added = 0;
    for (size_t lane = 0; lane < store->lane_count; lane++) {
        uint64_t end, invalid;
        if (!lane_committed(&store->lanes[lane], &end, &invalid) || invalid > end ||
            end >= POSITION_LIMIT) {
            return false;
        }
        added += end - invalid;
    }
    double credit = ((double)added - self->min_size) * self->samples_per_insert -
                    (double)load_relaxed(&store->control[DELIVERED]);
    return credit + (double)store->envs * self->samples_per_insert - self->tolerance <= 0;
}

static enum outcome add_taken(Writer *self, struct intake *intake, PyObject *valid,
                              PyObject *priorities, PyObject *links, bool checked_peers,
                              uint64_t author, struct id_range *ids) {
    struct store *store = &self->owner->store;
    npy_intp rows = intake->rows;
    struct addition addition = {.count = (size_t)rows,
                                .sources = intake->sources,
                                .castings = intake->any_casting ? intake->castings : NULL,
                                .author = author};
    if ((store->envs > 1 && addition.count % store->envs) ||
        (valid != Py_None && !(addition.valid = intake_valid(intake, valid))) ||
        (links != Py_None && !(addition.links = vector_data(links, NPY_UINT8, rows))) ||
        (priorities != Py_None &&
         !(store->first_priorities &&
           (addition.priorities = intake_priorities(intake, priorities))))) {
        return NEEDS_CONVERSION;
    }
    bool paced = self->samples_per_insert && !checked_peers;
    if (!endpoint_is_usable(&self->owner->endpoint) || (paced && !pacing_admits(self))) {
        return NEEDS_UPKEEP;
    }
    enum outcome outcome =
        self->threads_without_gil || self->released ||
                work_of(store, addition.count * store->plain_row_bytes) >= GIL_FREE_BYTES
            ? append_without_gil(self, &addition, NULL, false, ids)
            : append(self, &addition, ids);
    if (outcome == NO_ROOM) {
        raise_no_room(ids->count);
    }
    if (paced && outcome == DONE && endpoint_is_usable(&self->owner->endpoint)) {
        signal_notify(&store->control[DATA_SIGNAL]);
    }
    return outcome;
}

enum outcome writer_add_rows(PyObject *writer, PyObject *rows, PyObject *valid,
                             PyObject *priorities, PyObject *links, bool single, bool checked_peers,
                             uint64_t author, struct id_range *ids) {
    Writer *self = (Writer *)writer;
    if (!endpoint_admits(&self->owner->endpoint, &self->due_ns, checked_peers)) {
        return NEEDS_UPKEEP;
    }
    const struct store *store = &self->owner->store;
    struct schema schema = {self->owner->forms, store->column_count, self->owner->nodes};
    struct intake intake;
    enum outcome outcome =
        intake_open(&intake, schema, store, &self->converters, rows, single)
            ? add_taken(self, &intake, valid, priorities, links, checked_peers, author, ids)
            : NEEDS_CONVERSION;
    intake_close(&intake);
    return outcome;
}

/* (rows, valid, priorities, links, single[, author]) -> the rows' ids as (first, step, count), or
 * an outcome. Python has just looked after the peers. */
static PyObject *writer_add(Writer *self, PyObject *const *args, Py_ssize_t count) {
    if (count != 6 && !has_arguments(count, 5)) {
        return NULL;
    }
    struct id_range ids;
    uint64_t author = count == 6 ? PyLong_AsUnsignedLongLongMask(args[5]) : 0;
    enum outcome outcome = writer_add_rows((PyObject *)self, args[0], args[1], args[2], args[3],
                                           args[4] == Py_True, true, author, &ids);
    if (outcome == DONE) {
        return Py_BuildValue("LLL", ids.first, ids.step, ids.count);
    }
    return PyErr_Occurred() ? NULL : PyLong_FromLong(outcome);
}

static PyObject *cut(Writer *self, const uint8_t *with_next, bool release) {
    if (!endpoint_is_open(&self->owner->endpoint)) {
        return NULL;
    }
    /* Without room the next values stay pending, which is right only if all of them are known. */
    return append_without_gil(self, NULL, with_next, release, NULL) == NO_ROOM && with_next
               ? raise_no_room(0)
               : Py_NewRef(Py_None);
}

/* ([a bool for each env: whether its last row's next values are known]) */
static PyObject *writer_cut(Writer *self, PyObject *args) {
    PyObject *given = NULL;
    const uint8_t *with_next = NULL;
    if (!PyArg_ParseTuple(args, "|O", &given)) {
        return NULL;
    }
    if (given && !(with_next = vector_data(given, NPY_BOOL, (npy_intp)self->owner->store.envs))) {
        return PyErr_Format(PyExc_TypeError, "expected a bool for each env");
    }
    return cut(self, with_next, false);
}

/* Waits for other threads' adds, marks a break, and declines all later ones. */
static PyObject *writer_release(Writer *self, PyObject *unused) {
    return cut(self, NULL, true);
}

/* (to_dict, to_array): see `struct converters`. */
static PyObject *writer_convert_with(Writer *self, PyObject *args) {
    struct converters given, old = self->converters;
    if (!PyArg_ParseTuple(args, "OO", &given.to_dict, &given.to_array)) {
        return NULL;
    }
    self->converters = (struct converters){Py_NewRef(given.to_dict), Py_NewRef(given.to_array)};
    Py_XDECREF(old.to_dict);
    Py_XDECREF(old.to_array);
    return Py_NewRef(Py_None);
}

/* (samples_per_insert, tolerance, min_size): holds back the adds that Python does not see. */
static PyObject *writer_pace(Writer *self, PyObject *args) {
    return PyArg_ParseTuple(args, "ddd", &self->samples_per_insert, &self->tolerance,
                            &self->min_size)
               ? Py_NewRef(Py_None)
               : NULL;
}

static PyObject *writer_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Store *owner;
    size_t lane;
    unsigned long long ticket;
    PyObject *limits = NULL;
    if (!PyArg_ParseTuple(args, "O!nK|O!", store_type, &owner, &lane, &ticket, limit_reader_type,
                          &limits) ||
        !endpoint_is_open(&owner->endpoint)) {
        return NULL;
    }
    if (lane >= owner->store.lane_count) {
        return PyErr_Format(PyExc_IndexError, "no such lane");
    }
    Writer *self = (Writer *)PyType_GenericAlloc(type, 0);
    if (!self) {
        return NULL;
    }
    self->owner = (Store *)Py_NewRef((PyObject *)owner);
    self->limits = Py_XNewRef(limits);
    pthread_mutex_init(&self->mutex, NULL);
    if (!appender_init(&self->appender, &owner->store, lane, ticket,
                       limits ? limit_reader_of(limits) : NULL)) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    return (PyObject *)self;
}

static void writer_dealloc(Writer *self) {
    appender_free(&self->appender);
    Py_XDECREF(self->converters.to_dict);
    Py_XDECREF(self->converters.to_array);
    Py_XDECREF(self->limits);
    Py_DECREF(self->owner);
    free_instance((PyObject *)self);
}

static PyMethodDef methods[] = {
    METHOD("add", writer_add, METH_FASTCALL),
    METHOD("convert_with", writer_convert_with, METH_VARARGS),
    METHOD("pace", writer_pace, METH_VARARGS),
    METHOD("cut", writer_cut, METH_VARARGS),
    METHOD("release", writer_release, METH_NOARGS),
    {0},
};

TYPE_SPEC(writer_spec, "Writer", Writer, 0, {Py_tp_new, writer_new},
          {Py_tp_dealloc, writer_dealloc}, {Py_tp_methods, methods});
