/* Exchange: one process's view of an exchange, as any of its clients and as its server. */
#pragma once

#include "endpoint.h"
#include "intake.h"

#include "../exchange/exchange.h"

/* A thread's call of `ask`. Threads that share a client take turns, in the order that they came. */
struct turn {
    struct turn *next;
    unsigned long thread;
};

/* What this process knows of a client's place that it holds. */
struct client {
    struct turn *turns;
    bool follows; /* it received the reply to its last request */
};

typedef struct {
    PyObject ob_base;
    struct endpoint endpoint;
    struct exchange exchange;
    struct schema request, reply;
    struct converters converters;
    PyObject *arguments;         /* owns the converters, the checks and the schemas' keys */
    PyTypeObject *requests_type; /* Python's subclass of Taken */
    struct client *clients;
    word turn_signal;
    uint64_t asking_due_ns, serving_due_ns;
    size_t last_count; /* of the requests in the last batch */
    size_t absent;     /* clients that a server does not wait for */
} Exchange;

extern PyType_Spec exchange_spec;
extern PyTypeObject *exchange_type;

/* New arrays of that many rows, in dicts nested as the fields are. `targets` gets their data. */
PyObject *new_rows(const struct schema *schema, size_t rows, char **targets);

/* Finds the data of a request or a reply for that many clients. What the intake declines goes to
 * the handle's `_converted`, which raises if it is wrong. `intake_close` follows only a success. */
bool take_rows(Exchange *self, PyObject *handle, struct intake *intake, const struct schema *schema,
               PyObject *rows, size_t clients);

static inline bool is_large(const Exchange *self, const struct message *message, size_t clients) {
    return message->row_bytes * self->exchange.envs * clients >= GIL_FREE_BYTES;
}
