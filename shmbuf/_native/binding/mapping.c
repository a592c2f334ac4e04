#include "mapping.h"

#include "../futex.h"
#include "../memory/alias.h"
#include "../memory/pages.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <unistd.h>

PyTypeObject *mapping_type;

static bool map_file(char *at, size_t size, int descriptor) {
    return mmap(at, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, descriptor, 0) == at;
}

/* shmat takes no size, and a larger segment would replace whatever is mapped after the room. */
static bool attach_segment(char *at, size_t size, int id) {
    struct shmid_ds status;
    if (shmctl(id, IPC_STAT, &status) != 0) {
        return false;
    }
    errno = EINVAL;
    return status.shm_segsz == size && shmat(id, at, SHM_REMAP) == at;
}

static bool map_arena(char *at, size_t size, int descriptor, int segment_id) {
    if (!(segment_id < 0 ? map_file(at, size, descriptor) : attach_segment(at, size, segment_id))) {
        return false;
    }
    /* A crashing worker should not write the whole arena into its core file. */
    madvise(at, size, MADV_DONTDUMP);
    return true;
}

/* Replaces a range with private zeros, which take no memory. Under strict overcommit or a limit on
 * the data segment, the kernel may allow only a read-only range. */
static void map_zeros(char *at, size_t size) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED;
    if (mmap(at, size, PROT_READ | PROT_WRITE, flags, -1, 0) == MAP_FAILED) {
        mmap(at, size, PROT_READ, flags, -1, 0);
    }
    madvise(at, size, MADV_DONTDUMP);
}

/* Maps at a 2 MiB boundary. A huge page needs address and file offset to agree modulo its size,
 * which mmap does not see to on a stock /dev/shm. */
static char *map_aligned(int descriptor, size_t size, int segment_id) {
    size_t page = (size_t)getpagesize(), mapped = (size + page - 1) / page * page;
    struct page_range room = {map_aligned_like(NULL, mapped, HUGE_PAGE_BYTES, PROT_NONE), mapped};
    if (room.start && !map_arena(room.start, size, descriptor, segment_id)) {
        alias_unmap(&room);
    }
    return room.start;
}

/* Maps the arena at the addresses of a vacated mapping, if those are free, so that a forked child
 * needs no more address space than its parent. */
static bool place(Mapping *self, int descriptor, int segment_id, Mapping *vacated) {
    if (!vacated || vacated->descriptor >= 0 || vacated->lent || vacated->size != self->size) {
        return (self->base = map_aligned(descriptor, self->size, segment_id));
    }
    self->lender = (Mapping *)Py_NewRef((PyObject *)vacated);
    vacated->lent = true;
    self->base = vacated->base;
    return map_arena(self->base, self->size, descriptor, segment_id);
}

static PyObject *mapping_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    int descriptor, segment_id = -1;
    Py_ssize_t size;
    PyObject *vacated = Py_None;
    if (!PyArg_ParseTuple(args, "in|iO", &descriptor, &size, &segment_id, &vacated)) {
        return NULL;
    }
    Mapping *lender = PyObject_TypeCheck(vacated, mapping_type) ? (Mapping *)vacated : NULL;
    Mapping *self = (Mapping *)PyType_GenericAlloc(type, 0);
    if (!self) {
        return NULL;
    }
    self->size = (size_t)size;
    self->descriptor = fcntl(descriptor, F_DUPFD_CLOEXEC, 3);
    if (self->descriptor < 0 || !place(self, descriptor, segment_id, lender)) {
        raise_from(self->descriptor < 0 ? "fcntl" : segment_id < 0 ? "mmap" : "shmat");
        Py_DECREF(self);
        return NULL;
    }
    return (PyObject *)self;
}

static void mapping_dealloc(Mapping *self) {
    if (self->lender) {
        map_zeros(self->base, self->size);
        self->lender->lent = false;
        Py_DECREF(self->lender);
    } else if (self->base) {
        munmap(self->base, self->size); /* which also detaches a segment */
    }
    if (self->descriptor >= 0) {
        close(self->descriptor);
    }
    free_instance((PyObject *)self);
}

void *mapping_at(Mapping *mapping, size_t offset, size_t count, size_t item_bytes) {
    size_t size;
    if (__builtin_mul_overflow(count, item_bytes, &size) || offset > mapping->size ||
        size > mapping->size - offset || offset % sizeof(word)) {
        PyErr_SetString(PyExc_ValueError, "a region is misaligned or lies outside the mapping");
        return NULL;
    }
    return mapping->base + offset;
}

void *mapping_region(Mapping *mapping, PyObject *regions, const char *name, size_t count,
                     size_t item_bytes) {
    Py_ssize_t offset, size;
    PyObject *region = PyDict_GetItemString(regions, name);
    if (!region || !PyArg_ParseTuple(region, "nn", &offset, &size) ||
        (item_bytes && count > (size_t)size / item_bytes)) {
        PyErr_Format(PyExc_ValueError, "region '%s' is missing or too small", name);
        return NULL;
    }
    return mapping_at(mapping, (size_t)offset, count, item_bytes);
}

static int mapping_export(Mapping *self, Py_buffer *view, int flags) {
    return PyBuffer_FillInfo(view, (PyObject *)self, self->base, (Py_ssize_t)self->size, 0, flags);
}

static PyObject *mapping_advise(Mapping *self, PyObject *args) {
    int advice, result;
    Py_ssize_t offset, size;
    char *start;
    if (!PyArg_ParseTuple(args, "inn", &advice, &offset, &size) ||
        !(start = mapping_at(self, (size_t)offset, (size_t)size, 1))) {
        return NULL;
    }
    RUN_WITHOUT_GIL(true, result = madvise(start, (size_t)size, advice));
    return result ? raise_from("madvise") : Py_NewRef(Py_None);
}

/* Reserves a range. Unlike os.posix_fallocate it is not retried after a signal, so the caller can
 * ask for less. */
static PyObject *mapping_fallocate(Mapping *self, PyObject *args) {
    Py_ssize_t offset, size;
    if (!PyArg_ParseTuple(args, "nn", &offset, &size)) {
        return NULL;
    }
    RUN_WITHOUT_GIL(true, errno = posix_fallocate(self->descriptor, offset, size));
    return errno ? raise_from("fallocate") : Py_NewRef(Py_None);
}

/* Maps the file over the start of a segment, so that the two are one range of addresses. */
static PyObject *mapping_overlay_file(Mapping *self, PyObject *args) {
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "n", &size) || !mapping_at(self, 0, (size_t)size, 1)) {
        return NULL;
    }
    if (!map_file(self->base, (size_t)size, self->descriptor)) {
        return raise_from("mmap");
    }
    madvise(self->base, (size_t)size, MADV_DONTDUMP);
    return Py_NewRef(Py_None);
}

/* Gives up the arena's memory and file, in a forked child. Whatever still points here reads zeros.
 */
static PyObject *mapping_vacate(Mapping *self, PyObject *unused) {
    if (self->descriptor >= 0) {
        map_zeros(self->base, self->size);
        close(self->descriptor);
        self->descriptor = -1;
    }
    return Py_NewRef(Py_None);
}

static PyObject *mapping_fileno(Mapping *self, PyObject *unused) {
    return PyLong_FromLong(self->descriptor);
}

/* Tests a byte's lock. Unlike Python's fcntl it keeps the GIL, which a thread can wait milliseconds
 * to get back. */
static PyObject *mapping_is_locked(Mapping *self, PyObject *args) {
    long long byte;
    return PyArg_ParseTuple(args, "L", &byte)
               ? PyBool_FromLong(byte_is_locked(self->descriptor, (uint64_t)byte))
               : NULL;
}

static PyMethodDef methods[] = {
    METHOD("advise", mapping_advise, METH_VARARGS),
    METHOD("fallocate", mapping_fallocate, METH_VARARGS),
    METHOD("overlay_file", mapping_overlay_file, METH_VARARGS),
    METHOD("is_locked", mapping_is_locked, METH_VARARGS),
    METHOD("vacate", mapping_vacate, METH_NOARGS),
    METHOD("fileno", mapping_fileno, METH_NOARGS),
    {0},
};

TYPE_SPEC(mapping_spec, "Mapping", Mapping, 0, {Py_tp_new, mapping_new},
          {Py_tp_dealloc, mapping_dealloc}, {Py_tp_methods, methods},
          {Py_bf_getbuffer, mapping_export});
