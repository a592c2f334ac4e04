#include "gauges.h"

#include "gauge_table.h"
#include "job_heaps.h"

#include <stdlib.h>

struct retired {
    struct gauge_table *table;
    struct retired *next;
};

/* A replaced table is freed once no reader is seen, so a reader never waits. The count and the
 * pointer are sequentially consistent: a reader that was not counted finds the new table. */
struct gauges {
    struct gauge_table *_Atomic table;
    struct job_heaps *_Atomic job;
    word readers;
    struct retired *retired;
};

struct gauges *gauges_new(void) {
    return calloc(1, sizeof(struct gauges));
}

static void free_retired(struct gauges *gauges) {
    for (struct retired *each; (each = gauges->retired); free(each)) {
        gauges->retired = each->next;
        gauge_table_free(each->table);
    }
}

void gauges_free(struct gauges *gauges) {
    free_retired(gauges);
    if (gauges->table) {
        gauge_table_free(gauges->table);
    }
    if (gauges->job) {
        job_heaps_free(gauges->job);
    }
    free(gauges);
}

bool gauges_add_processes(struct gauges *gauges, const int *pids, size_t count) {
    struct job_heaps *job = gauges->job ? gauges->job : job_heaps_new();
    if (job) {
        job_heaps_add(job, pids, count);
        gauges->job = job;
    }
    return job;
}

bool gauges_replace_table(struct gauges *gauges, struct gauge_table *table) {
    if (gauges->table) {
        struct retired *old = malloc(sizeof *old);
        if (!old) {
            return false;
        }
        *old = (struct retired){gauges->table, gauges->retired};
        gauges->retired = old;
    }
    atomic_store(&gauges->table, table);
    if (atomic_load(&gauges->readers) == 0) {
        free_retired(gauges);
    }
    return true;
}

size_t gauges_read(struct gauges *gauges, uint64_t elastic_bytes,
                   struct level levels[MOST_GAUGES]) {
    atomic_fetch_add(&gauges->readers, 1);
    struct gauge_table *table = atomic_load(&gauges->table);
    size_t count = table ? gauge_table_read(table, elastic_bytes, gauges->job, levels) : 0;
    atomic_fetch_sub(&gauges->readers, 1);
    return count;
}
