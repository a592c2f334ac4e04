/* Writer: a process's hold on one lane. */
#pragma once

#include "python.h"

extern PyType_Spec writer_spec;
extern PyTypeObject *writer_type;

/* The ids of the rows of one add. */
struct id_range {
    int64_t first, step, count;
};

/* NEEDS_CONVERSION may come with an error set. DONE comes with `ids`. `timeout` is for the disk, in
 * seconds. */
enum outcome writer_add_rows(PyObject *writer, PyObject *rows, PyObject *valid,
                             PyObject *priorities, PyObject *links, bool single, bool checked_peers,
                             uint64_t author, double timeout, struct id_range *ids);
