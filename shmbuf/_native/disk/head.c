#include "head.h"

#include "../kernels/crc32.h"
#include "../replay/raw_read.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define HEAD_NAME "head"
#define DRAFT_NAME "head.new"

struct head *head_new(const struct storage *storage, const char *store_id) {
    struct head *head = calloc(1, head_size(storage->lane_count));
    if (head) {
        memcpy(head->magic, "\x89shmhead", sizeof head->magic);
        memcpy(head->store_id, store_id, STORE_ID_BYTES);
        head->buffer_index = (uint32_t)storage->buffer_index;
        head->lane_count = (uint32_t)storage->lane_count;
    }
    return head;
}

/* Memory for one lane's tail at a time. */
struct tail {
    int64_t *positions;
    char *pending, *bytes;
    size_t size;
};

static bool tail_init(struct tail *tail, const struct storage *storage) {
    size_t row = 1 + (storage->first_priorities ? sizeof(float) : 0);
    for (size_t i = 0; i < storage->column_count; i++) {
        row += storage->columns[i].size;
    }
    tail->size = storage->envs * row;
    tail->positions = calloc(storage->envs, sizeof *tail->positions);
    tail->pending = malloc(storage->envs * storage->plain_final_bytes + 1);
    tail->bytes = malloc(tail->size);
    return tail->positions && tail->pending && tail->bytes;
}

static void tail_free(struct tail *tail) {
    free(tail->positions);
    free(tail->pending);
    free(tail->bytes);
}

static enum outcome read_tail(struct tail *tail, const struct storage *storage, size_t lane,
                              uint64_t start) {
    size_t envs = storage->envs;
    char *to = tail->bytes + envs;
    for (size_t env = 0; env < envs; env++) {
        size_t cell = locate(storage, lane, start + env).cell;
        tail->positions[env] = (int64_t)(start + env);
        tail->bytes[env] = (char)flags_at(storage, cell);
        if (storage->first_priorities) {
            memcpy(to, &storage->first_priorities[cell], sizeof(float));
            to += sizeof(float);
        }
    }
    /* Once they are no longer pending, the next values are finals or lie in the following step. */
    bool is_pending = raw_read_pending(storage, lane, start + envs, tail->pending) == DONE;
    const char *pending = tail->pending;
    enum outcome outcome = DONE;
    for (size_t i = 0; outcome == DONE && i < storage->column_count; i++) {
        const struct column *column = &storage->columns[i];
        struct raw_rows rows = {.storage = storage,
                                .lane = lane,
                                .positions = tail->positions,
                                .count = envs,
                                .part = RAW_VALUE,
                                .column = column,
                                .size = column->size,
                                .to = to};
        if (is_pending && !column->in_row) {
            memcpy(to, pending, envs * column->size);
            pending += envs * column->size;
        } else {
            do {
                outcome = raw_read_rows(&rows);
            } while (outcome == CONTENDED);
        }
        to += envs * column->size;
    }
    return outcome;
}

static int write_tails(struct head *head, const struct storage *storage, bool insists,
                       int descriptor) {
    struct tail tail = {0};
    uint64_t offset = head_size(storage->lane_count) + sizeof(uint32_t);
    uint32_t checksum = 0;
    int error = 0;
    for (size_t lane = 0; !error && lane < storage->lane_count; lane++) {
        if (head->lanes[lane].end == head->lanes[lane].written) {
            continue;
        }
        enum outcome outcome = tail.size || tail_init(&tail, storage)
                                   ? read_tail(&tail, storage, lane, head->lanes[lane].written)
                                   : NO_MEMORY;
        if (!row_is_intact(storage, lane, head->lanes[lane].written)) { /* it has just aged out */
            head->lanes[lane].floor = head->lanes[lane].written = head->lanes[lane].end;
            error = insists ? 0 : ROWS_WERE_EVICTED;
        } else if (outcome == DONE) {
            checksum = crc32_of(checksum, tail.bytes, tail.size);
            error = write_at(descriptor, tail.bytes, tail.size, offset);
            offset += tail.size;
        } else {
            error = outcome == NO_MEMORY ? ENOMEM : EBADMSG;
        }
    }
    tail_free(&tail);
    head->tails_checksum = checksum;
    return error;
}

static int write_draft(struct head *head, const struct storage *storage, bool insists,
                       int descriptor) {
    size_t size = head_size(storage->lane_count);
    int error = write_tails(head, storage, insists, descriptor);
    uint32_t checksum = crc32_of(0, head, size);
    error = error ? error : write_at(descriptor, head, size, 0);
    error = error ? error : write_at(descriptor, &checksum, sizeof checksum, size);
    return error ? error : fdatasync(descriptor) != 0 ? errno : 0;
}

int head_write(struct head *head, const struct storage *storage, bool insists, int folder,
               int *descriptor) {
    int error = create_file(folder, DRAFT_NAME, descriptor);
    if (error) {
        return error;
    }
    error = write_draft(head, storage, insists, *descriptor);
    if (!error) {
        error = renameat(folder, DRAFT_NAME, folder, HEAD_NAME) != 0 ? errno : sync_folder(folder);
    }
    if (error) {
        close(*descriptor);
        unlinkat(folder, DRAFT_NAME, 0);
    }
    return error;
}
