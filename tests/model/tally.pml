/* A lane's counter and its count of invalid rows: counter_advance and counter_read. */
#include "crashes.pml"

#define LAST 5
#define NO_POSITION 255

byte position, tally_position[2], tally_invalid[2];
byte truth[LAST + 1]; /* for the assertions only: the count that belongs to each position */

active proctype writer() {
    byte next, invalid;
    bit spare;
successor:
    do
    :: atomic {
        position + 2 <= LAST;
        if
        :: next = position + 1
        :: next = position + 2
        fi;
        spare = tally_position[0] == position;
        invalid = tally_invalid[1 - spare];
        assert(invalid == truth[position]);
        if
        :: invalid++
        :: skip
        fi
#ifdef ONE_TALLY
        ; spare = 0
#endif
    }
#ifndef TALLY_NOT_CLOSED
        STEP(tally_position[spare] = NO_POSITION);
#endif
        STEP(tally_invalid[spare] = invalid);
        STEP(tally_position[spare] = next);
        STEP(position = next; truth[next] = invalid)
    :: else -> break
    od
}

active proctype reader() {
    byte seen, invalid, which;
    seen = position;
    do
    :: which < 2 && tally_position[which] == seen ->
        invalid = tally_invalid[which];
        if
        :: tally_position[which] == seen -> assert(invalid == truth[seen])
        :: else -> assert(position != seen) /* only progress makes a reader try again */
        fi;
        break
    :: which < 2 && tally_position[which] != seen -> which++
    :: which == 2 -> assert(position != seen); break
    od
}
