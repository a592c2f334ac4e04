#include "extents.h"

#include "../disk/index_entry.h"

#include <dlfcn.h>

#define EXTENT_NUMBERS 6

PyObject *py_load_crc32(PyObject *module, PyObject *args) {
    const char *path;
    if (!PyArg_ParseTuple(args, "y", &path)) {
        return NULL;
    }
    void *library = crc32_of ? NULL : dlopen(path, RTLD_LAZY | RTLD_LOCAL);
    if (library) {
        crc32_of = (crc32_function *)dlsym(library, "zng_crc32_z");
    }
    return PyBool_FromLong(crc32_of != NULL);
}

struct index_file {
    Py_buffer data;
    uint32_t salt;
    unsigned long long segment;
    size_t envs;
    npy_intp entries, rows; /* before the first bad entry */
};

/* Counts the entries and their rows, and describes them in `extents` unless that is NULL. */
static void survey(struct index_file *file, int64_t *extents) {
    const char *bytes = file->data.buf;
    struct index_head head;
    uint64_t extent_bytes;
    npy_intp most = extents ? file->entries : NPY_MAX_INTP;
    file->entries = file->rows = 0;
    for (size_t at = 0, size;
         file->entries < most &&
         (size = index_entry_check(file->salt, file->segment, file->envs, bytes + at,
                                   (size_t)file->data.len - at, &head, &extent_bytes));
         at += size) {
        uint64_t numbers[EXTENT_NUMBERS] = {head.first % (1 << INDEX_LANE_BITS),
                                            head.first >> INDEX_LANE_BITS,
                                            head.rows,
                                            head.offset,
                                            extent_bytes,
                                            at + size};
        if (extents) {
            memcpy(extents + file->entries * EXTENT_NUMBERS, numbers, sizeof numbers);
        }
        file->entries++;
        file->rows += head.rows;
    }
}

static bool index_file_open(struct index_file *file, PyObject *args) {
    if (!PyArg_ParseTuple(args, "y*IKn", &file->data, &file->salt, &file->segment, &file->envs)) {
        return false;
    }
    if (!file->envs) {
        PyBuffer_Release(&file->data);
        PyErr_SetString(PyExc_ValueError, "a lane has at least one env");
        return false;
    }
    survey(file, NULL);
    return true;
}

PyObject *py_read_index(PyObject *module, PyObject *args) {
    struct index_file file;
    if (!index_file_open(&file, args)) {
        return NULL;
    }
    PyObject *extents =
        PyArray_ZEROS(2, ((npy_intp[]){file.entries, EXTENT_NUMBERS}), NPY_INT64, 0);
    if (extents) {
        survey(&file, PyArray_DATA((PyArrayObject *)extents));
    }
    PyBuffer_Release(&file.data);
    return extents;
}

static void decode_all(const struct index_file *file, uint8_t *flags, float *priorities,
                       uint64_t *locations) {
    struct index_head head;
    const char *bytes = file->data.buf;
    for (npy_intp row = 0; row < file->rows; row += head.rows, bytes += head.size) {
        memcpy(&head, bytes, sizeof head);
        index_entry_decode(file->segment, file->envs, bytes, flags + row, priorities + row,
                           locations + row);
    }
}

PyObject *py_index_rows(PyObject *module, PyObject *args) {
    struct index_file file;
    if (!index_file_open(&file, args)) {
        return NULL;
    }
    PyObject *rows = Py_BuildValue("NNN", PyArray_SimpleNew(1, &file.rows, NPY_UINT8),
                                   PyArray_SimpleNew(1, &file.rows, NPY_FLOAT32),
                                   PyArray_SimpleNew(1, &file.rows, NPY_UINT64));
    void *arrays[3];
    for (Py_ssize_t i = 0; rows && i < 3; i++) {
        arrays[i] = PyArray_DATA((PyArrayObject *)PyTuple_GetItem(rows, i));
    }
    if (rows) {
        RUN_WITHOUT_GIL(true, decode_all(&file, arrays[0], arrays[1], arrays[2]));
    }
    PyBuffer_Release(&file.data);
    return rows;
}

static size_t sound_bytes(struct disk_place place, const char *bytes, size_t room) {
    size_t at = 0;
    for (size_t size; (size = group_checked_size(place, bytes + at, room - at)); at += size) {
        place.offset += size;
    }
    return at;
}

PyObject *py_sound_groups(PyObject *module, PyObject *args) {
    Py_buffer data;
    struct disk_place place;
    size_t sound;
    if (!PyArg_ParseTuple(args, "y*IIKK", &data, &place.salt, &place.lane, &place.segment,
                          &place.offset)) {
        return NULL;
    }
    RUN_WITHOUT_GIL(true, sound = sound_bytes(place, data.buf, (size_t)data.len));
    PyBuffer_Release(&data);
    return PyLong_FromSize_t(sound);
}
