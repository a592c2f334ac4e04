/* Leaser, the native base of a ring's handle: `write` and `read` with no Python frame.
 *
 * After a sleep the processor's caches are cold, and a Python frame then costs a microsecond.
 * Whatever is unusual goes to the subclass's `_write` or `_read`. */
#include "exports.h"

#include "ring_type.h"

#include <structmember.h>

typedef struct {
    PyObject ob_base;
    Ring *writing, *reading; /* for the fast path; each declines a call that needs Python */
    unsigned long long writer_number;
    Py_ssize_t bad_streak; /* bad rollouts in a row, counted across calls */
} Leaser;

/* The keywords of both calls. A version or `clear` that was not given is NULL. */
struct keywords {
    PyObject *version, *timeout, *clear;
};

static bool parse_keywords(bool writing, PyObject *const *args, Py_ssize_t count, PyObject *keys,
                           struct keywords *given) {
    const char *function = writing ? "write" : "read";
    const char *version_name = writing ? "version" : "min_version";
    *given = (struct keywords){.timeout = Py_None};
    if (count) {
        PyErr_Format(PyExc_TypeError,
                     "%s() takes no positional arguments; give %s= or timeout=", function,
                     version_name);
        return false;
    }
    for (Py_ssize_t i = 0; keys && i < PyTuple_Size(keys); i++) {
        PyObject *key = PyTuple_GetItem(keys, i);
        if (PyUnicode_CompareWithASCIIString(key, "timeout") == 0) {
            given->timeout = args[i];
        } else if (PyUnicode_CompareWithASCIIString(key, version_name) == 0) {
            given->version = args[i];
        } else if (writing && PyUnicode_CompareWithASCIIString(key, "clear") == 0) {
            given->clear = args[i];
        } else {
            PyErr_Format(PyExc_TypeError, "%s() got an unexpected keyword argument %R", function,
                         key);
            return false;
        }
    }
    return true;
}

/* Returns false for anything but a plain integer of 63 bits, which Python then checks. */
static bool plain_version(PyObject *given, long long *version) {
    int overflow = 0;
    *version = 0;
    if (!given) {
        return true;
    }
    if (!PyLong_CheckExact(given) && !PyArray_IsScalar(given, Long)) {
        return false;
    }
    *version = PyLong_AsLongLongAndOverflow(given, &overflow);
    return !overflow && *version != LLONG_MIN;
}

/* The same for a timeout. Python is back within a second however long it is. */
static bool plain_seconds(PyObject *given, double *seconds) {
    int overflow = 0;
    *seconds = given == Py_None           ? 1
               : PyFloat_Check(given)     ? PyFloat_AsDouble(given)
               : PyLong_CheckExact(given) ? (double)PyLong_AsLongLongAndOverflow(given, &overflow)
                                          : -1;
    return *seconds >= 0;
}

static void set_route(Ring **route, Ring *ring) {
    Ring *old = *route;
    *route = (Ring *)Py_XNewRef((PyObject *)ring);
    Py_XDECREF((PyObject *)old);
}

static PyObject *version_or_zero(PyObject *given) {
    return given ? Py_NewRef(given) : PyLong_FromLong(0);
}

static PyObject *leaser_write(Leaser *self, PyObject *const *args, Py_ssize_t count,
                              PyObject *keys) {
    struct keywords given;
    long long version;
    if (!parse_keywords(true, args, count, keys, &given)) {
        return NULL;
    }
    PyObject *clear = given.clear ? given.clear : Py_True;
    if (self->writing && plain_version(given.version, &version) && version >= 0 &&
        PyBool_Check(clear)) {
        /* Another thread may replace the route during the call. */
        Ring *ring = (Ring *)Py_NewRef((PyObject *)self->writing);
        struct request request = {(PyObject *)self, (uint64_t)version, 0, clear == Py_True};
        Lease *lease = ring_begin_write(ring, &request, self->writer_number, false);
        Py_DECREF(ring);
        if (lease || PyErr_Occurred()) {
            return (PyObject *)lease;
        }
    }
    return PyObject_CallMethod((PyObject *)self, "_write", "NOO", version_or_zero(given.version),
                               given.timeout, clear);
}

static PyObject *leaser_read(Leaser *self, PyObject *const *args, Py_ssize_t count,
                             PyObject *keys) {
    struct keywords given;
    long long version;
    double seconds;
    Lease *lease = NULL;
    if (!parse_keywords(false, args, count, keys, &given)) {
        return NULL;
    }
    uint64_t started_ns = given.timeout == Py_None ? 0 : clock_ns();
    if (self->reading && plain_version(given.version, &version) &&
        plain_seconds(given.timeout, &seconds)) {
        Ring *ring = (Ring *)Py_NewRef((PyObject *)self->reading);
        struct request request = {(PyObject *)self, (uint64_t)MAX(version, 0), seconds, false};
        lease = ring_begin_read(ring, &request);
        if (!lease && !seconds && !self->bad_streak && !PyErr_Occurred()) {
            ring_raise_if_still_empty(ring, request.version);
        }
        Py_DECREF(ring);
        if (lease && !lease->bad) {
            self->bad_streak = 0;
            return (PyObject *)lease;
        }
        if (PyErr_Occurred()) {
            return NULL;
        }
    }
    return PyObject_CallMethod(
        (PyObject *)self, "_read", "NNOd", lease ? (PyObject *)lease : Py_NewRef(Py_None),
        version_or_zero(given.version), given.timeout, (double)started_ns / 1e9);
}

static PyObject *leaser_route_writes(Leaser *self, PyObject *args) {
    Ring *ring;
    if (!PyArg_ParseTuple(args, "O!K", ring_type, &ring, &self->writer_number)) {
        return NULL;
    }
    set_route(&self->writing, ring);
    return Py_NewRef(Py_None);
}

static PyObject *leaser_route_reads(Leaser *self, PyObject *args) {
    Ring *ring;
    if (!PyArg_ParseTuple(args, "O!", ring_type, &ring)) {
        return NULL;
    }
    set_route(&self->reading, ring);
    return Py_NewRef(Py_None);
}

static void leaser_dealloc(Leaser *self) {
    set_route(&self->writing, NULL);
    set_route(&self->reading, NULL);
    free_instance((PyObject *)self);
}

static PyMethodDef methods[] = {
    {"write", (PyCFunction)(void (*)(void))leaser_write, METH_FASTCALL | METH_KEYWORDS,
     "write($self, *, version=0, clear=True, timeout=None)\n--\n\n"
     "Takes a free slot, for a ``with`` block in which you fill it with a rollout.\n\n"
     "The rollout is published at the block's end, unless the block raises or calls\n"
     "``slot.discard()``.\n\n"
     "Args:\n"
     "    version: The version of the policy that made the rollout, for readers' ``min_version``.\n"
     "    clear: Whether the values that you do not write are zero. If False, they are left over\n"
     "        from an earlier rollout, which saves time if you write them all.\n"
     "    timeout: The most seconds to wait for a slot, or None for no limit.\n\n"
     "Returns:\n"
     "    A `Slot`, whose arrays are valid only inside the block.\n\n"
     "Raises:\n"
     "    Timeout: The ring stayed full for all of ``timeout``.\n"
     "    PeerDied: The owner died, or the ring is full and its last reader died.\n"
     "    Closed: The arena was closed, or the ring is full and its last reader left.\n\n"
     "Example:\n"
     "    >>> specs = {'rollouts': shmbuf.RingSpec({'obs': shmbuf.Field((8, 24, 17))})}\n"
     "    >>> with shmbuf.allocate(None, specs) as arena:\n"
     "    ...     with arena.ring().write(version=7) as slot:\n"
     "    ...         for t in range(24):\n"
     "    ...             slot['obs'][:, t] = np.ones((8, 17))\n"
     "    ...     len(arena.ring())\n"
     "    1"},
    {"read", (PyCFunction)(void (*)(void))leaser_read, METH_FASTCALL | METH_KEYWORDS,
     "read($self, *, min_version=0, timeout=None)\n--\n\n"
     "Takes the oldest unread rollout, for a ``with`` block in which you use it.\n\n"
     "No other reader gets that rollout. If the block raises, the rollout counts as dropped.\n\n"
     "Args:\n"
     "    min_version: Rollouts of an older version are discarded, and counted as stale.\n"
     "    timeout: The most seconds to wait for a rollout, or None for no limit.\n\n"
     "Returns:\n"
     "    A `Slot` of read-only arrays, which keep their values after the block.\n\n"
     "Raises:\n"
     "    Timeout: No rollout came in time.\n"
     "    BadValue: The guard has halted the run, or finds every rollout bad.\n"
     "    PeerDied: The ring is empty, and its last writer or the owner died.\n"
     "    Closed: The arena was closed, or the ring is empty and its last writer left.\n\n"
     "Example:\n"
     "    >>> specs = {'rollouts': shmbuf.RingSpec({'reward': shmbuf.Field((8, 24))})}\n"
     "    >>> with shmbuf.allocate(None, specs) as arena:\n"
     "    ...     with arena.ring().write(version=7) as slot:  # in an actor\n"
     "    ...         slot['reward'] = np.ones((8, 24))\n"
     "    ...     with arena.ring().read(min_version=5, timeout=60) as slot:  # in the learner\n"
     "    ...         print(slot.version, slot['reward'].sum())\n"
     "    7 192.0"},
    METHOD("_route_writes", leaser_route_writes, METH_VARARGS),
    METHOD("_route_reads", leaser_route_reads, METH_VARARGS),
    {0},
};

static PyMemberDef members[] = {
    {"_bad_streak", T_PYSSIZET, offsetof(Leaser, bad_streak), 0, NULL},
    {0},
};

TYPE_SPEC(leaser_spec, "Leaser", Leaser, Py_TPFLAGS_BASETYPE, {Py_tp_dealloc, leaser_dealloc},
          {Py_tp_methods, methods}, {Py_tp_members, members});
