#define IMPORTS_NUMPY
#include "python.h"

#include "array_turns.h"
#include "checklist.h"
#include "endpoint.h"
#include "exports.h"
#include "extents.h"
#include "limit_types.h"
#include "numbers.h"
#include "ring_type.h"
#include "storage_object.h"
#include "taken_type.h"
#include "writer_type.h"

#include "../kernels/cpu.h"
#include "../memory/sigbus.h"

#include <pthread.h>

static void count_fork(void) {
    fork_depth++;
}

static PyObject *py_choose_vectors(PyObject *module, PyObject *args) {
    static const char *const names[] = {"baseline", "avx2", "avx512"};
    int most = -1;
    if (!PyArg_ParseTuple(args, "|i", &most)) {
        return NULL;
    }
    if (most >= 0) {
        cpu_choose((enum vectors)MIN(most, VECTORS_AVX512));
    }
    return PyUnicode_FromString(names[cpu_vectors]);
}

static PyObject *py_fork_depth(PyObject *module, PyObject *unused) {
    return PyLong_FromUnsignedLong(fork_depth);
}

static PyObject *py_sigbus_survived(PyObject *module, PyObject *unused) {
    return PyLong_FromUnsignedLongLong(sigbus_survived());
}

static PyMethodDef functions[] = {
    METHOD("sigbus_survived", py_sigbus_survived, METH_NOARGS),
    METHOD("cushion_bytes", py_cushion_bytes, METH_VARARGS),
    METHOD("fork_depth", py_fork_depth, METH_NOARGS),
    METHOD("choose_vectors", py_choose_vectors, METH_VARARGS),
    METHOD("with_fast_path", py_with_fast_path, METH_O),
    METHOD("load_lz4", py_load_lz4, METH_VARARGS),
    METHOD("decode_entries", py_decode_entries, METH_VARARGS),
    METHOD("load_crc32", py_load_crc32, METH_VARARGS),
    METHOD("read_index", py_read_index, METH_VARARGS),
    METHOD("index_rows", py_index_rows, METH_VARARGS),
    METHOD("sound_groups", py_sound_groups, METH_VARARGS),
    METHOD("magnitudes", py_magnitudes, METH_FASTCALL),
    METHOD("read_event", py_read_event, METH_VARARGS),
    METHOD("wait_for_flushers", py_wait_for_flushers, METH_VARARGS),
    METHOD("shm_get", py_shm_get, METH_VARARGS),
    METHOD("shm_stat", py_shm_stat, METH_VARARGS),
    METHOD("shm_remove", py_shm_remove, METH_VARARGS),
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "shmbuf._native._core",
                                 .m_size = -1, .m_methods = functions};

static bool add_type(PyObject *module, PyType_Spec *spec, PyTypeObject **kept) {
    PyTypeObject *type = (PyTypeObject *)PyType_FromSpec(spec);
    if (kept) {
        *kept = type;
    }
    return type && PyModule_AddType(module, type) == 0;
}

static bool add_outcomes(PyObject *module) {
#define ADD_OUTCOME(name, value) PyModule_AddIntMacro(module, name) == 0 &&
    return OUTCOMES(ADD_OUTCOME) true;
}

PyMODINIT_FUNC PyInit__core(void) {
    import_array();
    cpu_choose(VECTORS_AVX512);
    if (pthread_atfork(NULL, NULL, count_fork) != 0 || !array_turns_install()) {
        return PyErr_NoMemory();
    }
    PyObject *module = PyModule_Create(&definition);
    if (module && add_outcomes(module) && add_type(module, &mapping_spec, &mapping_type) &&
        add_type(module, &words_spec, NULL) && add_type(module, &alias_spec, NULL) &&
        add_type(module, &heap_meter_spec, &heap_meter_type) &&
        add_type(module, &limit_reader_spec, &limit_reader_type) &&
        add_type(module, &checklist_spec, &checklist_type) &&
        add_type(module, &storage_spec, &storage_type) &&
        add_type(module, &writer_spec, &writer_type) &&
        add_type(module, &adder_spec, &adder_type) &&
        add_type(module, &weights_spec, &weights_type) &&
        add_type(module, &weights_pin_spec, NULL) && add_type(module, &monitor_spec, NULL) &&
        add_type(module, &flusher_spec, NULL) && add_type(module, &ring_spec, &ring_type) &&
        add_type(module, &leaser_spec, NULL) && add_type(module, &lease_spec, &lease_type) &&
        add_type(module, &exchange_spec, &exchange_type) &&
        add_type(module, &exchanger_spec, NULL) && add_type(module, &taken_spec, NULL)) {
        return module;
    }
    Py_XDECREF(module);
    return NULL;
}
