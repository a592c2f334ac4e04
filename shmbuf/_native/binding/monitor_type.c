/* MemoryMonitor: starts, stops and listens to the thread in memory/monitor.c. */
#include "exports.h"

#include "limit_types.h"
#include "storage_object.h"

#include "../memory/monitor.h"

typedef struct {
    PyObject ob_base;
    struct monitor monitor;
    PyObject *held; /* all that the thread uses, until it has stopped. The reader is first. */
    unsigned fork_depth;
    bool running;
} Monitor;

/* `item` is (a Storage that can grow, whether it yields, whether it has a share of the floor). */
static bool add_buffer(Monitor *self, PyObject *item, bool may_grow) {
    Storage *storage;
    int yields, has_floor;
    if (!PyArg_Parse(item, "(O!pp)", storage_type, &storage, &yields, &has_floor)) {
        return false;
    }
    if (!endpoint_is_open(&storage->endpoint) ||
        PyList_Append(self->held, (PyObject *)storage) < 0 ||
        PyList_Append(self->held, (PyObject *)storage->endpoint.mapping) < 0) {
        return false;
    }
    /* The last owner may have died before it had punched out all that it had retired. */
    self->monitor.buffers[self->monitor.buffer_count++] = (struct monitored){
        .storage = &storage->storage,
        .yields = yields,
        .has_floor = has_floor,
        .may_grow = may_grow || !yields,
        .rows_added = elastic_rows_added(&storage->storage),
        .shortage_seen = load_relaxed(&storage->storage.control[LOG_SHORTAGE]),
        .needs_sweep = yields && may_grow && load_relaxed(&storage->storage.control[NEXT_BLOCK])};
    count_up(&storage->storage.control[RETIREMENTS], 1);
    return true;
}

/* (reader, buffers, ticket, cushion, floor, whether elastic buffers may grow, has a callback) */
static PyObject *monitor_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Monitor *self = (Monitor *)PyType_GenericAlloc(type, 0);
    PyObject *reader, *buffers;
    int may_grow, has_callback;
    if (!self) {
        return NULL;
    }
    struct monitor *monitor = &self->monitor;
    struct cushion_rule *cushion = &monitor->cushion;
    pthread_mutex_init(&monitor->mutex, NULL);
    self->fork_depth = fork_depth;
    bool done =
        PyArg_ParseTuple(args, "O!O!K(Kdd)Kpp", limit_reader_type, &reader, &PyList_Type, &buffers,
                         &monitor->ticket, &cushion->bytes, &cushion->share, &cushion->small_share,
                         &monitor->floor_bytes, &may_grow, &has_callback) &&
        (self->held = Py_BuildValue("[O]", reader)) &&
        (monitor->buffers = new_items((size_t)PyList_Size(buffers), sizeof(struct monitored)));
    for (Py_ssize_t i = 0; done && i < PyList_Size(buffers); i++) {
        done = add_buffer(self, PyList_GetItem(buffers, i), may_grow);
    }
    if (!done) {
        Py_DECREF(self);
        return NULL;
    }
    monitor->reader = limit_reader_of(reader);
    monitor->has_callback = has_callback;
    return (PyObject *)self;
}

static bool is_stopped(const Monitor *self) {
    return !self->held || self->fork_depth != fork_depth;
}

static bool can_look(const Monitor *self) {
    if (self->running || is_stopped(self)) {
        PyErr_SetString(PyExc_RuntimeError, "the monitor is running, or has been stopped");
        return false;
    }
    return true;
}

/* Looks once on this thread, so that writers may grow as soon as it returns. */
static PyObject *py_look(Monitor *self, PyObject *unused) {
    return can_look(self) ? PyLong_FromUnsignedLongLong(monitor_look(&self->monitor)) : NULL;
}

static PyObject *py_start(Monitor *self, PyObject *unused) {
    if (!can_look(self)) {
        return NULL;
    }
    if ((errno = monitor_start(&self->monitor))) {
        return raise_from("pthread_create");
    }
    self->running = true;
    return Py_NewRef(Py_None);
}

static PyObject *py_set_reader(Monitor *self, PyObject *args) {
    PyObject *reader;
    if (!PyArg_ParseTuple(args, "O!", limit_reader_type, &reader)) {
        return NULL;
    }
    if (!is_stopped(self)) {
        pthread_mutex_lock(&self->monitor.mutex);
        self->monitor.reader = limit_reader_of(reader);
        pthread_mutex_unlock(&self->monitor.mutex);
        PyList_SetItem(self->held, 0, Py_NewRef(reader));
    }
    return Py_NewRef(Py_None);
}

/* It keeps the GIL, so that no other call can come between. The thread ends within one look. */
static void stop(Monitor *self) {
    if (self->running && self->fork_depth == fork_depth) {
        monitor_stop(&self->monitor);
    }
    self->running = false;
    Py_CLEAR(self->held);
}

static PyObject *py_stop(Monitor *self, PyObject *unused) {
    stop(self);
    return Py_NewRef(Py_None);
}

/* (seen) -> (what to pass next, the levels, the first shrink's cause if any, the alarms, the last
 * one's cause if any, the cushion, whether punching has failed), once there is news or a moment has
 * passed. None once the monitor has stopped. */
static PyObject *py_wait(Monitor *self, PyObject *args) {
    unsigned long long seen;
    if (!PyArg_ParseTuple(args, "K", &seen)) {
        return NULL;
    }
    if (is_stopped(self)) {
        return Py_NewRef(Py_None);
    }
    PyThreadState *thread_state = PyEval_SaveThread();
    signal_sleep(&self->monitor.report_signal, seen, LONGEST_SLEEP_NS);
    signal_sleep(&self->monitor.report_signal, seen, LONGEST_SLEEP_NS);
    seen = signal_read(&self->monitor.report_signal);
    pthread_mutex_lock(&self->monitor.mutex);
    struct report report = self->monitor.report;
    pthread_mutex_unlock(&self->monitor.mutex);
    PyEval_RestoreThread(thread_state);
    return Py_BuildValue("KNNKNKi", seen, level_list(report.levels, report.level_count),
                         level_list(&report.shrink_cause, report.shrinks > 0), report.alarms,
                         level_list(&report.alarm_cause, report.alarms > 0), report.cushion,
                         report.punch_failed);
}

static void monitor_dealloc(Monitor *self) {
    stop(self);
    free(self->monitor.buffers);
    free_instance((PyObject *)self);
}

static PyMethodDef methods[] = {
    METHOD("look", py_look, METH_NOARGS),
    METHOD("start", py_start, METH_NOARGS),
    METHOD("set_reader", py_set_reader, METH_VARARGS),
    METHOD("stop", py_stop, METH_NOARGS),
    METHOD("wait", py_wait, METH_VARARGS),
    {0},
};

TYPE_SPEC(monitor_spec, "MemoryMonitor", Monitor, 0, {Py_tp_new, monitor_new},
          {Py_tp_dealloc, monitor_dealloc}, {Py_tp_methods, methods});
