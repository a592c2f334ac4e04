/* Loading LZ4, and decoding the entries that a snapshot has. */
#include "exports.h"

#include "../kernels/codec.h"
#include "../replay/compressed.h"
#include "../replay/decoder.h"

#include <dlfcn.h>

PyObject *py_load_lz4(PyObject *module, PyObject *args) {
    const char *path;
    if (!PyArg_ParseTuple(args, "s", &path)) {
        return NULL;
    }
    void *library = lz4_compress ? NULL : dlopen(path, RTLD_LAZY | RTLD_LOCAL);
    if (library && (lz4_decompress = (lz4_function *)dlsym(library, "LZ4_decompress_safe"))) {
        lz4_compress = (lz4_function *)dlsym(library, "LZ4_compress_default");
    }
    return PyBool_FromLong(lz4_compress != NULL);
}

static bool decode_at(const Py_buffer *entries, int64_t offset, const char *key, char *to,
                      size_t value_bytes) {
    struct entry_head head;
    if (offset < 0 || offset > entries->len - (Py_ssize_t)sizeof head) {
        return false;
    }
    const char *bytes = (const char *)entries->buf + offset + sizeof head;
    memcpy(&head, bytes - sizeof head, sizeof head);
    return head.size <= (size_t)(entries->len - offset) - sizeof head &&
           checksum(bytes, head.size) == head.checksum &&
           decode_bytes(bytes, head.size, key, to, value_bytes);
}

static bool decode_all(const Py_buffer *entries, const int64_t *values, const int64_t *keys,
                       size_t count, char *key, char *to, size_t size) {
    int64_t decoded_key = -1;
    for (size_t i = 0; i < count; i++, to += size) {
        bool keyed = keys[i] >= 0;
        if ((keyed && keys[i] != decoded_key &&
             !decode_at(entries, decoded_key = keys[i], NULL, key, size)) ||
            !decode_at(entries, values[i], keyed ? key : NULL, to, size)) {
            return false;
        }
    }
    return true;
}

PyObject *py_decode_entries(PyObject *module, PyObject *args) {
    Py_buffer entries;
    PyObject *value_array, *key_array, *result = NULL;
    PyArrayObject *out;
    if (!PyArg_ParseTuple(args, "y*OOO!", &entries, &value_array, &key_array, &PyArray_Type,
                          &out)) {
        return NULL;
    }
    bool fits = lz4_compress && PyArray_NDIM(out) == 2 && PyArray_ISCARRAY(out) &&
                PyArray_TYPE(out) == NPY_UINT8 && PyArray_DIM(out, 1) < INT32_MAX;
    npy_intp count = fits ? PyArray_DIM(out, 0) : 0;
    size_t size = fits ? (size_t)PyArray_DIM(out, 1) : 0;
    const int64_t *values = vector_data(value_array, NPY_INT64, count);
    const int64_t *keys = vector_data(key_array, NPY_INT64, count);
    char *key = malloc(size + 1);
    if (!fits || !values || !keys) {
        PyErr_SetString(PyExc_ValueError, "LZ4 is not loaded, or the arrays do not agree");
    } else if (!key) {
        PyErr_NoMemory();
    } else {
        bool decoded;
        RUN_WITHOUT_GIL(true, decoded = decode_all(&entries, values, keys, (size_t)count, key,
                                                   PyArray_DATA(out), size));
        result = PyBool_FromLong(decoded);
    }
    free(key);
    PyBuffer_Release(&entries);
    return result;
}
