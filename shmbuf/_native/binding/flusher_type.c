/* Flusher: starts, stops and listens to the thread in disk/flusher.c. */
#include "exports.h"

#include "storage_object.h"

#include "../disk/flusher.h"

#include <fcntl.h>
#include <unistd.h>

typedef struct {
    PyObject ob_base;
    struct flusher flusher;
    PyObject *held; /* all that the thread uses, until it has stopped */
    unsigned fork_depth;
    bool running;
} Flusher;

/* (storage, the log's directory, its end, the store's id, salt, segment bytes, round bytes) */
static PyObject *flusher_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Flusher *self = (Flusher *)PyType_GenericAlloc(type, 0);
    if (!self) {
        return NULL;
    }
    struct flusher *flusher = &self->flusher;
    Storage *storage;
    int folder;
    struct log_place end;
    const char *store_id;
    Py_ssize_t id_bytes;
    unsigned long long segment_bytes;
    self->fork_depth = fork_depth;
    if (!PyArg_ParseTuple(args, "O!i(KKK)y#IKK", storage_type, &storage, &folder, &end.segment,
                          &end.rows_bytes, &end.index_bytes, &store_id, &id_bytes, &flusher->salt,
                          &segment_bytes, &flusher->round_bytes) ||
        !endpoint_is_open(&storage->endpoint)) {
    } else if (id_bytes != STORE_ID_BYTES || !storage->storage.locations || !segment_bytes ||
               !flusher->round_bytes) {
        PyErr_SetString(PyExc_ValueError, "no flusher can be made with these arguments");
    } else if ((folder = fcntl(folder, F_DUPFD_CLOEXEC, 0)) < 0) {
        raise_from("fcntl");
    } else if (!(self->held = Py_BuildValue("OO", storage, storage->endpoint.mapping))) {
        close(folder);
    } else {
        flusher->storage = &storage->storage;
        store_relaxed(&flusher->segment_bytes, segment_bytes);
        if (flusher_init(flusher, folder, end, store_id)) {
            return (PyObject *)self;
        }
        PyErr_NoMemory();
    }
    Py_DECREF(self);
    return NULL;
}

static bool is_usable(const Flusher *self) {
    if (!self->held || self->fork_depth != fork_depth) {
        raise_shmbuf_error("Closed", "the store has been closed");
        return false;
    }
    return true;
}

static PyObject *py_start(Flusher *self, PyObject *unused) {
    if (!is_usable(self)) {
        return NULL;
    }
    if (!self->running && (errno = flusher_start(&self->flusher))) {
        return raise_from("pthread_create");
    }
    self->running = true;
    return Py_NewRef(Py_None);
}

/* The thread may be waiting for the disk, so this lets others run. They find it closed. A forked
 * child has no such thread, and its copy of the thread's state may be half changed. */
static void stop(Flusher *self) {
    PyObject *held = self->held;
    self->held = NULL;
    if (held && self->fork_depth == fork_depth) {
        if (self->running) {
            RUN_WITHOUT_GIL(true, flusher_stop(&self->flusher));
        }
        flusher_free(&self->flusher);
        close(self->flusher.files.folder);
    }
    Py_XDECREF(held);
}

static PyObject *py_stop(Flusher *self, PyObject *unused) {
    stop(self);
    return Py_NewRef(Py_None);
}

static PyObject *py_request(Flusher *self, PyObject *unused) {
    return is_usable(self) ? PyLong_FromUnsignedLongLong(flusher_request(&self->flusher)) : NULL;
}

/* (the bytes that it may have appended in all, those that it must leave free, a segment's) */
static PyObject *py_allow(Flusher *self, PyObject *args) {
    unsigned long long bytes, left_free, segment_bytes;
    if (!PyArg_ParseTuple(args, "KKK", &bytes, &left_free, &segment_bytes) || !is_usable(self)) {
        return NULL;
    }
    struct flusher *flusher = &self->flusher;
    pthread_mutex_lock(&flusher->mutex);
    store_relaxed(&flusher->allowed, bytes);
    store_relaxed(&flusher->left_free, left_free);
    store_relaxed(&flusher->segment_bytes, MAX(segment_bytes, 1u));
    bool is_held = flusher->status.is_held;
    pthread_mutex_unlock(&flusher->mutex);
    if (is_held) {
        signal_notify(&flusher->storage->control[FLUSH_SIGNAL]);
    }
    return Py_NewRef(Py_None);
}

/* () -> the members of `struct flusher_status` */
static PyObject *py_status(Flusher *self, PyObject *unused) {
    if (!is_usable(self)) {
        return NULL;
    }
    pthread_mutex_lock(&self->flusher.mutex);
    struct flusher_status status = self->flusher.status;
    pthread_mutex_unlock(&self->flusher.mutex);
    return Py_BuildValue("KKKK(KKK)iN", status.tried, status.served, status.commits,
                         status.appended, status.place.segment, status.place.rows_bytes,
                         status.place.index_bytes, status.error, PyBool_FromLong(status.is_held));
}

/* () -> a new descriptor of its last durable head, or None before the first */
static PyObject *py_open_head(Flusher *self, PyObject *unused) {
    if (!is_usable(self)) {
        return NULL;
    }
    pthread_mutex_lock(&self->flusher.mutex);
    int head = self->flusher.head_descriptor, copy = fcntl(head, F_DUPFD_CLOEXEC, 0);
    pthread_mutex_unlock(&self->flusher.mutex);
    return head < 0 ? Py_NewRef(Py_None) : copy < 0 ? raise_from("fcntl") : PyLong_FromLong(copy);
}

PyObject *py_wait_for_flushers(PyObject *module, PyObject *args) {
    unsigned long long seen;
    double seconds;
    if (!PyArg_ParseTuple(args, "Kd", &seen, &seconds)) {
        return NULL;
    }
    if (seconds > 0) {
        RUN_WITHOUT_GIL(true, signal_sleep(&flusher_news, seen, (uint64_t)(MIN(seconds, 1) * 1e9)));
    }
    return PyLong_FromUnsignedLongLong(signal_read(&flusher_news) | 1);
}

static void flusher_dealloc(Flusher *self) {
    stop(self);
    free_instance((PyObject *)self);
}

static PyMethodDef methods[] = {
    METHOD("start", py_start, METH_NOARGS),
    METHOD("stop", py_stop, METH_NOARGS),
    METHOD("request", py_request, METH_NOARGS),
    METHOD("allow", py_allow, METH_VARARGS),
    METHOD("status", py_status, METH_NOARGS),
    METHOD("open_head", py_open_head, METH_NOARGS),
    {0},
};

TYPE_SPEC(flusher_spec, "Flusher", Flusher, 0, {Py_tp_new, flusher_new},
          {Py_tp_dealloc, flusher_dealloc}, {Py_tp_methods, methods});
