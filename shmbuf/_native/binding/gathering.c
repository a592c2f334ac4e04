#include "gathering.h"

#include "taken_type.h"

/* One call of `gather`. */
struct gathering {
    PyObject *handle;
    Exchange *core;
    size_t at_least;
    double wait;
    struct patience patience;
    size_t waiting;     /* requests, at the last count */
    uint64_t enough_ns; /* when the wait for more of them ends, or 0 while there is none */
    PyObject *requests;
};

static bool join_as_server(Exchanger *self, struct gathering *gathering) {
    if (self->serving && goes_straight(self->serving, &self->serving->serving_due_ns)) {
        return true;
    }
    struct patience *patience = &gathering->patience;
    size_t absent;
    if (!set_route(&self->serving,
                   PyObject_CallMethod((PyObject *)self, "_join_as_server", "nOd",
                                       gathering->at_least, patience->timeout,
                                       seconds_left(patience)),
                   &absent)) {
        return false;
    }
    Exchange *core = self->serving;
    core->absent = MIN(absent, core->exchange.clients);
    patience->now_ns = clock_ns();
    endpoint_admits(&core->endpoint, &core->serving_due_ns, true);
    return true;
}

static bool has_new_request(void *context) {
    struct gathering *gathering = context;
    return exchange_count_waiting(&gathering->core->exchange) > gathering->waiting;
}

/* Counts the waiting requests, and returns whether to take them now. */
static bool has_enough(struct gathering *gathering) {
    Exchange *core = gathering->core;
    struct patience *patience = &gathering->patience;
    if (!(gathering->waiting = exchange_count_waiting(&core->exchange))) {
        gathering->enough_ns = 0;
        return false;
    }
    if (!gathering->enough_ns) {
        gathering->enough_ns = MIN(ns_after(patience->now_ns, gathering->wait), patience->end_ns);
    }
    return gathering->waiting >= MIN(gathering->at_least, core->exchange.clients - core->absent) ||
           patience->now_ns >= gathering->enough_ns;
}

/* Waits once at most, and returns whether the requests are to be taken. */
static bool wait_for_requests(struct gathering *gathering) {
    Exchange *core = gathering->core;
    struct patience *patience = &gathering->patience;
    word *control = core->exchange.control;
    uint64_t seen = signal_read(&control[DATA_SIGNAL]);
    bool enough = has_enough(gathering);
    if (!gathering->waiting && is_time_to_look(patience)) {
        Py_XDECREF(PyObject_CallMethod(gathering->handle, "_check_clients", "OO", patience->timeout,
                                       has_expired(patience)));
        return false;
    }
    if (!(gathering->requests = new_taken(core, gathering->handle, !enough)) ||
        !endpoint_is_open(&core->endpoint)) {
        return false;
    }
    if (enough) {
        return true;
    }
    struct condition arrival = {has_new_request, gathering, core->exchange.clients};
    uint64_t waited_ns = wait_until(core, &control[DATA_SIGNAL], seen, arrival, patience,
                                    gathering->enough_ns ?: patience->look_ns);
    if (!endpoint_is_open(&core->endpoint)) {
        return false;
    }
    count_up(&control[READERS_WAITED_NS], waited_ns);
    if (has_enough(gathering) && !findings_halted(core->exchange.findings)) {
        return true;
    }
    may_wait_again(core, patience);
    return false;
}

/* Python checks the first that a handle is given, and any that is not a plain number in range. */
static bool parse_at_least(Exchanger *self, PyObject *given, size_t *at_least) {
    int overflow;
    *at_least = PyLong_CheckExact(given) ? (size_t)PyLong_AsLongAndOverflow(given, &overflow) : 0;
    if (*at_least && self->serving && *at_least <= self->serving->exchange.clients) {
        return true;
    }
    PyObject *checked = PyObject_CallMethod((PyObject *)self, "_at_least", "(O)", given);
    *at_least = checked ? PyLong_AsSize_t(checked) : 0;
    Py_XDECREF(checked);
    return !PyErr_Occurred();
}

PyObject *exchanger_gather(Exchanger *self, PyObject *const *args, Py_ssize_t count,
                           PyObject *keys) {
    static const char *const names[] = {"timeout", "at_least", "wait", NULL};
    PyObject *given[] = {Py_None, NULL, NULL};
    if (count) {
        return PyErr_Format(PyExc_TypeError, "gather() takes no positional arguments; give "
                                             "at_least=, wait= or timeout=");
    }
    struct gathering gathering = {.handle = (PyObject *)self, .at_least = 1};
    if (!parse_keywords("gather", names, args, keys, given) ||
        !begin_waiting(self, given[0], &gathering.patience) ||
        (given[1] && !parse_at_least(self, given[1], &gathering.at_least)) ||
        (given[2] && !parse_seconds(self, "wait", given[2], &gathering.wait))) {
        return NULL;
    }
    while (!gathering.requests && !PyErr_Occurred() && join_as_server(self, &gathering)) {
        Exchange *core = gathering.core = (Exchange *)Py_NewRef((PyObject *)self->serving);
        if (!endpoint_is_open(&core->endpoint) || !wait_for_requests(&gathering) ||
            !take_requests(gathering.requests)) {
            Py_CLEAR(gathering.requests);
        }
        Py_DECREF(core);
    }
    return gathering.requests;
}
