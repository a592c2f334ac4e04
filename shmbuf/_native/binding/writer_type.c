#include "writer_type.h"

#include "intake.h"
#include "limit_types.h"
#include "storage_object.h"

#include "../replay/append.h"

#include <stdio.h>

#define FIRST_SLEEP_NS 1000000
/* The longest that a break waits for the disk. After that its next values stay pending, and the
 * next add turns them into finals. */
#define LONGEST_BREAK_SECONDS 2

PyTypeObject *writer_type;

typedef struct {
    PyObject ob_base;
    Storage *owner;
    PyObject *limits;
    struct appender appender;
    struct converters converters;
    /* As in buffers/replay/pacing.py. The first is 0 without pacing. */
    double samples_per_insert, tolerance, min_size;
    uint64_t due_ns;
    bool released; /* its lane may be another process's */
    /* The GIL excludes other threads, unless one of them has released it during an add. While any
     * has, all take the mutex. */
    int threads_without_gil;
    pthread_mutex_t mutex;
    /* With a store. */
    PyObject *on_wait;                  /* see buffers/replay/disk_wait.py */
    const struct task *_Atomic halfway; /* an add that has some rows in, and waits for the disk */
    pthread_t waiter;                   /* its thread */
} Writer;

/* An add or, without an addition, a break in time. With a store it can take several attempts. */
struct task {
    const struct addition *addition;
    const uint8_t *with_next;
    bool release;
    size_t added;
    struct id_range *ids;
};

static inline enum outcome append(Writer *self, struct task *task) {
    struct storage *storage = &self->owner->storage;
    enum outcome outcome = append_rows(storage, &self->appender, task->addition, &task->added);
    int64_t step = (int64_t)storage->lane_count, count = (int64_t)task->added;
    *task->ids = (struct id_range){id_of(storage, self->appender.next.indexed.row) - count * step,
                                   step, count};
    return outcome;
}

/* Under the mutex. CONTENDED while another add waits halfway, since one add's rows stay together.
 */
static enum outcome attempt(Writer *self, struct task *task) {
    const struct task *halfway = load_relaxed(&self->halfway);
    if (self->released) {
        return NEEDS_UPKEEP;
    }
    if (halfway && halfway != task &&
        (task->addition || (task->release && !pthread_equal(self->waiter, pthread_self())))) {
        return CONTENDED;
    }
    if (!task->addition) {
        self->released = task->release;
        return append_break(&self->owner->storage, &self->appender, task->with_next);
    }
    enum outcome outcome = append(self, task);
    if (outcome == DISK_BEHIND && task->added) {
        self->waiter = pthread_self();
        store_relaxed(&self->halfway, task);
    }
    return outcome;
}

/* If it must wait, it wakes the flusher and sleeps for `sleep_ns` at most. */
static enum outcome attempt_and_sleep(Writer *self, struct task *task, uint64_t sleep_ns) {
    word *control = self->owner->storage.control;
    uint64_t seen = signal_read(&control[ROOM_SIGNAL]);
    pthread_mutex_lock(&self->mutex);
    enum outcome outcome = attempt(self, task);
    pthread_mutex_unlock(&self->mutex);
    if (outcome == DISK_BEHIND) {
        signal_notify(&control[FLUSH_SIGNAL]);
    }
    if (sleep_ns && (outcome == DISK_BEHIND || outcome == CONTENDED)) {
        count_up(&control[WRITERS_WAITED_NS], signal_wait(&control[ROOM_SIGNAL], seen, sleep_ns));
    }
    return outcome;
}

static enum outcome attempt_without_gil(Writer *self, struct task *task, uint64_t sleep_ns) {
    enum outcome outcome;
    self->threads_without_gil++;
    RUN_ENDPOINT(&self->owner->endpoint, true, outcome = attempt_and_sleep(self, task, sleep_ns));
    self->threads_without_gil--;
    return outcome;
}

/* Lets Python handle signals and look after the peers. False if it has raised, as it does for an
 * error of the disk and at the timeout. */
static bool may_wait(Writer *self, const struct task *task, uint64_t error, double waited,
                     double timeout) {
    PyObject *result =
        PyObject_CallFunction(self->on_wait, "Kndd", error, task->added, waited, timeout);
    Py_XDECREF(result);
    return result && endpoint_is_open(&self->owner->endpoint);
}

static bool must_wait(enum outcome outcome) {
    return outcome == DISK_BEHIND || outcome == DISK_FAILED || outcome == CONTENDED;
}

/* Goes on with a task whose last attempt had that outcome. It may return with an error set. A task
 * that is `optional` raises nothing for the disk, and gives up instead. */
static enum outcome wait_for_disk(Writer *self, struct task *task, enum outcome outcome,
                                  double timeout, bool optional) {
    word *control = self->owner->storage.control;
    if (outcome == CONTENDED && pthread_equal(self->waiter, pthread_self())) {
        raise_shmbuf_error("ShmbufError", "a signal handler called add while the add that it "
                                          "interrupted was waiting for the disk; add later");
        return outcome;
    }
    uint64_t start = clock_ns(), sleep_ns = FIRST_SLEEP_NS;
    while (must_wait(outcome)) {
        double waited = (double)(clock_ns() - start) / 1e9;
        uint64_t error = outcome == CONTENDED || !endpoint_is_usable(&self->owner->endpoint)
                             ? 0
                             : load_relaxed(&control[DISK_ERROR]);
        if (optional ? error || waited >= timeout || !endpoint_is_usable(&self->owner->endpoint)
                     : !may_wait(self, task, error, waited, timeout)) {
            break;
        }
        outcome = attempt_without_gil(self, task,
                                      (uint64_t)MIN((double)sleep_ns, (timeout - waited) * 1e9));
        sleep_ns = MIN(2 * sleep_ns, LONGEST_SLEEP_NS);
    }
    if (load_relaxed(&self->halfway) == task) {
        store_relaxed(&self->halfway, NULL);
    }
    if (outcome == NEEDS_UPKEEP && task->added) {
        raise_shmbuf_error("Closed", "the lane was released while an add to it was waiting for the "
                                     "disk, so only the first of its rows were added");
    }
    return outcome;
}

/* Whether the arena was closed during this add, so that its rows may have missed the owner's last
 * write to the store. Python then raises, unless the arena is kept. No fence is needed: the owner
 * makes system calls between announcing the end and that write. */
static bool may_have_missed_the_end(const Writer *self) {
    const struct endpoint *endpoint = &self->owner->endpoint;
    return endpoint_is_usable(endpoint) && load_relaxed(endpoint->arena_closed);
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
    const struct storage *storage = &self->owner->storage;
    uint64_t added = 0;
    for (size_t lane = 0; lane < storage->lane_count; lane++) {
        uint64_t end, invalid;
        if (!lane_committed(&storage->lanes[lane], &end, &invalid) || invalid > end ||
            end >= POSITION_LIMIT) {
            return false;
        }
        added += end - invalid;
    }
    double credit = ((double)added - self->min_size) * self->samples_per_insert -
                    (double)load_relaxed(&storage->control[DELIVERED]);
    return credit + (double)storage->envs * self->samples_per_insert - self->tolerance <= 0;
}

static enum outcome add_taken(Writer *self, struct intake *intake, PyObject *valid,
                              PyObject *priorities, PyObject *links, bool checked_peers,
                              uint64_t author, double timeout, struct id_range *ids) {
    struct storage *storage = &self->owner->storage;
    npy_intp rows = intake->rows;
    struct addition addition = {.count = (size_t)rows,
                                .sources = intake->sources,
                                .castings = intake->any_casting ? intake->castings : NULL,
                                .author = author};
    if ((storage->envs > 1 && addition.count % storage->envs) ||
        (valid != Py_None && !(addition.valid = intake_valid(intake, valid))) ||
        (links != Py_None && !(addition.links = vector_data(links, NPY_UINT8, rows))) ||
        (priorities != Py_None &&
         !(storage->first_priorities &&
           (addition.priorities = intake_priorities(intake, priorities))))) {
        return NEEDS_CONVERSION;
    }
    bool paced = self->samples_per_insert && !checked_peers;
    if (!endpoint_is_usable(&self->owner->endpoint) || (paced && !pacing_admits(self))) {
        return NEEDS_UPKEEP;
    }
    struct task task = {.addition = &addition, .ids = ids};
    enum outcome outcome =
        self->threads_without_gil || self->released || load_relaxed(&self->halfway) ||
                work_of(storage, addition.count * storage->plain_row_bytes) >= GIL_FREE_BYTES
            ? attempt_without_gil(self, &task, 0)
            : append(self, &task);
    if (must_wait(outcome)) {
        if (outcome == DISK_BEHIND && task.added && !load_relaxed(&self->halfway)) {
            self->waiter = pthread_self();
            store_relaxed(&self->halfway, &task);
        }
        outcome = wait_for_disk(self, &task, outcome, timeout, false);
    }
    if (storage->cached && outcome == DONE && may_have_missed_the_end(self) &&
        !may_wait(self, &task, 0, 0, INFINITY)) {
        return NEEDS_UPKEEP;
    }
    if (outcome == NO_ROOM) {
        raise_no_room(ids->count);
    }
    if (paced && outcome == DONE && endpoint_is_usable(&self->owner->endpoint)) {
        signal_notify(&storage->control[DATA_SIGNAL]);
    }
    return outcome;
}

enum outcome writer_add_rows(PyObject *writer, PyObject *rows, PyObject *valid,
                             PyObject *priorities, PyObject *links, bool single, bool checked_peers,
                             uint64_t author, double timeout, struct id_range *ids) {
    Writer *self = (Writer *)writer;
    if (!endpoint_admits(&self->owner->endpoint, &self->due_ns, checked_peers)) {
        return NEEDS_UPKEEP;
    }
    const struct storage *storage = &self->owner->storage;
    struct schema schema = {self->owner->forms, storage->column_count, self->owner->nodes};
    struct intake intake;
    enum outcome outcome = intake_open(&intake, schema, storage, &self->converters, rows, single)
                               ? add_taken(self, &intake, valid, priorities, links, checked_peers,
                                           author, timeout, ids)
                               : NEEDS_CONVERSION;
    intake_close(&intake);
    return outcome;
}

/* (rows, valid, priorities, links, single[, author, timeout]) -> the rows' ids as (first, step,
 * count), or an outcome. Python has just looked after the peers. */
static PyObject *writer_add(Writer *self, PyObject *const *args, Py_ssize_t count) {
    if (count != 7 && !has_arguments(count, 5)) {
        return NULL;
    }
    struct id_range ids;
    uint64_t author = count == 7 ? PyLong_AsUnsignedLongLongMask(args[5]) : 0;
    double timeout = count == 7 ? PyFloat_AsDouble(args[6]) : INFINITY;
    if (PyErr_Occurred()) {
        return NULL;
    }
    enum outcome outcome = writer_add_rows((PyObject *)self, args[0], args[1], args[2], args[3],
                                           args[4] == Py_True, true, author, timeout, &ids);
    if (outcome == DONE) {
        return Py_BuildValue("LLL", ids.first, ids.step, ids.count);
    }
    return PyErr_Occurred() ? NULL : PyLong_FromLong(outcome);
}

static PyObject *cut(Writer *self, const uint8_t *with_next) {
    if (!endpoint_is_open(&self->owner->endpoint)) {
        return NULL;
    }
    /* Without room the next values stay pending, which is right only if all of them are known. */
    struct task task = {.with_next = with_next};
    enum outcome outcome = attempt_without_gil(self, &task, 0);
    if (must_wait(outcome) && endpoint_is_usable(&self->owner->endpoint)) {
        outcome = wait_for_disk(self, &task, outcome, with_next ? INFINITY : LONGEST_BREAK_SECONDS,
                                !with_next);
    }
    if (outcome == NO_ROOM && with_next) {
        raise_no_room(0);
    }
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

/* ([a bool for each env: whether its last row's next values are known]) */
static PyObject *writer_cut(Writer *self, PyObject *args) {
    PyObject *given = NULL;
    const uint8_t *with_next = NULL;
    if (!PyArg_ParseTuple(args, "|O", &given)) {
        return NULL;
    }
    if (given && !(with_next = vector_data(given, NPY_BOOL, (npy_intp)self->owner->storage.envs))) {
        return PyErr_Format(PyExc_TypeError, "expected a bool for each env");
    }
    return cut(self, with_next);
}

/* Waits for other threads' adds, marks a break, and declines all later ones. */
static PyObject *writer_release(Writer *self, PyObject *unused) {
    struct task task = {.release = true};
    bool going = endpoint_is_open(&self->owner->endpoint);
    while (going && attempt_without_gil(self, &task, FIRST_SLEEP_NS) == CONTENDED) {
        going = PyErr_CheckSignals() == 0 && endpoint_is_open(&self->owner->endpoint);
    }
    return going ? Py_NewRef(Py_None) : NULL;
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
    Storage *owner;
    size_t lane;
    unsigned long long ticket;
    PyObject *on_wait, *limits = NULL;
    if (!PyArg_ParseTuple(args, "O!nKO|O!", storage_type, &owner, &lane, &ticket, &on_wait,
                          limit_reader_type, &limits) ||
        !endpoint_is_open(&owner->endpoint)) {
        return NULL;
    }
    if (lane >= owner->storage.lane_count) {
        return PyErr_Format(PyExc_IndexError, "no such lane");
    }
    Writer *self = (Writer *)PyType_GenericAlloc(type, 0);
    if (!self) {
        return NULL;
    }
    self->owner = (Storage *)Py_NewRef((PyObject *)owner);
    self->on_wait = Py_NewRef(on_wait);
    self->limits = Py_XNewRef(limits);
    pthread_mutex_init(&self->mutex, NULL);
    if (!appender_init(&self->appender, &owner->storage, lane, ticket,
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
    Py_DECREF(self->on_wait);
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
