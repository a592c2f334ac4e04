#include "store_elastic.h"

#include "../replay/compressed.h"
#include "../replay/elastic.h"

#define PEER_COUNT 1024

static word *find_own_reads(word *peers, uint64_t ticket) {
    for (word *peer = peers; ticket && peer < peers + PEER_COUNT * PEER_WORD_COUNT;
         peer += PEER_WORD_COUNT) {
        if (load_relaxed(&peer[PEER_TICKET]) == ticket) {
            return &peer[PEER_READS];
        }
    }
    return NULL;
}

static word *find_bits(Mapping *mapping, PyObject *regions, const char *name, size_t count) {
    return mapping_region(mapping, regions, name, (count + 63) / 64, sizeof(word));
}

bool store_open_elastic(Store *self, Mapping *mapping, PyObject *regions, PyObject *options) {
    struct store *store = &self->store;
    struct pool *blocks = &store->block_pool, *log = &store->final_pool;
    struct readers *readers = &store->readers;
    int in_file, huge_pages;
    if (!PyArg_ParseTuple(options, "KKpp", &store->least_bytes, &store->most_bytes, &in_file,
                          &huge_pages)) {
        return false;
    }
    size_t largest = store->largest_compressed ? 2 * entry_bytes(store->largest_compressed) : 0;
    largest = MAX(largest, store->final_bytes);
    if (largest && (!log->count || store->log_block_bytes % LOG_ALIGNMENT ||
                    store->log_block_bytes < largest)) {
        PyErr_SetString(PyExc_ValueError, "the log's blocks do not hold its largest value");
        return false;
    }
    if (!(store->nothing = calloc(1, MAX(store->row_bytes, store->final_bytes)))) {
        PyErr_NoMemory();
        return false;
    }
    size_t rows = store->final_bytes ? store->block_count * store->block_rows : 0;
    if (!(blocks->wanted = find_bits(mapping, regions, "wanted_blocks", blocks->count)) ||
        !(log->wanted = find_bits(mapping, regions, "wanted_log_blocks", log->count)) ||
        !(store->log_blocks = mapping_region(mapping, regions, "log_blocks", log->count,
                                             sizeof(struct log_block))) ||
        !(store->finals =
              mapping_region(mapping, regions, "log", log->count, store->log_block_bytes)) ||
        !(store->final_offsets =
              mapping_region(mapping, regions, "final_offsets", rows, sizeof(word))) ||
        !(readers->epoch = mapping_region(mapping, regions, "read_epoch", 1, sizeof(word))) ||
        !(readers->peers = mapping_region(mapping, regions, "peers", PEER_COUNT,
                                          PEER_WORD_COUNT * sizeof(word)))) {
        return false;
    }
    store->tree.has_holes = store->first_tree.has_holes = true;
    readers->peer_count = PEER_COUNT;
    readers->own_reads = find_own_reads(readers->peers, store->ticket);
    readers->probe_descriptor = mapping->descriptor;
    readers->file = in_file ? mapping->base : NULL;
    readers->file_size = mapping->size;
    store->backing =
        (struct backing){mapping->base, in_file ? mapping->descriptor : -1, huge_pages};
    return true;
}

PyObject *store_reserved(Store *self, PyObject *unused) {
    if (!is_elastic(&self->store)) {
        return PyErr_Format(PyExc_ValueError, "the buffer is not elastic");
    }
    return endpoint_is_open(&self->endpoint) ? Py_BuildValue("Kn", elastic_bytes(&self->store),
                                                             elastic_units(&self->store.block_pool))
                                             : NULL;
}
