#include "watch_type.h"

#include "gauges_type.h"
#include "store_object.h"
#include "store_type.h"

#include "../replay/memory_watch.h"

typedef struct {
    PyObject ob_base;
    struct memory_watch watch;
    PyObject *held; /* all that the thread uses, the mapping too, until it has stopped */
    unsigned fork_depth;
    bool running;
} Watch;

static bool add_buffers(Watch *self, PyObject *stores, bool may_grow) {
    size_t count = (size_t)PyTuple_Size(stores);
    if (!(self->watch.buffers = calloc(count + 1, sizeof(struct watched)))) {
        PyErr_NoMemory();
        return false;
    }
    for (size_t index = 0; index < count; index++) {
        Store *store = (Store *)PyTuple_GetItem(stores, (Py_ssize_t)index);
        if (!Py_IS_TYPE((PyObject *)store, store_type) || !is_elastic(&store->store)) {
            PyErr_SetString(PyExc_TypeError, "expected the stores of elastic buffers");
            return false;
        }
        if (!endpoint_is_open(&store->endpoint) ||
            PyList_Append(self->held, (PyObject *)store->endpoint.mapping) < 0) {
            return false;
        }
        /* The last owner may have died before it had punched out all that it had retired. */
        self->watch.buffers[self->watch.buffer_count++] = (struct watched){
            .store = &store->store,
            .may_grow = may_grow,
            .shortage_seen = load_relaxed(&store->store.control[LOG_SHORTAGE]),
            .needs_sweep = may_grow && load_relaxed(&store->store.control[NEXT_BLOCK])};
        count_up(&store->store.control[RETIREMENTS], 1);
    }
    return true;
}

/* (gauges, stores, ticket, the cushion's bytes, or its share, whether the buffers may grow) */
static PyObject *watch_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Watch *self = (Watch *)PyType_GenericAlloc(type, 0);
    PyObject *gauges, *stores;
    int may_grow;
    if (!self) {
        return NULL;
    }
    struct memory_watch *watch = &self->watch;
    pthread_mutex_init(&watch->mutex, NULL);
    self->fork_depth = fork_depth;
    if (!PyArg_ParseTuple(args, "O!O!KKdp", gauges_type, &gauges, &PyTuple_Type, &stores,
                          &watch->ticket, &watch->cushion_bytes, &watch->cushion_share,
                          &may_grow) ||
        !(self->held = Py_BuildValue("[OO]", gauges, stores)) ||
        !add_buffers(self, stores, may_grow)) {
        Py_DECREF(self);
        return NULL;
    }
    watch->gauges = gauges_of(gauges);
    return (PyObject *)self;
}

static bool can_look(const Watch *self) {
    if (self->running || !self->held || self->fork_depth != fork_depth) {
        PyErr_SetString(PyExc_RuntimeError, "the watch is running, or has been stopped");
        return false;
    }
    return true;
}

/* Looks once on this thread, so that writers may grow as soon as it returns. */
static PyObject *watch_look(Watch *self, PyObject *unused) {
    return can_look(self) ? PyLong_FromUnsignedLongLong(memory_watch_look(&self->watch)) : NULL;
}

static PyObject *watch_start(Watch *self, PyObject *unused) {
    if (!can_look(self)) {
        return NULL;
    }
    if ((errno = memory_watch_start(&self->watch))) {
        return raise_from("pthread_create");
    }
    self->running = true;
    return Py_NewRef(Py_None);
}

/* It keeps the GIL, so that no other call can come between. The thread ends within one look. */
static void stop(Watch *self) {
    if (self->running && self->fork_depth == fork_depth) {
        memory_watch_stop(&self->watch);
    }
    self->running = false;
    Py_CLEAR(self->held);
}

static PyObject *watch_stop(Watch *self, PyObject *unused) {
    stop(self);
    return Py_NewRef(Py_None);
}

static PyObject *level_tuple(const struct level *level) {
    return Py_BuildValue("y#KK", level->name, (Py_ssize_t)strnlen(level->name, GAUGE_NAME_BYTES),
                         level->limit, level->headroom);
}

/* (seen) -> (what to pass next, shrinks, their first cause, alarms, their last cause, the cushion,
 * whether punching has failed), once there is news or a moment has passed. None once stopped. */
static PyObject *watch_wait(Watch *self, PyObject *args) {
    unsigned long long seen;
    if (!PyArg_ParseTuple(args, "K", &seen)) {
        return NULL;
    }
    if (!self->held || self->fork_depth != fork_depth) {
        return Py_NewRef(Py_None);
    }
    PyThreadState *thread_state = PyEval_SaveThread();
    signal_sleep(&self->watch.news_signal, seen, LONGEST_SLEEP_NS);
    seen = signal_read(&self->watch.news_signal);
    struct news news = memory_watch_news(&self->watch);
    PyEval_RestoreThread(thread_state);
    return Py_BuildValue("KKNKNKi", seen, news.shrinks, level_tuple(&news.shrink_cause),
                         news.alarms, level_tuple(&news.alarm_cause), news.cushion,
                         news.punch_failed);
}

static void watch_dealloc(Watch *self) {
    stop(self);
    free(self->watch.buffers);
    free_instance((PyObject *)self);
}

static PyMethodDef methods[] = {
    METHOD("look", watch_look, METH_NOARGS),
    METHOD("start", watch_start, METH_NOARGS),
    METHOD("stop", watch_stop, METH_NOARGS),
    METHOD("wait", watch_wait, METH_VARARGS),
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, watch_new}, {Py_tp_dealloc, watch_dealloc}, {Py_tp_methods, methods}, {0}};

PyType_Spec watch_spec = {"shmbuf._native.MemoryWatch", sizeof(Watch), 0, Py_TPFLAGS_DEFAULT,
                          slots};
