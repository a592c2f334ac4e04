#include "storage_sampling.h"

#include "sample_arrays.h"
#include "storage_failures.h"

#include "../replay/continuity.h"
#include "../replay/given_ids.h"
#include "../replay/sample.h"

#define MOST_EPISODES 1024

/* One call's request, and what the binding keeps beside it. */
struct order {
    struct request request;
    struct selection selection;
    bool by_priority;
    size_t bytes;
};

/* Takes None, or a bool for each column. */
static bool parse_columns(Storage *self, PyObject *given, const char **columns) {
    if (given == Py_None) {
        return true;
    }
    if (!PyBytes_Check(given) || (size_t)PyBytes_Size(given) != self->storage.column_count) {
        PyErr_SetString(PyExc_ValueError, "the picked fields do not agree with the columns");
        return false;
    }
    *columns = PyBytes_AsString(given);
    return true;
}

/* See Options in buffers/replay/sampler.py, which has checked them. */
static bool parse_options(Storage *self, PyObject *options, struct order *order) {
    if (!PyTuple_Check(options) || PyTuple_Size(options) != 11) {
        PyErr_SetString(PyExc_TypeError, "expected the options of a sample");
        return false;
    }
    struct request *request = &order->request;
    request->n_step = PyLong_AsSize_t(PyTuple_GetItem(options, 0));
    request->gamma = PyFloat_AsDouble(PyTuple_GetItem(options, 1));
    request->beta = PyFloat_AsDouble(PyTuple_GetItem(options, 2));
    request->length = PyLong_AsSize_t(PyTuple_GetItem(options, 3));
    request->burn_in = PyLong_AsSize_t(PyTuple_GetItem(options, 4));
    request->stride = PyLong_AsSize_t(PyTuple_GetItem(options, 5));
    request->full = PyTuple_GetItem(options, 6) == Py_True;
    order->by_priority = PyTuple_GetItem(options, 7) == Py_True && self->storage.first_priorities;
    request->threads = PyLong_AsSize_t(PyTuple_GetItem(options, 8));
    return !PyErr_Occurred() &&
           parse_columns(self, PyTuple_GetItem(options, 9), &order->selection.picked) &&
           parse_columns(self, PyTuple_GetItem(options, 10), &order->selection.along);
}

/* The steps in a row of the mask, or 0 if the sample has none. */
static size_t mask_steps(const struct order *order) {
    return order->request.length    ? steps_per_row(&order->request)
           : order->selection.along ? order->request.n_step
                                    : 0;
}

static bool count_bytes(Storage *self, struct order *order, size_t rows) {
    size_t once = 0, at_every_step = 1; /* the mask's byte */
    for (size_t c = 0; c < self->storage.column_count; c++) {
        const struct column *column = &self->storage.columns[c];
        size_t size = is_picked(order->selection, c) ? column->size * column->frames : 0;
        if (order->request.length || is_along(order->selection, c)) {
            at_every_step += size;
        } else {
            once += size;
        }
    }
    if (__builtin_mul_overflow(at_every_step, mask_steps(order), &order->bytes) ||
        __builtin_add_overflow(order->bytes, once + 1, &order->bytes) ||
        __builtin_mul_overflow(order->bytes, rows, &order->bytes) || order->bytes >> 56) {
        PyErr_SetString(PyExc_MemoryError, "the sample is larger than any machine can hold");
        return false;
    }
    return true;
}

static bool is_long(Storage *self, const struct order *order, size_t rows) {
    return work_of(&self->storage, order->bytes) + CACHE_LINE * rows >= GIL_FREE_BYTES;
}

/* Puts a new array, or None, into the result. */
static bool add_extra(PyObject *result, Py_ssize_t place, bool wanted, int type, int dimensions,
                      const struct order *order, void *data) {
    npy_intp shape[] = {(npy_intp)order->request.count, (npy_intp)mask_steps(order)};
    PyObject *array = wanted ? PyArray_SimpleNew(dimensions, shape, type) : Py_NewRef(Py_None);
    void *address = array && wanted ? PyArray_DATA((PyArrayObject *)array) : NULL;
    memcpy(data, &address, sizeof address);
    return array && PyTuple_SetItem(result, place, array) == 0;
}

static bool may_sample(Storage *self, const struct order *order, bool checked_peers) {
    return endpoint_admits(&self->endpoint, &self->sampling_due_ns, checked_peers) &&
           !findings_halted(self->storage.findings) &&
           (!order->by_priority || self->storage.is_sampler);
}

/* Closing waits for the GIL, so the mapping is still there after a draw that was DONE. */
static enum outcome deliver(Storage *self, enum outcome outcome, size_t rows) {
    if (outcome != DONE) {
        return outcome;
    }
    if (findings_halted(self->storage.findings)) {
        return NEEDS_UPKEEP;
    }
    count_up(&self->storage.control[DELIVERED], rows);
    return DONE;
}

/* An outcome for Python to act on, or NULL with an error. */
static PyObject *give_outcome(Storage *self, enum outcome outcome) {
    return read_has_failed(outcome) ? raise_failure(self, outcome) : PyLong_FromLong(outcome);
}

static PyObject *new_sample(Storage *self, struct order *order, PyObject *out,
                            struct target *targets) {
    struct request *request = &order->request;
    bool discounted = self->storage.episodic && !request->length;
    PyObject *result = PyTuple_New(6), *fields;
    request->targets = targets;
    if (result && (fields = sample_fields(self, request, order->selection, out, targets)) &&
        PyTuple_SetItem(result, 0, fields) == 0 &&
        add_extra(result, 1, true, NPY_INT64, 1, order, &request->ids) &&
        add_extra(result, 2, order->by_priority, NPY_FLOAT32, 1, order, &request->weights) &&
        add_extra(result, 3, discounted, NPY_FLOAT32, 1, order, &request->discounts) &&
        add_extra(result, 4, mask_steps(order), NPY_BOOL, 2, order, &request->mask) &&
        add_extra(result, 5, request->length, NPY_INT64, 2, order, &request->step_ids)) {
        return result;
    }
    Py_XDECREF(result);
    return NULL;
}

/* (count, seed, options, beta, out, checked_peers, timeout) -> the arguments of a Batch, or an
 * outcome. A beta that is not None replaces that of the options. */
PyObject *storage_sample(Storage *self, PyObject *const *args, Py_ssize_t count) {
    struct order order = {0};
    struct request *request = &order.request;
    if (!has_arguments(count, 7) || !parse_options(self, args[2], &order)) {
        return NULL;
    }
    Py_ssize_t rows = PyNumber_AsSsize_t(args[0], PyExc_OverflowError);
    request->beta = args[3] == Py_None ? request->beta : PyFloat_AsDouble(args[3]);
    double timeout =
        args[6] == Py_None || !self->storage.cached ? INFINITY : PyFloat_AsDouble(args[6]);
    if (PyErr_Occurred() || rows <= 0 || PyBool_Check(args[0]) || PyBool_Check(args[3]) ||
        !(request->beta >= 0 && request->beta <= 1) ||
        !may_sample(self, &order, args[5] == Py_True)) {
        PyErr_Clear();
        return PyLong_FromLong(NEEDS_UPKEEP);
    }
    request->count = (size_t)rows;
    uint64_t seed = PyLong_AsUnsignedLongLongMask(args[1]);
    if (PyErr_Occurred() || !count_bytes(self, &order, request->count)) {
        return NULL;
    }
    struct target *targets = malloc(self->storage.column_count * sizeof *targets);
    PyObject *result = targets ? new_sample(self, &order, args[4], targets) : PyErr_NoMemory();
    enum outcome outcome = result ? NEEDS_UPKEEP : NEEDS_CONVERSION;
    if (result && endpoint_is_usable(&self->endpoint)) {
        RUN_ENDPOINT(&self->endpoint, is_long(self, &order, request->count), call.timeout = timeout;
                     outcome =
                         sample_rows(&self->storage, request, &(struct segment){0, request->count},
                                     1, seed, &call.effort));
        outcome = deliver(self, outcome, request->count);
    }
    free(targets);
    if (outcome == DONE) {
        return result;
    }
    Py_XDECREF(result);
    return PyErr_Occurred() ? NULL : give_outcome(self, outcome);
}

/* The address of `count` items in a named region of a block, or NULL with an error. */
static void *block_region(PyArrayObject *block, PyObject *regions, const char *name, size_t count,
                          size_t item_bytes) {
    size_t offset, size, room = (size_t)PyArray_NBYTES(block);
    PyObject *region = PyDict_GetItemString(regions, name);
    if (!region || !PyArg_ParseTuple(region, "nn", &offset, &size) || offset > room ||
        size > room - offset || (item_bytes && count > size / item_bytes) ||
        ((uintptr_t)PyArray_DATA(block) + offset) % sizeof(word)) {
        PyErr_Format(PyExc_ValueError, "region '%s' is missing, misaligned or too small", name);
        return NULL;
    }
    return PyArray_BYTES(block) + offset;
}

/* Aims the request at a block of that many rows. */
static bool aim_at_block(Storage *self, struct order *order, size_t rows, PyArrayObject *block,
                         PyObject *regions, PyObject *offsets, size_t step_bytes,
                         struct target *targets) {
    struct request *request = &order->request;
    size_t steps = rows * steps_per_row(request);
    char *records = block_region(block, regions, "steps", steps, step_bytes);
    bool as_stored = step_bytes == self->storage.row_bytes;
    for (size_t c = 0; records && c < self->storage.column_count; c++) {
        const struct column *column = &self->storage.columns[c];
        if (!is_picked(order->selection, c)) {
            targets[c].data = NULL;
            as_stored = false;
            continue;
        }
        PyObject *item = PyList_GetItem(offsets, (Py_ssize_t)c);
        size_t offset = item ? PyLong_AsSize_t(item) : SIZE_MAX;
        bool along = is_along(order->selection, c);
        size_t size = column->size * column->frames * (along ? request->n_step : 1);
        if (offset > step_bytes || size > step_bytes - offset) {
            PyErr_SetString(PyExc_ValueError, "a column lies outside its step");
            return false;
        }
        targets[c] = (struct target){records + offset, (ptrdiff_t)step_bytes, along};
        as_stored &= offset == column->offset;
    }
    request->targets = targets;
    request->packed = as_stored ? records : NULL;
    return records && (request->ids = block_region(block, regions, "ids", rows, 8)) &&
           (!order->by_priority ||
            (request->weights = block_region(block, regions, "weights", rows, 4))) &&
           (!mask_steps(order) ||
            (request->mask = block_region(block, regions, "mask", rows, mask_steps(order)))) &&
           (request->length ||
            (request->discounts = block_region(block, regions, "discounts", rows, 4)));
}

static void tag_segments(Storage *self, const struct request *request,
                         const struct segment *segments, size_t count) {
    size_t steps = steps_per_row(request);
    for (const struct segment *segment = segments; segment < segments + count; segment++) {
        ids_add_tag(&self->storage, request->ids + segment->first, segment->count);
        if (request->step_ids) {
            ids_add_tag(&self->storage, request->step_ids + segment->first * steps,
                        segment->count * steps);
        }
    }
}

/* (segments, seed, options, block, regions, offsets, step_bytes, step_ids, tagged) -> an outcome.
 * With `tagged`, the ids say that they are this buffer's. */
PyObject *storage_fill(Storage *self, PyObject *args) {
    struct order order = {0};
    unsigned long long seed;
    PyObject *array, *options, *regions, *offsets, *step_ids;
    PyArrayObject *block;
    int tagged;
    size_t step_bytes, end = 0;
    if (!PyArg_ParseTuple(args, "O!KOO!O!O!nOp", &PyArray_Type, &array, &seed, &options,
                          &PyArray_Type, &block, &PyDict_Type, &regions, &PyList_Type, &offsets,
                          &step_bytes, &step_ids, &tagged) ||
        !parse_options(self, options, &order) || !endpoint_is_open(&self->endpoint)) {
        return NULL;
    }
    PyArrayObject *given = (PyArrayObject *)array;
    if (!PyArray_ISCARRAY_RO(given) || !has_type(given, NPY_INT64) || PyArray_SIZE(given) % 2) {
        return PyErr_Format(PyExc_TypeError, "segments must be contiguous pairs of int64");
    }
    if (!PyArray_ISCARRAY(block) || !has_type(block, NPY_UINT8)) {
        return PyErr_Format(PyExc_TypeError, "the block must be writable, contiguous bytes");
    }
    const struct segment *segments = PyArray_DATA(given);
    size_t count = (size_t)PyArray_SIZE(given) / 2, *rows = &order.request.count;
    for (const struct segment *segment = segments; segment < segments + count; segment++) {
        if ((segment->first | segment->count) >> 56) {
            return PyErr_Format(PyExc_ValueError, "a segment lies outside the slot");
        }
        end = MAX(end, segment->first + segment->count);
        *rows += segment->count;
    }
    if (!count_bytes(self, &order, MAX(end, *rows))) {
        return NULL;
    }
    if (step_ids != Py_None) {
        npy_intp size = PyArray_Check(step_ids) ? PyArray_SIZE((PyArrayObject *)step_ids) : 0;
        if (!(order.request.step_ids = vector_data(step_ids, NPY_INT64, size)) ||
            !PyArray_ISWRITEABLE((PyArrayObject *)step_ids) ||
            (size_t)size < end * steps_per_row(&order.request)) {
            return PyErr_Format(PyExc_TypeError, "step_ids must be a writable int64 for each step");
        }
    }
    if (order.by_priority && !self->storage.is_sampler) {
        return PyErr_Format(PyExc_ValueError, "this process is not one of the buffer's samplers");
    }
    struct target *targets = malloc(self->storage.column_count * sizeof *targets);
    PyObject *result = targets ? NULL : PyErr_NoMemory();
    if (targets && aim_at_block(self, &order, end, block, regions, offsets, step_bytes, targets)) {
        enum outcome outcome;
        RUN_ENDPOINT(&self->endpoint, is_long(self, &order, *rows),
                     outcome = sample_rows(&self->storage, &order.request, segments, count, seed,
                                           &call.effort));
        if (outcome == DONE && tagged) {
            tag_segments(self, &order.request, segments, count);
        }
        result = give_outcome(self, deliver(self, outcome, *rows));
    }
    free(targets);
    return result;
}

/* (ids, picked, threads, timeout) -> (fields, how many rows were found), or an outcome. The found
 * rows' ids replace the first. */
PyObject *storage_fetch(Storage *self, PyObject *args) {
    PyObject *ids, *picked;
    struct order order = {.request.n_step = 1};
    struct request *request = &order.request;
    double timeout;
    if (!PyArg_ParseTuple(args, "O!Ond", &PyArray_Type, &ids, &picked, &request->threads,
                          &timeout) ||
        !parse_columns(self, picked, &order.selection.picked)) {
        return NULL;
    }
    request->count = (size_t)PyArray_SIZE((PyArrayObject *)ids);
    if (!(request->ids = vector_data(ids, NPY_INT64, (npy_intp)request->count)) ||
        !PyArray_ISWRITEABLE((PyArrayObject *)ids)) {
        return PyErr_Format(PyExc_TypeError, "ids must be a writable, contiguous vector of int64");
    }
    if (!count_bytes(self, &order, request->count)) {
        return NULL;
    }
    struct target *targets = malloc(self->storage.column_count * sizeof *targets);
    PyObject *fields = targets ? sample_fields(self, request, order.selection, Py_None, targets)
                               : PyErr_NoMemory();
    PyObject *result = NULL;
    request->targets = targets;
    if (fields && endpoint_is_open(&self->endpoint)) {
        enum outcome outcome;
        size_t found;
        RUN_ENDPOINT(&self->endpoint, is_long(self, &order, request->count), call.timeout = timeout;
                     outcome = fetch_rows(&self->storage, request, &found, &call.effort));
        result = outcome == DONE ? Py_BuildValue("On", fields, found) : give_outcome(self, outcome);
    }
    Py_XDECREF(fields);
    free(targets);
    return result;
}

/* (seed, min_steps, timeout) -> a list of (first id, steps), which may fall short, or an outcome.
 */
PyObject *storage_choose_episodes(Storage *self, PyObject *args) {
    unsigned long long seed;
    size_t min_steps, count = MOST_EPISODES;
    struct candidate episodes[MOST_EPISODES];
    enum outcome outcome;
    double timeout;
    if (!PyArg_ParseTuple(args, "Knd", &seed, &min_steps, &timeout) ||
        !endpoint_is_open(&self->endpoint)) {
        return NULL;
    }
    RUN_ENDPOINT(
        &self->endpoint, false, call.timeout = timeout;
        outcome = sample_episodes(&self->storage, seed, min_steps, episodes, &count, &call.effort));
    PyObject *result =
        outcome == DONE ? PyList_New((Py_ssize_t)count) : give_outcome(self, outcome);
    for (size_t i = 0; outcome == DONE && result && i < count; i++) {
        put_item(&result, i, Py_BuildValue("KI", episodes[i].id, episodes[i].steps));
    }
    return result;
}

struct counting {
    struct reading reading;
    struct jump_count count;
};

static enum outcome count_in_view(void *context) {
    struct counting *counting = context;
    bool most =
        view_refresh(&counting->reading) && mostly_jumps(&counting->reading, &counting->count);
    return most ? DISJOINT : DONE;
}

/* () -> (jumps, steps) if the buffer checks its steps and most of them jump, and otherwise None. */
PyObject *storage_count_jumps(Storage *self, PyObject *unused) {
    struct storage *storage = &self->storage;
    if (!endpoint_is_open(&self->endpoint)) {
        return NULL;
    }
    struct view *views = malloc(storage->lane_count * sizeof *views);
    if (!views) {
        return PyErr_NoMemory();
    }
    struct counting counting = {.reading = {.storage = storage, .views = views}};
    bool most = storage->checks_continuity &&
                readers_run(&storage->readers, count_in_view, &counting) == DISJOINT;
    free(views);
    return most ? Py_BuildValue("KK", counting.count.jumps, counting.count.steps)
                : Py_NewRef(Py_None);
}
