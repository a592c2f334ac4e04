/* Prints the C's offsets and constants, which test_words.py compares with shmbuf/format. */
#include "exchange/exchange.h"
#include "replay/compressed.h"
#include "ring/ring.h"
#include "weights.h"

#include <inttypes.h>
#include <stdio.h>

#define CONSTANT(name, value) {#name, name},
#define WORD_OF(name, type, member) {#name, offsetof(type, member) / sizeof(word)}

static const struct {
    const char *name;
    uint64_t value;
} facts[] = {
    // clang-format off
    CONTROL_WORDS(CONSTANT)
    GUARD_MODES(CONSTANT)
    FINDINGS_WORDS(CONSTANT)
    ROW_FLAGS(CONSTANT)
    PHASES(CONSTANT)
    ASKED_FLAGS(CONSTANT)
    PEER_WORDS(CONSTANT)
    // clang-format on
    {"TICKET_LIMIT", TICKET_LIMIT},
    {"POSITION_LIMIT", POSITION_LIMIT},
    {"FINDINGS_KEPT", FINDINGS_KEPT},
    {"TREE_FAN_OUT", FAN_OUT},
    {"CONTROL_BYTES", CONTROL_WORD_COUNT * sizeof(word)},
    {"FINDINGS_BYTES", sizeof(struct findings)},
    WORD_OF(FIRST_EVENT, struct findings, first),
    WORD_OF(LATEST_EVENTS, struct findings, latest),
    {"EVENT_BYTES", sizeof(struct entry)},
    {"LANE_BYTES", sizeof(struct lane)},
    WORD_OF(LANE_FLOOR, struct lane, floor),
    WORD_OF(LANE_EARLY_FLOOR, struct lane, early_floor),
    WORD_OF(LANE_CACHE_FLOOR, struct lane, cache_floor),
    WORD_OF(LANE_WRITTEN, struct lane, written),
    WORD_OF(LANE_LEAVES_END, struct lane, leaves_end),
    WORD_OF(LANE_COMMITTED, struct lane, committed),
    WORD_OF(LANE_INVALID_END, struct lane, invalid_end),
    WORD_OF(LANE_LOG_BLOCK, struct lane, log_block),
    WORD_OF(LANE_BREAKS, struct lane, breaks),
    WORD_OF(LANE_SCANNED_END, struct lane, scanned_end),
    WORD_OF(LANE_BAD_END, struct lane, bad_end),
    WORD_OF(LANE_SYNCED, struct lane, synced),
    {"BLOCK_BYTES", sizeof(struct block)},
    {"PENDING_HEAD_BYTES", sizeof(struct pending)},
    WORD_OF(UNIT_LOCK, struct unit, lock),
    WORD_OF(UNIT_OWNER, struct unit, owner),
    WORD_OF(BLOCK_INVALID_BEFORE, struct block, invalid_before),
    WORD_OF(BLOCK_RETIREMENTS, struct block, retirements),
    WORD_OF(BLOCK_CLEARED, struct block, cleared),
    WORD_OF(LOG_BLOCK_USED, struct log_block, used),
    WORD_OF(LOG_BLOCK_FIRST, struct log_block, first),
    WORD_OF(LANE_RESERVING, struct lane, reserving),
    {"REFERENCE_OFFSET_BITS", REFERENCE_OFFSET_BITS},
    {"ENTRY_HEAD_BYTES", sizeof(struct entry_head)},
    {"LOG_ALIGNMENT", LOG_ALIGNMENT},
    {"OWNER_RESERVED", OWNER_RESERVED},
    {"PEER_BYTES", PEER_WORD_COUNT * sizeof(word)},
    {"LOCK_TICKET_BITS", LOCK_TICKET_BITS},
    {"OWNER_LANE_BITS", OWNER_LANE_BITS},
    {"OWNER_PRESENT", OWNER_PRESENT},
    {"SAMPLER_BYTES", sizeof(struct sampler)},
    WORD_OF(SAMPLER_HOLDER, struct sampler, holder),
    WORD_OF(SAMPLER_LISTED, struct sampler, listed),
    WORD_OF(SAMPLER_SETTLED, struct sampler, settled),
    {"UPDATE_HEAD_BYTES", sizeof(struct update)},
    {"UPDATE_JOURNAL_BITS", UPDATE_JOURNAL_BITS},
    {"UPDATE_IS_BAD", UPDATE_IS_BAD},
    {"JOURNAL_HEAD_BYTES", sizeof(struct journal)},
    WORD_OF(JOURNAL_HOLDER, struct journal, holder),
    WORD_OF(JOURNAL_TARGET, struct journal, target),
    {"WEIGHTS_COPIES", WEIGHTS_COPIES},
    {"COPY_STATE_BYTES", sizeof(struct copy_state)},
    WORD_OF(COPY_STAMP, struct copy_state, stamp),
    WORD_OF(COPY_PINS, struct copy_state, pins),
    WORD_OF(COPY_SINCE, struct copy_state, since),
    WORD_OF(COPY_EXPIRES_NS, struct copy_state, expires_ns),
    {"SLOT_STATE_BYTES", sizeof(struct slot)},
    WORD_OF(SLOT_STATE, struct slot, state),
    WORD_OF(SLOT_SEQUENCE, struct slot, sequence),
    WORD_OF(SLOT_VERSION, struct slot, version),
    WORD_OF(SLOT_WRITER, struct slot, writer),
    WORD_OF(SLOT_TICKET, struct slot, ticket),
    WORD_OF(SLOT_SERIAL, struct slot, serial),
    WORD_OF(SLOT_PUBLISHED, struct slot, published),
    WORD_OF(SLOT_REPORTED, struct slot, reported),
    WORD_OF(SLOT_VERDICT, struct slot, verdict),
    WORD_OF(SLOT_SETTLED, struct slot, settled),
    {"PLACE_BYTES", sizeof(struct place)},
    WORD_OF(PLACE_ASKED, struct place, asked),
    WORD_OF(PLACE_HEARD_NS, struct place, heard_ns),
    WORD_OF(PLACE_RECEIVED, struct place, received),
    WORD_OF(PLACE_WAITED_NS, struct place, waited_ns),
    {"REPLY_HEAD_BYTES", sizeof(struct reply_head)},
    WORD_OF(REPLY_ANSWERED, struct reply_head, answered),
    WORD_OF(REPLY_SIGNAL, struct reply_head, signal),
};

int main(void) {
    for (size_t i = 0; i < sizeof facts / sizeof *facts; i++) {
        printf("%s %" PRIu64 "\n", facts[i].name, facts[i].value);
    }
    return 0;
}
