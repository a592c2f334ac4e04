/* Exchanger, the native base of an exchange's handle: `ask` and `gather` with no Python frame.
 *
 * Each is one native call from start to end, so no exception can leave a request behind. It calls
 * the subclass's methods to join, to look at the peers ten times a second, and to explain errors.
 * Any Python code may close the arena, so shared memory is touched only after a test for that. */
#include "exports.h"

#include "taken_type.h"

typedef struct {
    PyObject ob_base;
    Exchange *asking, *serving; /* once this handle has a client's place, or its process the turn */
    uint32_t client;
} Exchanger;

/* A call's times. `timeout` is as the caller gave it. */
struct patience {
    PyObject *timeout;
    uint64_t now_ns, end_ns;
    uint64_t look_ns; /* when to see whether anybody is left to end the wait */
};

static uint64_t ns_after(uint64_t start_ns, double seconds) {
    return seconds < 1e9 ? start_ns + (uint64_t)(seconds * 1e9) : UINT64_MAX;
}

static double seconds_left(const struct patience *patience) {
    return (double)(patience->end_ns - MIN(clock_ns(), patience->end_ns)) / 1e9;
}

/* Python checks whatever is not a plain number of 0 or more. */
static bool parse_seconds(Exchanger *self, const char *name, PyObject *given, double *seconds) {
    int overflow;
    *seconds = PyFloat_CheckExact(given)  ? PyFloat_AsDouble(given)
               : PyLong_CheckExact(given) ? (double)PyLong_AsLongLongAndOverflow(given, &overflow)
                                          : -1;
    if (*seconds >= 0) {
        return true;
    }
    PyObject *checked = PyObject_CallMethod((PyObject *)self, "_seconds", "sO", name, given);
    *seconds = checked ? PyFloat_AsDouble(checked) : 0;
    Py_XDECREF(checked);
    return !PyErr_Occurred();
}

static bool begin_waiting(Exchanger *self, PyObject *timeout, struct patience *patience) {
    double seconds = INFINITY;
    if (timeout != Py_None && !parse_seconds(self, "timeout", timeout, &seconds)) {
        return false;
    }
    uint64_t now_ns = clock_ns(), end_ns = ns_after(now_ns, seconds);
    *patience = (struct patience){timeout, now_ns, end_ns, MIN(end_ns, now_ns + LONGEST_SLEEP_NS)};
    return true;
}

/* Whether it is time to look at the peers, as it also is when the timeout has ended. */
static bool is_time_to_look(struct patience *patience) {
    if (patience->now_ns < patience->look_ns) {
        return false;
    }
    patience->look_ns = MIN(patience->end_ns, patience->now_ns + LONGEST_SLEEP_NS);
    return true;
}

static PyObject *has_expired(const struct patience *patience) {
    return patience->now_ns >= patience->end_ns ? Py_True : Py_False;
}

/* Waits without the GIL for the signal or the condition, and returns the time that it took. */
static uint64_t wait_until(Exchange *core, word *signal, uint64_t seen, struct condition condition,
                           struct patience *patience, uint64_t until_ns) {
    uint64_t waited_ns, most_ns = until_ns - MIN(patience->now_ns, until_ns);
    RUN_ENDPOINT(&core->endpoint, true,
                 waited_ns = signal_wait_for(signal, seen, condition, most_ns));
    patience->now_ns += waited_ns;
    return waited_ns;
}

/* After a wait that did not end the call: runs signal handlers, and sets the time right. */
static bool may_wait_again(Exchange *core, struct patience *patience) {
    bool raised = PyErr_CheckSignals() < 0;
    patience->now_ns = clock_ns();
    return !raised && endpoint_is_open(&core->endpoint);
}

/* Takes over the result of a call into Python. False if that raised, or the arena is now closed. */
static bool may_go_on(Exchange *core, PyObject *result) {
    Py_XDECREF(result);
    return result && endpoint_is_open(&core->endpoint);
}

static bool goes_straight(Exchange *core, uint64_t *due_ns) {
    return endpoint_admits(&core->endpoint, due_ns, false) &&
           !findings_halted(core->exchange.findings);
}

/* Sets a route from what `_join_as_client` or `_join_as_server` returned: a core and a number. */
static bool set_route(Exchange **route, PyObject *joined, size_t *number) {
    Exchange *core, *old = *route;
    if (!joined || !PyArg_ParseTuple(joined, "O!n", exchange_type, &core, number)) {
        Py_XDECREF(joined);
        return false;
    }
    *route = (Exchange *)Py_NewRef((PyObject *)core);
    Py_XDECREF((PyObject *)old);
    Py_DECREF(joined);
    return true;
}

/* The client's side. */

static bool join_as_client(Exchanger *self) {
    if (self->asking && goes_straight(self->asking, &self->asking->asking_due_ns)) {
        return true;
    }
    size_t client;
    if (!set_route(&self->asking, PyObject_CallMethod((PyObject *)self, "_join_as_client", NULL),
                   &client)) {
        return false;
    }
    self->client = (uint32_t)MIN(client, self->asking->exchange.clients - 1);
    endpoint_admits(&self->asking->endpoint, &self->asking->asking_due_ns, true);
    return true;
}

/* One call of `ask`. */
struct asking {
    PyObject *handle;
    Exchange *core;
    struct request_id id;
    struct patience patience;
    uint64_t flags;
};

/* Raises if the reply will not come in time. With no request yet, the number is 0. */
static bool check_servers(struct asking *asking) {
    struct patience *patience = &asking->patience;
    return may_go_on(asking->core, PyObject_CallMethod(asking->handle, "_check_servers", "IKOO",
                                                       asking->id.client, asking->id.number,
                                                       patience->timeout, has_expired(patience)));
}

static bool wait_for_turn(struct asking *asking, struct client *client, struct turn *turn) {
    Exchange *core = asking->core;
    struct patience *patience = &asking->patience;
    while (client->turns != turn) {
        if (client->turns->thread == turn->thread) {
            raise_shmbuf_error("ShmbufError", "ask was called from a signal handler, while the "
                                              "same client was in the midst of asking");
            return false;
        }
        wait_until(core, &core->turn_signal, signal_read(&core->turn_signal), (struct condition){0},
                   patience, patience->look_ns);
        if (!may_wait_again(core, patience) ||
            (is_time_to_look(patience) && !check_servers(asking))) {
            return false;
        }
        client->follows = false; /* the last request was another thread's, about other envs */
    }
    return true;
}

static void end_turn(Exchange *core, struct client *client, struct turn *turn) {
    struct turn **link = &client->turns;
    while (*link != turn) {
        link = &(*link)->next;
    }
    *link = turn->next;
    if (client->turns) {
        signal_notify(&core->turn_signal);
    }
}

/* Scans the request or the reply. Python has a bad one dumped, and raises unless it only observes.
 */
static bool passes_guard(struct asking *asking, const struct message *message) {
    Exchange *core = asking->core;
    struct finding found;
    bool clean;
    RUN_ENDPOINT(&core->endpoint, is_large(core, message, 1),
                 clean = exchange_scan(&core->exchange, asking->id, message, &found));
    return clean ? endpoint_is_open(&core->endpoint)
                 : may_go_on(core, PyObject_CallMethod(asking->handle, "_report", "KKKd",
                                                       found.field, found.element, found.bits,
                                                       seconds_left(&asking->patience)));
}

static bool needs_scan(const struct asking *asking) {
    return !(asking->flags & ASKED_SCANNED) && guard_is_on(asking->core->exchange.findings);
}

static bool post(struct asking *asking) {
    struct exchange *exchange = &asking->core->exchange;
    if (needs_scan(asking)) {
        if (!passes_guard(asking, &exchange->request)) {
            return false;
        }
        asking->flags |= ASKED_SCANNED;
    }
    exchange_post(exchange, asking->id, asking->flags);
    asking->flags |= ASKED_POSTED;
    return true;
}

static void add_to(word *counter, uint64_t amount) {
    store_relaxed(counter, load_relaxed(counter) + amount);
}

static bool is_answered(void *context) {
    struct asking *asking = context;
    return exchange_is_answered(&asking->core->exchange, asking->id);
}

static bool wait_for_reply(struct asking *asking) {
    Exchange *core = asking->core;
    struct place *place = place_of(&core->exchange, asking->id.client);
    word *signal = &reply_head_of(&core->exchange, asking->id.client)->signal;
    struct patience *patience = &asking->patience;
    struct condition answered = {is_answered, asking, core->exchange.clients};
    for (uint64_t seen = signal_read(signal); !is_answered(asking); seen = signal_read(signal)) {
        if (is_time_to_look(patience)) {
            if (!check_servers(asking) || (needs_scan(asking) && !post(asking))) {
                return false;
            }
            continue;
        }
        uint64_t waited_ns = wait_until(core, signal, seen, answered, patience, patience->look_ns);
        if (!endpoint_is_open(&core->endpoint)) {
            return false;
        }
        add_to(&place->waited_ns, waited_ns);
        store_relaxed(&place->heard_ns, patience->now_ns);
        if (!is_answered(asking) && !may_wait_again(core, patience)) {
            return false;
        }
    }
    return true;
}

static PyObject *ask_in_turn(struct asking *asking, const struct source *rows) {
    Exchange *core = asking->core;
    struct exchange *exchange = &core->exchange;
    struct client *client = &core->clients[asking->id.client];
    asking->flags = client->follows ? ASKED_FOLLOWS : 0;
    client->follows = false;
    store_relaxed(&place_of(exchange, asking->id.client)->heard_ns, asking->patience.now_ns);
    RUN_ENDPOINT(&core->endpoint, is_large(core, &exchange->request, 1),
                 asking->id = exchange_write_request(exchange, asking->id.client, rows));
    if (!endpoint_is_open(&core->endpoint)) {
        return NULL;
    }
    /* The reply's arrays are made while the server works. */
    char *targets[core->reply.field_count];
    PyObject *reply = post(asking) ? new_rows(&core->reply, exchange->envs, targets) : NULL;
    if (!reply || !endpoint_is_open(&core->endpoint) || !wait_for_reply(asking)) {
        if (asking->flags & ASKED_POSTED && endpoint_is_usable(&core->endpoint)) {
            exchange_withdraw(exchange, asking->id);
            count_up(&exchange->control[DROPPED], 1);
        }
        Py_XDECREF(reply);
        return NULL;
    }
    if (guard_is_on(exchange->findings) && !passes_guard(asking, &exchange->reply)) {
        Py_DECREF(reply);
        return NULL;
    }
    add_to(&place_of(exchange, asking->id.client)->received, 1);
    RUN_ENDPOINT(&core->endpoint, is_large(core, &exchange->reply, 1),
                 exchange_copy_reply(exchange, asking->id, targets));
    client->follows = true;
    return reply;
}

static PyObject *ask(struct asking *asking, const struct source *rows) {
    struct client *client = &asking->core->clients[asking->id.client];
    struct turn turn = {.thread = PyThread_get_thread_ident()}, **last = &client->turns;
    while (*last) {
        last = &(*last)->next;
    }
    *last = &turn;
    PyObject *reply = wait_for_turn(asking, client, &turn) ? ask_in_turn(asking, rows) : NULL;
    end_turn(asking->core, client, &turn);
    return reply;
}

/* Puts each keyword's value in `values`, at the index that it has in `names`. */
static bool parse_keywords(const char *function, const char *const *names, PyObject *const *args,
                           PyObject *keys, PyObject **values) {
    for (Py_ssize_t i = 0; keys && i < PyTuple_Size(keys); i++) {
        PyObject *key = PyTuple_GetItem(keys, i);
        size_t index = 0;
        while (names[index] && PyUnicode_CompareWithASCIIString(key, names[index])) {
            index++;
        }
        if (!names[index]) {
            PyErr_Format(PyExc_TypeError, "%s() got an unexpected keyword argument %R", function,
                         key);
            return false;
        }
        values[index] = args[i];
    }
    return true;
}

static PyObject *exchanger_ask(Exchanger *self, PyObject *const *args, Py_ssize_t count,
                               PyObject *keys) {
    static const char *const names[] = {"timeout", "rows", NULL};
    PyObject *given[] = {Py_None, NULL}, *reply = NULL;
    if (!parse_keywords("ask", names, args + count, keys, given)) {
        return NULL;
    }
    if (count != !given[1]) {
        return PyErr_Format(PyExc_TypeError, "ask() takes the dict of rows, and then timeout=");
    }
    struct asking asking = {.handle = (PyObject *)self};
    if (!begin_waiting(self, given[0], &asking.patience) || !join_as_client(self)) {
        return NULL;
    }
    /* Another thread may replace the route during the call. */
    Exchange *core = asking.core = (Exchange *)Py_NewRef((PyObject *)self->asking);
    asking.id.client = self->client;
    struct intake intake;
    if (take_rows(core, asking.handle, &intake, &core->request, count ? args[0] : given[1], 1)) {
        reply = endpoint_is_open(&core->endpoint) ? ask(&asking, intake.sources) : NULL;
        intake_close(&intake);
    }
    Py_DECREF(core);
    return reply;
}

/* The server's side. */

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

/* Python checks whatever is not a plain number of clients, and any before this handle has served.
 */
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

static PyObject *exchanger_gather(Exchanger *self, PyObject *const *args, Py_ssize_t count,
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

static void exchanger_dealloc(Exchanger *self) {
    Py_XDECREF((PyObject *)self->asking);
    Py_XDECREF((PyObject *)self->serving);
    free_instance((PyObject *)self);
}

static PyMethodDef methods[] = {
    {"ask", (PyCFunction)(void (*)(void))exchanger_ask, METH_FASTCALL | METH_KEYWORDS,
     "ask($self, rows, *, timeout=None)\n--\n\n"
     "Sends a request as a client, and waits for its reply. After any error you can call again.\n\n"
     "Args:\n"
     "    rows: An array for each field of the request, with a row for each of this client's\n"
     "        envs. Values are cast as in `Replay.add`.\n"
     "    timeout: The most seconds to wait for the reply, or None for no limit.\n\n"
     "Returns:\n"
     "    A dict with an array for each field of the reply. The arrays are yours to keep.\n\n"
     "Raises:\n"
     "    SchemaError: A name, shape or dtype is wrong. Nothing was sent.\n"
     "    NoFreeLane: Other live clients hold every place, or the one that was asked for.\n"
     "    BadValue: The guard withholds this request or its reply, or has halted the run.\n"
     "    Timeout: No reply came. The request is withdrawn.\n"
     "    PeerDied: The last server died, or the arena's owner did.\n"
     "    Closed: The servers have all left, or the arena was closed."},
    {"gather", (PyCFunction)(void (*)(void))exchanger_gather, METH_FASTCALL | METH_KEYWORDS,
     "gather($self, *, at_least=1, wait=0.0, timeout=None)\n--\n\n"
     "Takes every waiting request as the server, for a ``with`` block that calls ``reply``.\n\n"
     "A block that ends without a reply puts the requests back. While another process is the\n"
     "server, this waits to take over.\n\n"
     "Args:\n"
     "    at_least: How many clients to wait for. It does not wait for those that have been\n"
     "        dead, stopped or gone for half a second.\n"
     "    wait: The most seconds to wait for them, from the first request on.\n"
     "    timeout: The most seconds to wait in all, or None for no limit.\n\n"
     "Returns:\n"
     "    A mapping of contiguous arrays that are yours to keep, with ``envs``, ``fresh`` and\n"
     "    ``reply``. Its rows are in the order of their envs.\n\n"
     "Raises:\n"
     "    BadValue: The guard has halted the run.\n"
     "    Timeout: No request came, or another process is still the server.\n"
     "    PeerDied: The last client died, or the arena's owner did.\n"
     "    Closed: The clients have all left, or the arena was closed."},
    {0},
};

TYPE_SPEC(exchanger_spec, "Exchanger", Exchanger, Py_TPFLAGS_BASETYPE,
          {Py_tp_dealloc, exchanger_dealloc}, {Py_tp_methods, methods});
