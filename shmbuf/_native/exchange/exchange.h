/* An exchange: each client has a place for one request and one reply.
 *
 * Every word and byte has one writer. A client writes its request and then `asked`, and the server
 * writes the reply and then `answered`. Both words hold the request's number, which never repeats
 * in a place, so a late reply cannot pass for another request's. The server remembers privately
 * what it has taken. Its successor therefore finds every unanswered request waiting, and no death
 * needs any recovery. Python sees to it that a place has one client, and the exchange one server.
 */
#pragma once

#include "../events.h"
#include "../kernels/pack.h"

#include <pthread.h>

/* `asked` is `number << ASKED_NUMBER_SHIFT` with these flags. A request is POSTED while its client
 * waits, and SCANNED once it has passed the guard's checks. It FOLLOWS if the same client received
 * the reply to the request before. */
#define ASKED_FLAGS(X)                                                                             \
    X(ASKED_POSTED, 1) X(ASKED_SCANNED, 2) X(ASKED_FOLLOWS, 4) X(ASKED_NUMBER_SHIFT, 3)
enum { ASKED_FLAGS(AS_ENUMERATOR) };

/* The start of a client's slot. The request's fields follow it, and the reply's follow their own
 * head, so that a small message travels in one cache line with the word that announces it. */
struct place {
    /* For statistics. `heard_ns` is when the client last ran inside `ask`. */
    word heard_ns, received, waited_ns, unused[5];
    word asked;
};

struct reply_head {
    word answered;
    word signal; /* on which the client sleeps */
};

/* A field of a request or a reply. Its rows, one for each env, lie side by side. */
struct message_field {
    size_t offset, row_bytes; /* from the start of the client's slot */
};

struct message {
    size_t field_count, row_bytes;
    struct message_field *fields;
    const struct checklist *checks;
};

/* What a server knows of one client: the numbers of two requests, or 0. */
struct served {
    word taken, answered;
};

struct exchange {
    size_t clients, envs, slot_bytes;
    size_t reply_offset; /* of its head in a slot */
    struct message request, reply;
    uint64_t buffer_index;

    word *control;
    struct findings *findings;
    char *slots;

    /* This process's own, as a server. */
    struct served *served;
    pthread_mutex_t answering; /* so that one thread's late reply cannot spoil another's */
};

/* Names one request. */
struct request_id {
    uint64_t number;
    uint32_t client;
    bool fresh; /* the server must reset its recurrent state for this client */
};

static inline struct place *place_of(const struct exchange *exchange, size_t client) {
    return (struct place *)(exchange->slots + client * exchange->slot_bytes);
}

static inline struct reply_head *reply_head_of(const struct exchange *exchange, size_t client) {
    return (struct reply_head *)((char *)place_of(exchange, client) + exchange->reply_offset);
}

/* The client's side. None of these waits. */

/* Writes the next request, which the server does not see before it is posted. */
struct request_id exchange_write_request(struct exchange *exchange, uint32_t client,
                                         const struct source *rows);
void exchange_post(struct exchange *exchange, struct request_id id, uint64_t flags);
void exchange_withdraw(struct exchange *exchange, struct request_id id);
bool exchange_is_answered(struct exchange *exchange, struct request_id id);
void exchange_copy_reply(struct exchange *exchange, struct request_id id, char *const *targets);

/* Scans the client's own request or reply, and logs what is bad. Returns whether all is well, and
 * otherwise gives the first finding, whose element counts over all the envs. */
bool exchange_scan(struct exchange *exchange, struct request_id id, const struct message *message,
                   struct finding *first);

/* The server's side. One thread at a time may take and put back. */

size_t exchange_count_waiting(struct exchange *exchange);

/* Takes every waiting request, and returns how many. `ids` has room for all the clients. */
size_t exchange_take(struct exchange *exchange, struct request_id *ids);
void exchange_put_back(struct exchange *exchange, const struct request_id *ids, size_t count);

/* Copies the requests, one after the other, and returns how many are still posted. If that is not
 * all, the copy is of no use, and `ids` now starts with those. */
size_t exchange_copy_requests(struct exchange *exchange, struct request_id *ids, size_t count,
                              char *const *targets);

/* Gives each client that still waits for it its part of the rows. */
void exchange_answer(struct exchange *exchange, const struct request_id *ids, size_t count,
                     const struct source *rows);
