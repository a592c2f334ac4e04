#include "store_sampling.h"

#include "../replay/sample.h"

/* From here on malloc tends to hand back fresh pages, whose faults cost more than the copy. */
#define BLOCK_REUSE_BYTES ((size_t)64 << 10)
#define MOST_EPISODES 1024

/* A view's base is the block, so a block with no other reference is out of the caller's reach. */
static PyObject *unused_block(struct form *form, size_t size, bool keep_other_sizes) {
    for (int i = 0; i < 2; i++) {
        PyObject *block = form->blocks[i];
        if (block && Py_REFCNT(block) == 1 &&
            (size_t)PyArray_SIZE((PyArrayObject *)block) == size) {
            return Py_NewRef(block);
        }
    }
    for (int i = 0; !keep_other_sizes && i < 2; i++) {
        Py_CLEAR(form->blocks[i]);
    }
    npy_intp length = (npy_intp)size;
    PyObject *block = PyArray_SimpleNew(1, &length, NPY_UINT8);
    if (block) {
        PyObject *retired = form->blocks[1];
        form->blocks[1] = form->blocks[0];
        form->blocks[0] = Py_NewRef(block);
        Py_XDECREF(retired);
    }
    return block;
}

static size_t steps_per_row(const struct request *request) {
    return request->length ? request->burn_in + request->length : 1;
}

static PyObject *new_column(Store *self, size_t index, const struct request *request, size_t size) {
    struct form *form = &self->forms[index];
    npy_intp shape[MOST_DIMENSIONS + 3] = {(npy_intp)request->count};
    int dimensions = 1;
    if (request->length) {
        shape[dimensions++] = (npy_intp)steps_per_row(request);
    }
    if (form->stacked) {
        shape[dimensions++] = (npy_intp)self->store.columns[index].frames;
    }
    for (int axis = 0; axis < form->dimensions; axis++) {
        shape[dimensions++] = form->shape[axis];
    }
    PyObject *block = NULL;
    /* Samples of two sizes may take turns. An export's last chunk must not come on top of the
     * others. */
    bool is_sample = request->minibatch;
    if (size >= BLOCK_REUSE_BYTES && !(block = unused_block(form, size, is_sample))) {
        return NULL;
    }
    Py_INCREF((PyObject *)form->dtype);
    PyObject *array = PyArray_NewFromDescr(&PyArray_Type, form->dtype, dimensions, shape, NULL,
                                           block ? PyArray_DATA((PyArrayObject *)block) : NULL,
                                           block ? NPY_ARRAY_CARRAY : 0, NULL);
    if (!array) {
        Py_XDECREF(block);
    } else if (block && PyArray_SetBaseObject((PyArrayObject *)array, block) < 0) {
        Py_CLEAR(array);
    }
    return array;
}

static PyObject *given_column(PyObject *out, size_t index, size_t size) {
    PyObject *array = PyTuple_GetItem(out, (Py_ssize_t)index);
    if (array && !(PyArray_Check(array) && PyArray_ISCARRAY((PyArrayObject *)array) &&
                   (size_t)PyArray_NBYTES((PyArrayObject *)array) == size)) {
        return PyErr_Format(PyExc_ValueError, "output %zu does not fit the sample", index);
    }
    return Py_XNewRef(array);
}

/* A walk over the nodes that builds a sample's nested dict, from new arrays or those in `out`. */
struct building {
    const struct request *request;
    PyObject *out;
    struct target *targets;
    const struct node *node;
    size_t column;
};

static PyObject *build_column(Store *self, struct building *building) {
    const struct request *request = building->request;
    size_t index = building->column++;
    size_t item = self->store.columns[index].size * self->store.columns[index].frames;
    size_t size = item * request->count * steps_per_row(request);
    PyObject *array = building->out == Py_None ? new_column(self, index, request, size)
                                               : given_column(building->out, index, size);
    if (array) {
        building->targets[index] =
            (struct target){PyArray_DATA((PyArrayObject *)array), (ptrdiff_t)item};
    }
    return array;
}

static PyObject *build_node(Store *self, struct building *building) {
    Py_ssize_t members = building->node++->members;
    PyObject *built = members ? PyDict_New() : build_column(self, building);
    for (Py_ssize_t i = 0; built && i < members; i++) {
        PyObject *key = building->node->key, *value = build_node(self, building);
        if (!value || PyDict_SetItem(built, key, value) < 0) {
            Py_CLEAR(built);
        }
        Py_XDECREF(value);
    }
    return built;
}

static PyObject *build_fields(Store *self, const struct request *request, PyObject *out,
                              struct target *targets) {
    return build_node(self, &(struct building){request, out, targets, self->nodes, 0});
}

/* Puts a new array, or None, into the result. */
static bool add_extra(PyObject *result, Py_ssize_t place, bool wanted, int type, int dimensions,
                      const struct request *request, void *data) {
    npy_intp shape[] = {(npy_intp)request->count, (npy_intp)steps_per_row(request)};
    PyObject *array = wanted ? PyArray_SimpleNew(dimensions, shape, type) : Py_NewRef(Py_None);
    void *address = array && wanted ? PyArray_DATA((PyArrayObject *)array) : NULL;
    memcpy(data, &address, sizeof address);
    return array && PyTuple_SetItem(result, place, array) == 0;
}

static bool total_bytes(Store *self, const struct request *request, size_t *total) {
    if (__builtin_mul_overflow(request->count, steps_per_row(request), total) ||
        __builtin_mul_overflow(*total, self->sampled_bytes, total) || *total >> 56) {
        PyErr_SetString(PyExc_MemoryError, "the sample is larger than any machine can hold");
        return false;
    }
    return true;
}

/* Options are (n_step, gamma, beta, length, burn_in), which Python has checked. */
static bool parse_options(PyObject *options, struct request *request) {
    return PyArg_ParseTuple(options, "nddnn", &request->n_step, &request->gamma, &request->beta,
                            &request->length, &request->burn_in);
}

static bool may_sample(Store *self, bool checked_peers) {
    return endpoint_admits(&self->endpoint, &self->sampling_due_ns, checked_peers) &&
           !findings_halted(self->store.findings);
}

static enum outcome run_sample(Store *self, const struct request *request, uint64_t seed,
                               size_t bytes) {
    enum outcome outcome = NEEDS_UPKEEP;
    if (endpoint_is_usable(&self->endpoint)) {
        RUN_ENDPOINT(&self->endpoint, work_of(&self->store, bytes) >= GIL_FREE_BYTES,
                     outcome = sample_rows(&self->store, request, seed, &call.effort));
    }
    if (outcome != DONE) {
        return outcome;
    }
    /* Closing waits for the GIL, so the mapping is still there. */
    if (findings_halted(self->store.findings)) {
        return NEEDS_UPKEEP;
    }
    count_up(&self->store.control[DELIVERED], request->count);
    return DONE;
}

/* (count, seed, options, out, checked_peers) -> (fields, ids, weights, discounts, mask), or an
 * outcome. */
PyObject *store_sample(Store *self, PyObject *const *args, Py_ssize_t count) {
    struct request request = {0};
    size_t bytes;
    if (!has_arguments(count, 5) || !parse_options(args[2], &request)) {
        return NULL;
    }
    Py_ssize_t rows = PyLong_CheckExact(args[0]) ? PyLong_AsSsize_t(args[0]) : 0;
    if (rows <= 0 || !may_sample(self, args[4] == Py_True)) {
        PyErr_Clear();
        return PyLong_FromLong(NEEDS_UPKEEP);
    }
    request.count = request.minibatch = (size_t)rows;
    uint64_t seed = PyLong_AsUnsignedLongLongMask(args[1]);
    if (PyErr_Occurred() || !total_bytes(self, &request, &bytes)) {
        return NULL;
    }
    struct target *targets = malloc(self->store.column_count * sizeof *targets);
    PyObject *result = targets ? PyTuple_New(5) : PyErr_NoMemory(), *fields;
    request.targets = targets;
    bool discounted = self->store.episodic && !request.length;
    if (result && (fields = build_fields(self, &request, args[3], targets)) &&
        PyTuple_SetItem(result, 0, fields) == 0 &&
        add_extra(result, 1, true, NPY_INT64, 1, &request, &request.ids) &&
        add_extra(result, 2, self->store.first_priorities, NPY_FLOAT32, 1, &request,
                  &request.weights) &&
        add_extra(result, 3, discounted, NPY_FLOAT32, 1, &request, &request.discounts) &&
        add_extra(result, 4, request.length, NPY_BOOL, 2, &request, &request.mask)) {
        enum outcome outcome = run_sample(self, &request, seed, bytes);
        if (outcome != DONE) {
            Py_DECREF(result);
            result = PyLong_FromLong(outcome);
        }
    } else {
        Py_CLEAR(result);
    }
    free(targets);
    return result;
}

static bool aim_at_slot(Store *self, struct request *request, PyObject *regions, PyObject *offsets,
                        size_t step_bytes, struct target *targets) {
    Mapping *mapping = self->endpoint.mapping;
    size_t rows = request->count, steps = rows * steps_per_row(request);
    char *records = mapping_region(mapping, regions, "steps", steps, step_bytes);
    for (size_t c = 0; records && c < self->store.column_count; c++) {
        const struct column *column = &self->store.columns[c];
        size_t offset = PyLong_AsSize_t(PyList_GetItem(offsets, (Py_ssize_t)c));
        if (offset > step_bytes || column->size * column->frames > step_bytes - offset) {
            PyErr_SetString(PyExc_ValueError, "a column lies outside its step");
            return false;
        }
        targets[c] = (struct target){records + offset, (ptrdiff_t)step_bytes};
    }
    request->targets = targets;
    /* A plain sample's step is packed by the same rule as a stored row. */
    request->packed = step_bytes == self->store.row_bytes ? records : NULL;
    return records && (request->ids = mapping_region(mapping, regions, "ids", rows, 8)) &&
           (!self->store.first_priorities ||
            (request->weights = mapping_region(mapping, regions, "weights", rows, 4))) &&
           (request->length
                ? (request->mask = mapping_region(mapping, regions, "mask", steps, 1)) != NULL
                : (request->discounts = mapping_region(mapping, regions, "discounts", rows, 4)) !=
                      NULL);
}

PyObject *store_fill(Store *self, PyObject *args) {
    struct request request = {0};
    unsigned long long seed;
    PyObject *options, *regions, *offsets;
    size_t step_bytes, bytes;
    if (!PyArg_ParseTuple(args, "nnKOO!O!n", &request.count, &request.minibatch, &seed, &options,
                          &PyDict_Type, &regions, &PyList_Type, &offsets, &step_bytes) ||
        !parse_options(options, &request) || !total_bytes(self, &request, &bytes) ||
        !endpoint_is_open(&self->endpoint)) {
        return NULL;
    }
    struct target *targets = malloc(self->store.column_count * sizeof *targets);
    if (!targets) {
        return PyErr_NoMemory();
    }
    PyObject *result = aim_at_slot(self, &request, regions, offsets, step_bytes, targets)
                           ? PyLong_FromLong(run_sample(self, &request, seed, bytes))
                           : NULL;
    free(targets);
    return result;
}

/* ids -> (fields, how many rows were found), or an outcome. The found rows' ids replace the first.
 */
PyObject *store_fetch(Store *self, PyObject *ids) {
    npy_intp rows = PyArray_Check(ids) ? PyArray_SIZE((PyArrayObject *)ids) : 0;
    struct request request = {.count = (size_t)rows, .n_step = 1};
    size_t bytes, found;
    if (!(request.ids = vector_data(ids, NPY_INT64, rows)) ||
        !PyArray_ISWRITEABLE((PyArrayObject *)ids)) {
        return PyErr_Format(PyExc_TypeError, "ids must be a writable, contiguous vector of int64");
    }
    if (!total_bytes(self, &request, &bytes)) {
        return NULL;
    }
    struct target *targets = malloc(self->store.column_count * sizeof *targets);
    PyObject *fields = targets ? build_fields(self, &request, Py_None, targets) : PyErr_NoMemory();
    PyObject *result = NULL;
    request.targets = targets;
    if (fields && endpoint_is_open(&self->endpoint)) {
        enum outcome outcome;
        RUN_ENDPOINT(&self->endpoint,
                     work_of(&self->store, bytes) + CACHE_LINE * request.count >= GIL_FREE_BYTES,
                     outcome = fetch_rows(&self->store, &request, &found));
        result = outcome == DONE ? Py_BuildValue("On", fields, found) : PyLong_FromLong(outcome);
    }
    Py_XDECREF(fields);
    free(targets);
    return result;
}

/* (seed, min_steps) -> a list of (first id, steps), which may fall short, or an outcome. */
PyObject *store_choose_episodes(Store *self, PyObject *args) {
    unsigned long long seed;
    size_t min_steps, count = MOST_EPISODES;
    struct candidate episodes[MOST_EPISODES];
    enum outcome outcome;
    if (!PyArg_ParseTuple(args, "Kn", &seed, &min_steps) || !endpoint_is_open(&self->endpoint)) {
        return NULL;
    }
    RUN_ENDPOINT(
        &self->endpoint, false,
        outcome = sample_episodes(&self->store, seed, min_steps, episodes, &count, &call.effort));
    PyObject *result = outcome == DONE ? PyList_New((Py_ssize_t)count) : PyLong_FromLong(outcome);
    for (size_t i = 0; outcome == DONE && result && i < count; i++) {
        PyObject *episode = Py_BuildValue("KI", episodes[i].id, episodes[i].steps);
        if (!episode || PyList_SetItem(result, (Py_ssize_t)i, episode) < 0) {
            Py_CLEAR(result);
        }
    }
    return result;
}
