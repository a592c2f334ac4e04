/* Write-back to one cell: update_row, recover and copy_transition, and the sweep of an elastic
 * buffer. Two updaters each change one half of a record and keep the other. The cell holds rows 1
 * to LAST in turn, and with PUNCHES it may be given back between two of them. */
#include "crashes.pml"

byte row = 1;              /* that the cell holds. Every earlier one is below the floor. */
byte version, in_journal;  /* the state word */
byte stamp[3], left[3], right[3]; /* the cell's record, and then each journal's */
bit announced[3], held[3], dead[3];
bit bare; /* the cell holds no row, and `row` only stands for the floor */

/* What the row's halves must be by now. 0 is as it was added. */
byte true_left, true_right;

#define CELL 0
#define HAS_UPDATE(record, of_row) (stamp[record] == of_row)
#define UNCHANGED (version == seen)

inline copy_to_cell(journal) {
    STEP(stamp[CELL] = stamp[journal]);
    STEP(left[CELL] = left[journal]);
#ifdef STATE_BEFORE_COPYING
    STEP(version++; in_journal = 0);
    STEP(right[CELL] = right[journal])
#else
    STEP(right[CELL] = right[journal]);
    STEP(version++; in_journal = 0)
#endif
}

/* If it dies too, both of its journals are left to whoever comes next. */
inline recover(journal) {
    if
#ifdef LIVE_HOLDERS_ARE_ROBBED
    :: atomic { dead[journal] || in_journal == journal -> dead[journal] = 0; also_holds = journal }
#else
    :: atomic { dead[journal] -> dead[journal] = 0; also_holds = journal }
#endif
        if
#ifdef RECOVERY_DOES_NOT_COPY
        :: held[journal] && in_journal == journal -> STEP(version++; in_journal = 0)
#else
        :: held[journal] && in_journal == journal -> copy_to_cell(journal)
#endif
        :: else
        fi;
        STEP(announced[journal] = 0; held[journal] = 0; also_holds = 0)
    :: else
    fi
}

proctype updater(byte own) {
    byte target, seen, from, also_holds, made;
    bit has_update;
    goto begin;
successor:
    atomic {
        dead[own] = 1;
        dead[also_holds] = also_holds != CELL;
        also_holds = 0; target = 0; seen = 0; from = 0; has_update = 0
    }
    goto done;
begin:
    if
    :: atomic { made < UPDATES && !bare -> made++; target = row }
    :: made == UPDATES -> goto done
    fi;
    STEP(announced[own] = 1);
    if
    :: row != target -> goto leave
    :: else
    fi;
    STEP(held[own] = 1);
again:
    atomic { seen = version; from = in_journal }
    if
    :: from ->
        recover(from);
        if
        :: atomic { !UNCHANGED -> goto again }
        :: else -> goto leave /* it comes too late */
        fi
    :: else
    fi;
    has_update = HAS_UPDATE(CELL, target);
    if
    :: own == 1 ->
        STEP(left[own] = 2 * target + made % 2);
        STEP(right[own] = (has_update -> right[CELL] : 0); has_update = 0)
    :: else ->
        STEP(left[own] = (has_update -> left[CELL] : 0); has_update = 0);
        STEP(right[own] = 2 * target + made % 2)
    fi;
#ifndef NO_SECOND_LOOK
    if
    :: row != target -> goto leave
    :: else
    fi;
#endif
    STEP(stamp[own] = target);
    if
#ifdef STORE_FOR_SWAP
    :: atomic { true ->
#else
    :: atomic { UNCHANGED ->
#endif
        version++;
        in_journal = own;
        true_left = (row == target && own == 1 -> left[own] : true_left);
        true_right = (row == target && own == 2 -> right[own] : true_right);
        seen = 0
    }
    :: atomic { !UNCHANGED -> goto again }
    :: DIE
    fi;
    copy_to_cell(own);
leave:
    STEP(announced[own] = 0; held[own] = 0; target = 0; seen = 0; from = 0);
    goto begin;
done:
}

/* After a punch the version starts again, so whoever holds one from before must have announced
 * itself, or fail a look at the floor. */
active proctype writer() {
#ifdef PUNCHES
    bit in_use;
#endif
    do
    :: row < LAST -> d_step { row++; true_left = 0; true_right = 0 }
#ifdef PUNCHES
    :: row < LAST - 1 ->
        d_step { row++; true_left = 0; true_right = 0; bare = 1 }
#ifndef PUNCH_IGNORES_UPDATERS
        in_use = announced[1];
        in_use = in_use || announced[2];
#endif
        d_step {
            if
            :: !in_use -> version = 0; in_journal = 0; stamp[CELL] = 0; left[CELL] = 0; right[CELL] = 0
            :: else -> in_use = 0
            fi
        }
        d_step { row++; bare = 0 }
#endif
    :: else -> break
    od
}

/* Readers write nothing, so one reader, at any time, stands for all. */
active proctype reader() {
    byte target, seen, from, got_left, got_right;
    bit has_update;
end_bare:
    atomic { !bare -> target = row }
    seen = version;
#ifdef READER_IGNORES_THE_JOURNAL
    from = CELL;
#else
    from = in_journal;
#endif
#ifdef READER_IGNORES_THE_STAMP
    has_update = stamp[from] != 0;
#else
    has_update = HAS_UPDATE(from, target);
#endif
    got_left = (has_update -> left[from] : 0);
    d_step { got_right = (has_update -> right[from] : 0); from = 0; has_update = 0 }
#ifdef READER_DOES_NOT_LOOK_AGAIN
    seen = version;
#endif
    assert(row != target || !UNCHANGED || got_left == true_left && got_right == true_right)
}

init {
    atomic { run updater(1); run updater(2) }
    /* Once all is quiet, the next update frees the cell of whatever the dead have left. */
    timeout;
    assert(!in_journal || held[in_journal] && dead[in_journal])
}
