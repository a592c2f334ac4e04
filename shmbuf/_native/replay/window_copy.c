#include "window_copy.h"

#include "../kernels/copy.h"
#include "compressed.h"
#include "row_scan.h"
#include "updates.h"

#include <math.h>
#include <string.h>

#define PREFETCH_STEPS 4

void window_prefetch(const struct reading *reading, const struct pick *pick) {
    const struct storage *storage = reading->storage;
    size_t steps = storage->scratch ? 0 : MIN(pick->ahead + reading->borrows, PREFETCH_STEPS);
    for (struct row row = pick->row; steps--; row = step_after(storage, row)) {
        prefetch_stretch(row_at(storage, row), reading->wanted);
        if (reading->mutable) {
            prefetch_row((const char *)update_at(storage, row.cell), storage->update_bytes);
        }
    }
}

/* One step of a window, and how many steps before it the window holds. */
struct step {
    struct row row;
    size_t behind;
};

/* Each entry's head must be read before its bytes, so all of a stack's are asked for at once. */
static inline void prefetch_entry(const struct storage *storage, const struct column *column,
                                  struct row row) {
    if (column->compressed && !storage->scratch) {
        uint64_t reference = reference_in(row_at(storage, row), column);
        prefetch_row(storage->log + (reference & REFERENCE_OFFSET_MASK), 4 * CACHE_LINE);
    }
}

void window_prefetch_entries(const struct reading *reading, const struct pick *pick) {
    const struct storage *storage = reading->storage;
    for (size_t c = 0; c < storage->column_count; c++) {
        if (reading->request->targets[c].data && storage->columns[c].in_row) {
            prefetch_entry(storage, &storage->columns[c], pick->row);
        }
    }
}

/* Writes the `frames` latest values of a column up to the step, oldest first. */
static void copy_frames(const struct reading *reading, const struct column *column,
                        const struct step *step, size_t frames, char *to) {
    const struct storage *storage = reading->storage;
    struct row row = step->row;
    for (size_t age = 1; age < frames && age <= step->behind; age++) {
        prefetch_entry(storage, column, row);
        row = step_before(storage, row);
    }
    for (size_t age = frames; age--; to += column->size) {
        if (age > step->behind && storage->pad_with_zeros) {
            memset(to, 0, column->size);
            continue;
        }
        read_value(reading->decoder, storage, stored_in_row(storage, column, row), to);
        if (age > 0 && age <= step->behind) {
            row = step_after(storage, row);
        }
    }
}

static double load_real(const char *at, size_t width) {
    double wide;
    float narrow;
    if (width == sizeof wide) {
        memcpy(&wide, at, sizeof wide);
        return wide;
    }
    memcpy(&narrow, at, sizeof narrow);
    return narrow;
}

/* Returns whether the value is finite as stored. */
static bool store_real(char *at, size_t width, double wide) {
    float narrow = (float)wide;
    if (width == sizeof wide) {
        memcpy(at, &wide, sizeof wide);
        return isfinite(wide);
    }
    memcpy(at, &narrow, sizeof narrow);
    return isfinite(narrow);
}

/* Finds the step at which finite rewards overflow their sum, reports it, and returns how many steps
 * come before it. A reward that is itself bad is the scan's to report. */
static size_t steps_before_overflow(const struct reading *reading, const struct column *column,
                                    size_t at, struct row row, size_t steps) {
    struct storage *storage = reading->storage;
    const struct row first = row;
    double sum = 0, factor = 1;
    for (size_t k = 0; k < steps; k++, row = step_after(storage, row)) {
        double reward = load_real(stored_in_row(storage, column, row).at + at, column->width);
        struct finding found = {(uint64_t)(column - storage->columns), at / column->width, 0};
        if (!isfinite(reward)) {
            break;
        }
        if (!store_real((char *)&found.bits, column->width, sum += factor * reward)) {
            if (!steps_are_whole(storage, first, k + 1)) {
                break;
            }
            report_computed(storage, row, found);
            return k;
        }
        factor *= reading->request->gamma;
    }
    return steps;
}

static inline double discounted_sum(const struct reading *reading, const struct column *column,
                                    size_t at, struct row row, size_t steps) {
    const struct storage *storage = reading->storage;
    double sum = 0, factor = 1;
    for (;; row = step_after(storage, row)) {
        sum += factor * load_real(stored_in_row(storage, column, row).at + at, column->width);
        if (!--steps) {
            return sum;
        }
        factor *= reading->request->gamma;
    }
}

/* Returns how many of the steps can be summed, which is all unless quarantine forbids it. */
static size_t sum_rewards(const struct reading *reading, const struct column *column,
                          struct row first, size_t steps, char *to) {
    const struct storage *storage = reading->storage;
    size_t allowed = steps;
    for (size_t at = 0; at < column->size; at += column->width) {
        double sum = discounted_sum(reading, column, at, first, steps);
        if (!store_real(to + at, column->width, sum) && column->checked &&
            guard_is_on(storage->findings)) {
            size_t finite = steps_before_overflow(reading, column, at, first, steps);
            allowed = reading->withholding ? MIN(allowed, finite) : steps;
        }
    }
    return allowed;
}

static char *item_at(const struct reading *reading, size_t column, size_t item) {
    const struct target *target = &reading->request->targets[column];
    return target->data + (ptrdiff_t)item * target->stride;
}

bool windows_sum_rewards(const struct reading *reading, size_t number, const struct pick *picks,
                         size_t index, size_t count) {
    const struct column *column = &reading->storage->columns[number];
    const struct storage *storage = reading->storage;
    const size_t envs = storage->envs, step_bytes = envs * storage->row_bytes,
                 offset = column->offset;
    const ptrdiff_t stride = reading->request->targets[number].stride;
    const double gamma = reading->request->gamma;
    bool finite = true, one_float = column->size == sizeof(float) && !column->mutable;
    char *to = item_at(reading, number, index);
    for (const struct pick *pick = picks; pick < picks + count; pick++, to += stride) {
        if (one_float && pick->ahead > 1 && (pick->ahead - 1) * envs < pick->nearby) {
            const char *at = pick->bytes + offset;
            double sum = 0, factor = 1;
            for (size_t k = 0; k < pick->ahead; k++, at += step_bytes, factor *= gamma) {
                sum += factor * load_real(at, sizeof(float));
            }
            finite &= store_real(to, sizeof(float), sum);
            continue;
        }
        if (pick->ahead == 1) {
            copy_one(to, stored_in_row(reading->storage, column, pick->row).at, column->size);
            continue;
        }
        for (size_t at = 0; at < column->size; at += column->width) {
            finite &= store_real(to + at, column->width,
                                 discounted_sum(reading, column, at, pick->row, pick->ahead));
        }
    }
    return finite;
}

/* Writes a column as a sample of that one step has it. */
static inline void copy_step(const struct reading *reading, const struct column *column,
                             const struct step *step, char *to) {
    const struct storage *storage = reading->storage;
    if (column->role != ROLE_NEXT) {
        copy_frames(reading, column, step, column->frames, to);
        return;
    }
    size_t older = column->frames - 1;
    copy_frames(reading, &storage->columns[column->source], step, older, to);
    read_value(reading->decoder, storage, value_of(storage, column, step->row),
               to + older * column->size);
}

static void copy_along(const struct reading *reading, const struct column *column, struct step step,
                       size_t steps, char *to) {
    size_t size = column->size * column->frames;
    for (size_t k = 0; k < steps; k++, step.behind++, to += size) {
        step.row = k ? step_after(reading->storage, step.row) : step.row;
        copy_step(reading, column, &step, to);
    }
    memset(to, 0, (reading->request->n_step - steps) * size);
}

void windows_copy_along(const struct reading *reading, size_t number, const struct pick *picks,
                        size_t index, size_t count) {
    for (const struct pick *pick = picks; pick < picks + count; pick++) {
        copy_along(reading, &reading->storage->columns[number],
                   (struct step){pick->row, pick->behind}, pick->ahead,
                   item_at(reading, number, index++));
    }
}

/* Returns `steps`, or fewer if the copy must be made again with that many. */
static size_t copy_values(const struct reading *reading, const struct step *first, size_t steps,
                          size_t item) {
    const struct storage *storage = reading->storage;
    struct step last = {row_plus(storage, first->row, (steps - 1) * storage->envs),
                        first->behind + steps - 1};
    for (size_t c = 0; c < storage->column_count; c++) {
        const struct column *column = &storage->columns[c];
        if (!reading->request->targets[c].data) {
            continue;
        }
        char *to = item_at(reading, c, item);
        if (reading->request->targets[c].along) {
            copy_along(reading, column, *first, steps, to);
        } else if (column->role == ROLE_REWARD && steps > 1) {
            size_t allowed = sum_rewards(reading, column, first->row, steps, to);
            if (allowed < steps) {
                return allowed;
            }
        } else {
            copy_step(reading, column, column->role == ROLE_FIRST ? first : &last, to);
        }
    }
    return steps;
}

/* The same, with all mutable values as they were at one moment. */
static size_t copy_transition(const struct reading *reading, struct pick *pick,
                              const struct step *first, size_t steps, size_t item) {
    const struct storage *storage = reading->storage;
    if (!reading->mutable) {
        return copy_values(reading, first, steps, item);
    }
    size_t behind = MIN(first->behind, storage->most_frames - 1);
    struct row oldest = first->row;
    for (size_t k = 0; k < behind; k++) {
        oldest = step_before(storage, oldest);
    }
    size_t bytes = reading->work_per_pick / MAX(reading->request->length, 1);
    for (unsigned failures = 1; !pick->contended; failures++) {
        uint64_t versions = update_versions(storage, oldest, behind + steps);
        CRASH_POINT("sample.versions_read");
        size_t copied = copy_values(reading, first, steps, item);
        if (!updates_came(storage, oldest, behind + steps, versions)) {
            return copied;
        }
        pick->contended = !updates_allow_retry(storage, failures, bytes);
    }
    return steps;
}

static void copy_sequence(const struct reading *reading, struct pick *pick, size_t index) {
    const struct storage *storage = reading->storage;
    const struct request *request = reading->request;
    struct step step = {pick->row, pick->behind};
    for (size_t k = 0; k < pick->burn_in; k++, step.behind--) {
        step.row = step_before(storage, step.row);
    }
    size_t total = request->burn_in + request->length;
    for (size_t t = 0, item = index * total; t < total; t++, item++) {
        bool real = t + pick->burn_in >= request->burn_in && t < request->burn_in + pick->ahead;
        request->mask[item] = real;
        if (request->step_ids) {
            request->step_ids[item] = real ? id_of(storage, step.row) : -1;
        }
        if (real) {
            copy_transition(reading, pick, &step, 1, item);
            step.row = step_after(storage, step.row);
            step.behind++;
        }
        for (size_t c = 0; !real && c < storage->column_count; c++) {
            const struct column *column = &storage->columns[c];
            if (request->targets[c].data) {
                memset(item_at(reading, c, item), 0, column->size * column->frames);
            }
        }
    }
}

static void copy_shortening(const struct reading *reading, struct pick *pick, size_t index) {
    struct step first = {pick->row, pick->behind};
    for (size_t steps;
         (steps = copy_transition(reading, pick, &first, pick->ahead, index)) < pick->ahead;) {
        pick->ahead = (uint32_t)MAX(steps, 1);
        if (reading->decoder) {
            decoder_begin_window(reading->decoder);
        }
    }
}

void window_copy(const struct reading *reading, struct pick *pick, size_t index) {
    if (reading->decoder) {
        decoder_begin_window(reading->decoder);
    }
    if (reading->request->length) {
        copy_sequence(reading, pick, index);
    } else {
        copy_shortening(reading, pick, index);
    }
    pick->undecodable = reading->decoder && reading->decoder->failed;
}
