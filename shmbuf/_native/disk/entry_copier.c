#include "entry_copier.h"

#include <stdlib.h>

/* What one env's next value of a column may have been XORed with. A final has a place of its own,
 * since it is encoded after the other rows of its add, by a later key than theirs. */
enum { KEY_OF_ROW, KEY_OF_FINAL, ROW_WITHOUT_KEY, KEYS_PER_SERIES };

bool entry_copier_init(struct entry_copier *copier, const struct storage *storage, size_t envs) {
    *copier = (struct entry_copier){.epoch = 1};
    for (size_t c = 0; c < storage->column_count; c++) {
        const struct column *column = &storage->columns[c];
        copier->keys_per_env += column->compressed && column->in_row ? KEYS_PER_SERIES : 0;
    }
    return (copier->keys = calloc(envs * copier->keys_per_env + 1, sizeof *copier->keys));
}

void entry_copier_free(struct entry_copier *copier) {
    free(copier->keys);
    free(copier->log.bytes);
    free(copier->key_groups.bytes);
}

static struct copied_key append_entry(struct entry_copier *copier, uint64_t old_offset,
                                      struct entry_head head, const char *bytes) {
    struct copied_key copied = {copier->epoch, old_offset, copier_end(copier), 0, head.checksum};
    growing_append(&copier->log, &head, sizeof head);
    growing_append(&copier->log, bytes, head.size);
    return copied;
}

static void note_group(struct growing *key_groups, uint64_t group) {
    for (size_t at = 0; at < key_groups->size; at += sizeof group) {
        if (memcmp(key_groups->bytes + at, &group, sizeof group) == 0) {
            return;
        }
    }
    growing_append(key_groups, &group, sizeof group);
}

/* Finds the key among those that the other log has, or puts it there. */
static struct copied_key copy_key(struct entry_copier *copier, const struct copied_key *known,
                                  uint64_t offset, struct entry_head head, const char *bytes) {
    for (const struct copied_key *key = known; key < known + KEYS_PER_SERIES; key++) {
        if (key->epoch == copier->epoch && key->old_offset == offset &&
            key->checksum == head.checksum && copier_end(copier) - key->new_offset <= UINT32_MAX) {
            if (key->group) {
                note_group(&copier->key_groups, key->group);
            }
            return *key;
        }
    }
    return append_entry(copier, offset, head, bytes);
}

uint64_t copy_entry(struct entry_copier *copier, const struct storage *storage, size_t env,
                    struct row row, const struct column *column, uint64_t reference) {
    struct copied_key *known = copied_keys(copier, env) + column->series * KEYS_PER_SERIES;
    uint64_t offset = reference & REFERENCE_OFFSET_MASK;
    struct entry_head head, key_head;
    const char *bytes = find_entry(storage, row, offset, column->size, &head);
    if (bytes && head.key_distance) {
        uint64_t key_offset = offset - head.key_distance;
        const char *key_bytes = find_entry(storage, row, key_offset, column->size, &key_head);
        if (key_bytes) {
            struct copied_key *key = &known[column->in_row ? KEY_OF_ROW : KEY_OF_FINAL];
            *key = copy_key(copier, known, key_offset, key_head, key_bytes);
            head.key_distance = (uint32_t)(copier_end(copier) - key->new_offset);
        } else {
            bytes = NULL;
        }
    }
    if (!bytes) {
        copier->damaged = true;
        return 0;
    }
    struct copied_key copied = append_entry(copier, offset, head, bytes);
    if (column->in_row && !head.key_distance) {
        known[ROW_WITHOUT_KEY] = copied;
    }
    return (reference & ~REFERENCE_OFFSET_MASK) | copied.new_offset;
}
