#include "storage_failures.h"

#include "../disk/disk_read.h"

#include <inttypes.h>
#include <limits.h>
#include <stdio.h>

static PyObject *raise_bad_file(struct bad_file bad) {
    if (bad.error == STORE_HAS_MOVED_ON) {
        return raise_shmbuf_error(
            "Closed", "this arena has no owner, and its store has since been resumed by another "
                      "run, moved or deleted. Its rows on disk are gone; attach to the new run");
    }
    char name[PATH_MAX + 32];
    snprintf(name, sizeof name, "%s/%" PRIu64 ".rows", bad.directory, bad.segment);
    if (bad.error == EMFILE || bad.error == ENFILE || bad.error == EACCES || bad.error == ENOMEM) {
        errno = bad.error; /* nothing is wrong with the file */
        return PyErr_SetFromErrnoWithFilename(PyExc_OSError, name);
    }
    PyObject *path = PyUnicode_DecodeFSDefault(name);
    PyObject *message =
        path ? PyUnicode_FromFormat(
                   "the store's file %R %s%s, so some rows cannot be read. Put back a copy of it, "
                   "or run `shmbuf inspect` on the store to see what is damaged",
                   path,
                   bad.error == FILE_IS_DAMAGED ? "is damaged, or is not the one that was written"
                   : bad.error == FILE_IS_SHORT ? "has been cut short"
                   : bad.error == ENOENT        ? "is missing"
                                                : "fails with: ",
                   bad.error == FILE_IS_DAMAGED || bad.error == FILE_IS_SHORT || bad.error == ENOENT
                       ? ""
                       : strerror(bad.error))
             : NULL;
    const char *text = message ? PyUnicode_AsUTF8AndSize(message, NULL) : NULL;
    if (text) {
        raise_shmbuf_error("CorruptSegment", text);
    }
    Py_XDECREF(path);
    Py_XDECREF(message);
    return NULL;
}

PyObject *raise_failure(Storage *self, enum outcome outcome) {
    if (outcome == BAD_FILE) {
        return raise_bad_file(disk_bad_file(&self->storage));
    }
    if (outcome == DISK_BEHIND) {
        return raise_shmbuf_error("SlowRead",
                                  "the store's disk did not give the rows in time; raise "
                                  "timeout, or ask for fewer rows at once");
    }
    return outcome == NO_MEMORY ? PyErr_NoMemory() : raise_damaged_lane();
}
