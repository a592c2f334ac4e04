/* The System V calls that an anonymous arena needs, besides attaching, which is in mapping.c. */
#include "exports.h"

#include <sys/shm.h>

/* The id of the segment with that key. With a size it makes one, which only this user can attach
 * and whose pages are counted as they are reserved. */
PyObject *py_shm_get(PyObject *module, PyObject *args) {
    int key;
    Py_ssize_t size = 0;
    if (!PyArg_ParseTuple(args, "i|n", &key, &size)) {
        return NULL;
    }
    int id = shmget(key, (size_t)size, size ? IPC_CREAT | IPC_EXCL | SHM_NORESERVE | 0600 : 0);
    return id < 0 ? raise_from("shmget") : PyLong_FromLong(id);
}

/* A segment's size, and the user who made it. */
PyObject *py_shm_stat(PyObject *module, PyObject *args) {
    int id;
    struct shmid_ds status;
    if (!PyArg_ParseTuple(args, "i", &id)) {
        return NULL;
    }
    if (shmctl(id, IPC_STAT, &status) != 0) {
        return raise_from("shmctl");
    }
    return Py_BuildValue("KI", (unsigned long long)status.shm_segsz, status.shm_perm.cuid);
}

/* Takes a segment's key away. It can still be attached by id, and goes with its last mapping. */
PyObject *py_shm_remove(PyObject *module, PyObject *args) {
    int id;
    if (!PyArg_ParseTuple(args, "i", &id)) {
        return NULL;
    }
    int result;
    RUN_WITHOUT_GIL(true, result = shmctl(id, IPC_RMID, NULL)); /* it may free every page */
    return result ? raise_from("shmctl") : Py_NewRef(Py_None);
}
