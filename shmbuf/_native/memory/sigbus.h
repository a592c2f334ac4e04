/* Surviving a touch of a page that was given back, on a mount that has no room to supply another.
 *
 * The kernel answers such a touch with SIGBUS. A reader that is stopped in mid-copy cannot avoid
 * it, since the buffer has to yield its memory meanwhile. So the handler abandons the reader's
 * work, much as a kill would, which every protocol allows for. Any other SIGBUS goes to whatever
 * handled it before. */
#pragma once

#include "../shared.h"

/* Runs `work`. False if it was abandoned at a SIGBUS in that range of addresses. It can be
 * abandoned at any access to the range, so progress that must survive belongs in volatile members
 * of `context`. With a `start` of NULL it only runs `work`. */
bool survive_sigbus(const char *start, size_t size, void (*work)(void *context), void *context);

/* Something to release if this thread's work is abandoned between the push and the pop. */
struct cleanup {
    void (*release)(void *argument);
    void *argument;
    struct cleanup *outer;
};

void cleanup_push(struct cleanup *cleanup, void (*release)(void *argument), void *argument);
void cleanup_pop(const struct cleanup *cleanup);

/* How often this process has abandoned work. */
uint64_t sigbus_survived(void);
