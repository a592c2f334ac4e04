/* One client's place in an exchange: exchange_post, exchange_withdraw, exchange_take,
 * exchange_copy_request and exchange_answer. Places share nothing, so one stands for all.
 * The client may time out at any moment, and either side may die. THREADS threads of the server
 * gather at once. ASKS, THREADS and CRASHES come from check.py.
 *
 * A request and a reply have two halves, and both hold the number of the call to `ask`. */
#include "crashes.pml"

/* Shared. The first three are one word. */
byte number, answered, request[2], reply[2];
bit asking, follows;

/* The server's own. */
byte taken, last_answered;
bit answering;

/* For the assertions only. */
byte calls, last_received, before[ASKS + 1], remembered;
bit client_done;

active proctype client() {
    byte mine, half;
    bit unbroken;
next:
    do
    :: atomic { calls < ASKS -> calls++; before[calls] = last_received; last_received = 0 }
#ifdef WRITE_BEFORE_RENUMBERING
        STEP(request[0] = calls);
        STEP(mine = number + 1; number = mine; asking = false);
#else
#ifdef NUMBER_IS_REUSED
        STEP(mine = (answered == number -> number + 1 : number); number = mine; asking = false);
#else
        STEP(mine = number + 1; number = mine; asking = false);
#endif
        STEP(request[0] = calls);
#endif
#ifdef POST_BEFORE_WRITING
        STEP(asking = true; follows = unbroken; unbroken = false);
        STEP(request[1] = calls);
#else
        STEP(request[1] = calls);
        STEP(asking = true; follows = unbroken; unbroken = false);
#endif
        if
        :: answered == mine ->
            STEP(half = reply[0]);
            STEP(assert(half == calls && reply[1] == calls); half = 0; unbroken = true;
                 last_received = calls)
        :: calls < ASKS -> /* the last call has no timeout */
#ifdef TIMEOUT_GOES_UNSAID
            STEP(asking = false; unbroken = true)
#else
            STEP(asking = false)
#endif
        fi
    :: atomic { calls == ASKS -> client_done = true; break }
    od;
    goto done;
successor:
    atomic { mine = 0; half = 0; unbroken = false; last_received = 0; goto next }
done:
}

#define IS_WAITING (asking && number != answered && number != taken)

/* A server's threads die together, so only a server with one dies here. */
#if THREADS == 1
#define SERVER_STEP(action) STEP(action)
#else
#define SERVER_STEP(action) d_step { action }
#endif

active [THREADS] proctype server() {
    byte held, seen[2], put_back;
    bit fresh, current;
end_idle:
    do
    :: atomic {
        IS_WAITING -> held = number; taken = held;
#ifdef SERVER_TRUSTS_THE_CLIENT
        fresh = !follows
#else
        fresh = !follows || last_answered + 1 != held
#endif
    }
        SERVER_STEP(seen[0] = request[0]);
        SERVER_STEP(seen[1] = request[1]);
#ifdef COPY_IS_NOT_RECHECKED
        current = true;
#else
        SERVER_STEP(current = number == held);
#endif
        if
        :: !current
        :: atomic {
            current && !put_back -> put_back++;
            taken = (taken == held -> 0 : taken)
        }
        :: current ->
            /* The recurrent state goes on only from the last reply that the client received. */
            assert(seen[0] == seen[1]);
            assert(fresh || calls != seen[0] || (remembered && remembered == before[seen[0]]));
#ifndef THREADS_ANSWER_AT_ONCE
            atomic { !answering -> answering = true }
#endif
#ifndef LATE_REPLY_IS_WRITTEN
            SERVER_STEP(current = asking && number == held);
#endif
            if
            :: current ->
                SERVER_STEP(reply[0] = seen[0]);
#ifdef ANSWER_BEFORE_WRITING
                SERVER_STEP(answered = held; last_answered = held; remembered = seen[0]);
                SERVER_STEP(reply[1] = seen[1])
#else
                SERVER_STEP(reply[1] = seen[1]);
                SERVER_STEP(answered = held; last_answered = held; remembered = seen[0])
#endif
            :: else
            fi;
            answering = false
        fi;
        atomic { held = 0; seen[0] = 0; seen[1] = 0; fresh = false; current = false }
    od;
successor:
    atomic {
#ifndef TAKEN_OUTLIVES_ITS_SERVER
        taken = 0;
#endif
        last_answered = 0; remembered = 0; answering = false;
        held = 0; seen[0] = 0; seen[1] = 0; fresh = false; current = false;
        goto end_idle
    }
}

/* When nobody can move, the last request has been answered, or its client has died. */
active proctype at_rest() {
    timeout;
    assert(client_done)
}
