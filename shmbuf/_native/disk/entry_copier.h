/* Copying compressed values into another log, as a segment or a snapshot's record is, without
 * decoding them. A key goes along with the first value that needs it. */
#pragma once

#include "../replay/compressed.h"
#include "growing.h"

/* An entry that has been copied, and that may serve as a key. */
struct copied_key {
    uint64_t epoch, old_offset, new_offset;
    uint64_t group; /* the caller's to set: its location, once that is known */
    uint32_t checksum;
};

struct entry_copier {
    struct copied_key *keys; /* by lane, env and series */
    size_t keys_per_env;
    uint64_t epoch; /* raise it to forget the keys */
    struct growing log;
    uint64_t log_offset;       /* of the first of those bytes in the other log */
    struct growing key_groups; /* each `group` that a key was found in, once */
    bool damaged;              /* an entry could not be found */
};

/* For that many envs in all. Free it even if this fails. */
bool entry_copier_init(struct entry_copier *copier, const struct storage *storage, size_t envs);
void entry_copier_free(struct entry_copier *copier);

static inline struct copied_key *copied_keys(const struct entry_copier *copier, size_t env) {
    return copier->keys + env * copier->keys_per_env;
}

static inline uint64_t copier_end(const struct entry_copier *copier) {
    return copier->log_offset + copier->log.size;
}

/* Copies the row's value of that column, and returns its new reference. `env` counts as above. */
uint64_t copy_entry(struct entry_copier *copier, const struct storage *storage, size_t env,
                    struct row row, const struct column *column, uint64_t reference);
