#include "exchange.h"

#include "../futex.h"
#include "../kernels/copy.h"
#include "../kernels/stream.h"

static uint64_t number_of_request(uint64_t asked) {
    return asked >> ASKED_NUMBER_SHIFT;
}

static char *slot_of(const struct exchange *exchange, struct request_id id) {
    return (char *)place_of(exchange, id.client);
}

/* Both copy one client's rows. In the caller's arrays those are number `index` among the clients'.
 */
static void copy_in(const struct exchange *exchange, const struct message *message, char *slot,
                    const struct source *rows, size_t index) {
    for (size_t i = 0; i < message->field_count; i++) {
        size_t size = message->fields[i].row_bytes, envs = exchange->envs;
        char *to = slot + message->fields[i].offset;
        const char *from = rows[i].data + (ptrdiff_t)(index * envs) * rows[i].stride;
        if (envs == 1 || rows[i].stride == (ptrdiff_t)size) {
            copy_one(to, from, size * envs);
        } else {
            copy_strided(to, (ptrdiff_t)size, from, rows[i].stride, size, envs);
        }
        CRASH_POINT("exchange.field_written");
    }
}

static void copy_out(const struct exchange *exchange, const struct message *message,
                     const char *slot, char *const *targets, size_t index) {
    for (size_t i = 0; i < message->field_count; i++) {
        size_t size = message->fields[i].row_bytes * exchange->envs;
        copy_one(targets[i] + index * size, slot + message->fields[i].offset, size);
        CRASH_POINT("exchange.field_read");
    }
}

struct request_id exchange_write_request(struct exchange *exchange, uint32_t client,
                                         const struct source *rows) {
    word *asked = &place_of(exchange, client)->asked;
    struct request_id id = {.number = number_of_request(load_relaxed(asked)) + 1, .client = client};
    store_relaxed(asked, id.number << ASKED_NUMBER_SHIFT);
    fence_release();                                           /* [renumber] */
    if (exchange->request.row_bytes * exchange->envs > 4096) { /* or memcpy does not stream */
        fence_streaming();
    }
    CRASH_POINT("exchange.renumbered");
    copy_in(exchange, &exchange->request, slot_of(exchange, id), rows, 0);
    return id;
}

void exchange_post(struct exchange *exchange, struct request_id id, uint64_t flags) {
    store_release(&place_of(exchange, id.client)->asked, /* [request] */
                  id.number << ASKED_NUMBER_SHIFT | ASKED_POSTED | flags);
    CRASH_POINT("exchange.posted");
    fence_before_nudging();
    signal_nudge(&exchange->control[DATA_SIGNAL]);
}

void exchange_withdraw(struct exchange *exchange, struct request_id id) {
    CRASH_POINT("exchange.withdrawing");
    store_relaxed(&place_of(exchange, id.client)->asked, id.number << ASKED_NUMBER_SHIFT);
}

bool exchange_is_answered(struct exchange *exchange, struct request_id id) {
    return load_acquire(&reply_head_of(exchange, id.client)->answered) == id.number; /* [reply] */
}

void exchange_copy_reply(struct exchange *exchange, struct request_id id, char *const *targets) {
    copy_out(exchange, &exchange->reply, slot_of(exchange, id), targets, 0);
}

static size_t elements_per_env(const struct checklist *checks, uint64_t field) {
    const struct check *check = checks->fields;
    while (check->field != field) {
        check++;
    }
    return check->group;
}

bool exchange_scan(struct exchange *exchange, struct request_id id, const struct message *message,
                   struct finding *first) {
    const char *slot = slot_of(exchange, id);
    struct finding found[FINDINGS_PER_RECORD];
    size_t total = checklist_passes(message->checks, slot)
                       ? 0
                       : checklist_collect(message->checks, slot, found, 0, FINDINGS_PER_RECORD);
    if (!total) {
        return true;
    }
    *first = found[0];
    findings_halt_if_asked(exchange->findings);
    size_t logged = MIN(total, FINDINGS_PER_RECORD);
    /* An event is about one env's row, whose position counts as in a replay buffer's lane. */
    for (struct finding *each = found; each < found + logged; each++) {
        size_t elements = elements_per_env(message->checks, each->field);
        struct event about = {
            .buffer = exchange->buffer_index,
            .writer = id.client,
            .position = (id.number - 1) * exchange->envs + each->element / elements,
        };
        each->element %= elements;
        findings_append(exchange->findings, exchange->control, about, each, 1);
    }
    count_up(&exchange->control[FINDINGS], total - logged);
    return false;
}

/* A request that was posted before the guard came must first be scanned by its client. */
static uint64_t flags_to_be_taken(struct exchange *exchange) {
    return ASKED_POSTED | (findings_withhold(exchange->findings) ? ASKED_SCANNED : 0);
}

/* The client's `asked` if its request is waiting, and otherwise 0. */
static uint64_t waiting_request(struct exchange *exchange, size_t client, uint64_t flags) {
    uint64_t asked = load_acquire(&place_of(exchange, client)->asked); /* [request] */
    uint64_t number = number_of_request(asked);
    return (asked & flags) == flags && number != load_relaxed(&exchange->served[client].taken) &&
                   number != load_relaxed(&reply_head_of(exchange, client)->answered)
               ? asked
               : 0;
}

size_t exchange_count_waiting(struct exchange *exchange) {
    uint64_t flags = flags_to_be_taken(exchange);
    size_t count = 0;
    for (size_t client = 0; client < exchange->clients; client++) {
        count += waiting_request(exchange, client, flags) != 0;
    }
    return count;
}

size_t exchange_take(struct exchange *exchange, struct request_id *ids) {
    uint64_t flags = flags_to_be_taken(exchange);
    size_t count = 0;
    for (uint32_t client = 0; client < exchange->clients; client++) {
        uint64_t asked = waiting_request(exchange, client, flags);
        if (asked) {
            struct served *served = &exchange->served[client];
            uint64_t number = number_of_request(asked);
            store_relaxed(&served->taken, number);
            bool follows = asked & ASKED_FOLLOWS && load_relaxed(&served->answered) + 1 == number;
            ids[count++] = (struct request_id){number, client, !follows};
        }
    }
    CRASH_POINT("exchange.taken");
    return count;
}

void exchange_put_back(struct exchange *exchange, const struct request_id *ids, size_t count) {
    for (const struct request_id *id = ids; id < ids + count; id++) {
        word *taken = &exchange->served[id->client].taken;
        if (load_relaxed(taken) == id->number) {
            store_relaxed(taken, 0);
        }
    }
    signal_notify(&exchange->control[DATA_SIGNAL]); /* for the server's other threads */
}

static bool is_posted(struct exchange *exchange, struct request_id id) {
    uint64_t asked = load_relaxed(&place_of(exchange, id.client)->asked);
    return asked & ASKED_POSTED && number_of_request(asked) == id.number;
}

size_t exchange_copy_requests(struct exchange *exchange, struct request_id *ids, size_t count,
                              char *const *targets) {
    size_t whole = 0;
    for (size_t i = 0; i < count; i++) {
        copy_out(exchange, &exchange->request, slot_of(exchange, ids[i]), targets, i);
        fence_acquire(); /* [renumber] */
        if (is_posted(exchange, ids[i])) {
            ids[whole++] = ids[i];
        }
    }
    return whole;
}

void exchange_answer(struct exchange *exchange, const struct request_id *ids, size_t count,
                     const struct source *rows) {
    pthread_mutex_lock(&exchange->answering);
    for (size_t i = 0; i < count; i++) {
        struct request_id id = ids[i];
        if (is_posted(exchange, id)) {
            CRASH_POINT("exchange.answering");
            copy_in(exchange, &exchange->reply, slot_of(exchange, id), rows, i);
            store_relaxed(&exchange->served[id.client].answered, id.number);
            store_release(&reply_head_of(exchange, id.client)->answered, id.number); /* [reply] */
            CRASH_POINT("exchange.answered");
        }
    }
    pthread_mutex_unlock(&exchange->answering);
    /* Only now, since a client that is woken may take this thread's core. */
    fence_before_nudging();
    for (size_t i = 0; i < count; i++) {
        signal_nudge(&reply_head_of(exchange, ids[i].client)->signal);
    }
}
