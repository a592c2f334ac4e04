#include "asking.h"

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

/* Scans the request or the reply. Python has a bad one dumped, and may raise. */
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

PyObject *exchanger_ask(Exchanger *self, PyObject *const *args, Py_ssize_t count, PyObject *keys) {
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
