#include "appender.h"

#include <stdlib.h>
#include <string.h>

#define MOST_PIECE_ROWS 4096

static size_t most_piece_rows(const struct storage *storage) {
    size_t most = storage->block_rows;
    if (storage->largest_compressed) { /* its values must not push each other out of the log */
        most = MIN(most, storage->log_block_bytes / storage->plain_row_bytes);
    }
    return MAX(MIN(most, MOST_PIECE_ROWS) / storage->envs, 1) * storage->envs;
}

bool is_only_packed(const struct storage *storage, size_t column) {
    for (size_t c = 0; compares_before_packing(storage) && c < storage->column_count; c++) {
        if (storage->columns[c].compared && (c == column || storage->columns[c].source == column)) {
            return false;
        }
    }
    const struct column *own = &storage->columns[column];
    return own->in_row && !own->compressed && own->role != ROLE_END_FLAG;
}

static bool comparison_init(struct comparison *comparison, const struct storage *storage,
                            size_t rows) {
    *comparison = (struct comparison){malloc(storage->column_count * sizeof(struct pair)), 0,
                                      storage->envs, malloc(rows)};
    bool made = comparison->pairs && comparison->differs;
    for (size_t c = 0; made && c < storage->column_count; c++) {
        const struct column *column = &storage->columns[c];
        if (column->compared) {
            size_t bytes = (storage->envs * column->size / CACHE_LINE + 1) * CACHE_LINE;
            char *expected = storage->final_bytes ? NULL : aligned_alloc(CACHE_LINE, bytes);
            comparison->pairs[comparison->pair_count++] = (struct pair){
                column->source, c,       storage->columns[column->source].offset, column->offset,
                column->size,   expected};
            made = storage->final_bytes || (expected && memset(expected, 0, bytes));
        }
    }
    return made;
}

static void comparison_free(struct comparison *comparison, bool owns_values) {
    for (size_t i = 0; owns_values && i < comparison->pair_count; i++) {
        free(comparison->pairs[i].expected);
    }
    free(comparison->pairs);
    free(comparison->differs);
}

bool appender_init(struct appender *appender, struct storage *storage, size_t lane, uint64_t ticket,
                   struct limit_reader *limits) {
    *appender = (struct appender){.next = places_of(storage, lane, 0), .cut = true, .failed = true};
    grower_init(&appender->grower, storage, lane, ticket, limits);
    appender->piece_rows = most_piece_rows(storage);
    appender->flags = malloc(appender->piece_rows);
    appender->last_flags = malloc(storage->envs);
    appender->last_breaks = malloc(storage->envs);
    if (!comparison_init(&appender->comparison, storage, appender->piece_rows)) {
        return false;
    }
    bool packing_compares = storage->compares && !compares_before_packing(storage);
    const struct pair *pair = appender->comparison.pairs;
    struct placement *placements = malloc(storage->column_count * sizeof *placements);
    size_t count = 0;
    for (size_t c = 0; placements && c < storage->column_count; c++) {
        const struct column *column = &storage->columns[c];
        if (column->in_row) {
            placements[count++] = (struct placement){
                c, column->offset, column->compressed ? sizeof(uint64_t) : column->size,
                packing_compares && column->compared ? pair++ : NULL};
        }
    }
    if (placements) {
        packing_init(&appender->packing, placements, count, storage->row_bytes);
        appender->packing.comparison = packing_compares ? &appender->comparison : NULL;
    }
    if (storage->largest_compressed) {
        appender->references =
            calloc(storage->column_count * appender->piece_rows, sizeof(uint64_t));
        appender->sources = calloc(storage->column_count, sizeof *appender->sources);
        if (!appender->references || !appender->sources ||
            !encoder_init(&appender->encoder, storage)) {
            return false;
        }
    }
    return placements && appender->flags && appender->last_flags && appender->last_breaks;
}

void appender_free(struct appender *appender) {
    packing_free(&appender->packing);
    free(appender->flags);
    free(appender->last_flags);
    comparison_free(&appender->comparison, !appender->grower.storage->final_bytes);
    free(appender->last_breaks);
    encoder_free(&appender->encoder);
    free(appender->references);
    free(appender->sources);
}
