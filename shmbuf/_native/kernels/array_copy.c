#include "array_copy.h"

#include "copy.h"
#include "scan.h"
#include "stream.h"

/* So many elements are checked and then cast while they are in the cache. */
#define CAST_TOGETHER 2048
/* A larger array would only flush the cache. */
#define STREAMED_BYTES ((size_t)8 << 20)

void array_begin(struct array_copy *array, char *data, size_t width) {
    array->data = data;
    array->width = width;
    array->dimensions = array->shape[0] = array->elements = 1;
    array->strides[0] = (ptrdiff_t)width;
}

/* Axes are merged where they can be, so that a contiguous array has only one. */
void array_add_axis(struct array_copy *array, size_t length, ptrdiff_t stride) {
    size_t last = array->dimensions - 1;
    array->elements *= length;
    if (length == 1) {
        return;
    }
    if (array->shape[last] != 1 && array->strides[last] != (ptrdiff_t)length * stride) {
        array->shape[last = array->dimensions++] = 1;
    }
    array->shape[last] *= length;
    array->strides[last] = stride;
}

/* Evenly spaced elements of the array. */
struct run {
    char *data;
    ptrdiff_t step;
    size_t count;
};

static struct run run_from(const struct array_copy *array, size_t element, size_t end) {
    size_t last = array->dimensions - 1, length = array->shape[last];
    struct run run = {array->data, array->strides[last],
                      MIN(end - element, length - element % length)};
    for (size_t axis = array->dimensions; axis-- > 0; element /= array->shape[axis]) {
        run.data += (ptrdiff_t)(element % array->shape[axis]) * array->strides[axis];
    }
    if (array->cast) {
        run.count = MIN(run.count, CAST_TOGETHER);
    }
    return run;
}

static bool fits(const struct cast *cast, const char *data, ptrdiff_t step, size_t count) {
    return !cast->fits || cast->fits(&(struct grid){data, 0, step, 1, count});
}

/* Looking for Inf in the results of a cast is several times as fast as `fits`. */
static bool are_finite_floats(const struct array_copy *array, const char *stored, size_t count) {
    static const uint64_t largest[NUMBER_OTHER + 1] = {
        [NUMBER_FLOAT16] = 0x7bff, [NUMBER_BFLOAT16] = 0x7f7f, [NUMBER_FLOAT32] = 0x7f7fffff};
    struct check finite = {.count = count,
                           .width = array->field_width,
                           .mask = UINT64_MAX >> (65 - 8 * array->field_width),
                           .limit = largest[array->field_number]};
    return finite.limit &&
           checklist_passes(&(struct checklist){.run_count = 1, .runs = &finite}, stored);
}

bool array_store(const struct array_copy *array, char *record) {
    const size_t width = array->field_width;
    for (size_t done = 0; done < array->elements;) {
        struct run run = run_from(array, done, array->elements);
        char *to = record + array->offset + done * width;
        if (array->cast) {
            array->cast->copy(to, 0, &(struct grid){run.data, 0, run.step, 1, run.count});
            if (array->cast->fits && !are_finite_floats(array, to, run.count) &&
                !fits(array->cast, run.data, run.step, run.count)) {
                return false;
            }
        } else if (run.step == (ptrdiff_t)width) {
            memcpy(to, run.data, run.count * width);
        } else {
            copy_strided(to, (ptrdiff_t)width, run.data, run.step, width, run.count);
        }
        done += run.count;
    }
    return true;
}

bool array_can_load(const struct array_copy *array, const char *record, size_t first,
                    size_t count) {
    const size_t width = array->field_width;
    return !array->cast ||
           fits(array->cast, record + array->offset + first * width, (ptrdiff_t)width, count);
}

static void load_run(const struct array_copy *array, struct run run, const char *from) {
    const size_t width = array->width;
    if (run.step != (ptrdiff_t)width) {
        copy_strided(run.data, run.step, from, (ptrdiff_t)width, width, run.count);
    } else if (array->dimensions == 1 && array->elements * width >= STREAMED_BYTES) {
        struct stream stream;
        stream_open(&stream, run.data);
        stream_write(&stream, from, run.count * width);
        stream_close(&stream);
    } else {
        memcpy(run.data, from, run.count * width);
    }
}

static bool cast_run(const struct array_copy *array, struct run run, const char *from) {
    const ptrdiff_t step = (ptrdiff_t)array->field_width;
    _Alignas(CACHE_LINE) char results[CAST_TOGETHER * sizeof(double)];
    array->cast->copy(results, 0, &(struct grid){from, 0, step, 1, run.count});
    bool all_fit = fits(array->cast, from, step, run.count);
    for (size_t i = 0; !all_fit && i < run.count; i++) {
        if (!fits(array->cast, from + (ptrdiff_t)i * step, step, 1)) {
            memset(results + i * array->width, 0, array->width);
        }
    }
    load_run(array, run, results);
    return all_fit;
}

bool array_load(const struct array_copy *array, const char *record, size_t first, size_t count) {
    bool all_fit = true;
    for (size_t done = first, end = first + count; done < end;) {
        struct run run = run_from(array, done, end);
        const char *from = record + array->offset + done * array->field_width;
        if (array->cast) {
            all_fit &= cast_run(array, run, from);
        } else {
            load_run(array, run, from);
        }
        done += run.count;
    }
    return all_fit;
}
